"""A ledger whose network can be broken, and a second replica that watches it directly."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio

from redislimits import Limiter
from tests.awaited import wait
from tests.conftest import PRICES
from tests.faults.proxy import Proxy
from tests.outages.common import WINDOWS, warm_up


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as started:
        yield started


@pytest.fixture
def watch(namespace, clock):
    """`watch(url)` makes a patient blocking replica, whatever face is being tested."""
    made = []

    def watch(url, windows=WINDOWS):
        made.append(Limiter(url, windows, prices=PRICES, namespace=namespace, clock=clock, timeout=20))
        return made[-1]

    yield watch
    for limiter in made:
        limiter.close()


@pytest.fixture
def books(watch, server):
    return watch(server.url)


@pytest.fixture
def proxied(proxy, build):
    """`proxied(**options)` makes a replica behind the proxy, connected and with its scripts loaded."""
    return lambda **options: warm_up(build(proxy.url, *WINDOWS, **options))


@pytest.fixture
def library(face):
    return redis if face == "sync" else redis.asyncio


@pytest.fixture
def owned(face):
    """`owned(client)` closes an application's client after the test."""
    clients = []
    yield lambda client: clients.append(client) or client
    for client in clients:
        client.close() if face == "sync" else wait(client.aclose())


@pytest.fixture
def cluster_client(face, library, owned):
    """`cluster_client(url, **options)` makes an application's cluster client of this face."""
    if face == "async" and redis.VERSION < (8, 2):
        pytest.skip("an asyncio cluster client needs redis-py 8.2")
    return lambda url, **options: owned(library.RedisCluster.from_url(url, **options))


@pytest.fixture
def at_once():
    """`at_once(work, count)` runs `work(number)` on that many threads, released together."""

    def at_once(work, count):
        start = threading.Barrier(count)
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(lambda number: (start.wait(), work(number))[1], range(count)))

    return at_once
