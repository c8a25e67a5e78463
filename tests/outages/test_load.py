"""Load is not an outage: callers wait their turn, and `on_outage="admit"` lets none of them through."""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio

from redislimits import AsyncLimiter, LimitExceeded, Total
from tests.awaited import wait
from tests.faults.proxy import Proxy
from tests.outages.common import BRIEF, WINDOWS, Standing, standing
from tests.servers import wait_until

CEILINGS = [Total(usd=5), Total(usd=1000, scope="service")]


@pytest.fixture(params=["server", "cluster"])
def deployment(request):
    return request.getfixturevalue(request.param)


async def reply(limiter):
    try:
        async with limiter.turn("anna", reserve_usd="0.01") as turn:
            turn.record(usd="0.01")
            return "degraded" if turn.degraded else "admitted"
    except LimitExceeded:
        return "refused"


def test_2000_tasks_at_once_overshoot_nothing(deployment, namespace, clock, watch):
    """From cold, with the default timeout: no connection is open and the cluster is not known yet."""

    async def main():
        options = {"namespace": namespace, "clock": clock, "on_outage": "admit"}
        async with AsyncLimiter(deployment.url, CEILINGS, **options) as limiter:
            return await asyncio.gather(*(reply(limiter) for _ in range(2000)))

    outcomes = asyncio.run(main())
    assert (outcomes.count("admitted"), outcomes.count("refused")) == (500, 1500)
    assert standing(watch(deployment.url, CEILINGS)) == Standing(usd=5, messages=500)


def test_a_stalled_event_loop_is_not_an_outage(deployment, namespace):
    async def main():
        options = {"namespace": namespace, "on_outage": "admit"}
        async with AsyncLimiter(deployment.url, CEILINGS, **options) as limiter:
            await reply(limiter)
            task = asyncio.create_task(reply(limiter))
            for _ in range(3):
                await asyncio.sleep(0)
            time.sleep(1.1)  # some handler that blocks
            return await task

    assert asyncio.run(main()) == "admitted"


def test_a_stall_does_not_use_up_the_time_to_load_a_script(own_server, namespace):
    async def main(proxy):
        async with AsyncLimiter(proxy.url, CEILINGS, namespace=namespace, on_outage="admit") as limiter:
            unknown = proxy.hold_next_script()
            task = asyncio.create_task(reply(limiter))
            await asyncio.to_thread(unknown.caught.wait, 20)
            loading = proxy.hold_next_script()
            unknown.deliver()
            time.sleep(1.1)
            await asyncio.to_thread(loading.caught.wait, 20)
            for _ in range(100):
                await asyncio.sleep(0)
            loading.deliver()
            return await task

    with Proxy(own_server.port) as proxy:
        assert asyncio.run(main(proxy)) == "admitted"


def test_200_threads_overshoot_nothing(deployment, build, at_once):
    limiter = build(deployment.url, *CEILINGS, on_outage="admit")

    def work(_):
        try:
            with limiter.turn("anna", reserve_usd="0.1") as turn:
                turn.record(usd="0.1")
                return not turn.degraded
        except LimitExceeded:
            return None

    outcomes = at_once(work, 200)
    assert (outcomes.count(True), outcomes.count(None)) == (50, 150)
    assert standing(limiter) == Standing(usd=5, messages=50)


def test_threads_discover_a_cluster_once(cluster, build, at_once):
    def discoveries():
        stats = (node.client.info("commandstats") for node in cluster.nodes)
        return sum(each.get("cmdstat_cluster|slots", {"calls": 0})["calls"] for each in stats)

    limiter, before = build(cluster.url, *CEILINGS), discoveries()
    at_once(lambda number: limiter.spending(number), 40)
    assert discoveries() - before == 1


def done(result):
    return wait(result) if inspect.isawaitable(result) else result


@pytest.mark.parametrize("kind", ["ConnectionPool", "BlockingConnectionPool", "waits for ever"])
def test_a_pool_that_the_application_has_filled_is_waited_for(server, owned, library, build, books, kind):
    patience = {"ConnectionPool": {}, "BlockingConnectionPool": {"timeout": 0.01}}.get(
        kind, {"timeout": None}
    )
    pool_class = getattr(library, kind, library.BlockingConnectionPool)
    pool = pool_class.from_url(server.url, max_connections=1, **patience)
    limiter = build(owned(library.Redis.from_pool(pool)), *WINDOWS, on_outage="admit", timeout=2 * BRIEF)
    books.charge(usd=100, user="anna")
    borrowed = done(pool.get_connection())
    with ThreadPoolExecutor(1) as thread:
        turn = thread.submit(limiter.begin, "anna")
        try:
            with pytest.raises(TimeoutError):
                turn.result(3 * BRIEF)
        finally:
            done(pool.release(borrowed))
        assert isinstance(turn.exception(), LimitExceeded)


def test_waiting_for_a_connection_leaves_no_doubt(proxy, owned, library, build, monkeypatch):
    """A refusal that was sent once needs no abort."""
    pool = library.ConnectionPool.from_url(proxy.url, max_connections=1)
    limiter = build(owned(library.Redis.from_pool(pool)), Total(usd=0))
    with pytest.raises(LimitExceeded):
        limiter.begin("anna")
    borrowed, calls, tries = done(pool.get_connection()), proxy.script_calls, []
    get = pool.get_connection
    monkeypatch.setattr(pool, "get_connection", lambda *args, **options: tries.append(1) or get())
    with ThreadPoolExecutor(1) as thread:
        turn = thread.submit(limiter.begin, "anna")
        wait_until(lambda: len(tries) > 1)
        done(pool.release(borrowed))
        assert isinstance(turn.exception(), LimitExceeded)
    assert limiter.flush()
    assert proxy.script_calls - calls == 1


@pytest.mark.skipif(redis.VERSION < (8, 2), reason="an asyncio cluster client needs redis-py 8.2")
def test_a_cluster_client_with_few_connections_is_waited_for(cluster, namespace, clock):
    async def main():
        options = {"namespace": namespace, "clock": clock, "on_outage": "admit", "timeout": 10}
        client = redis.asyncio.RedisCluster.from_url(cluster.url, max_connections=2)
        async with client, AsyncLimiter(client, [Total(usd="0.5")], **options) as limiter:
            return await asyncio.gather(*(reply(limiter) for _ in range(100)))

    outcomes = asyncio.run(main())
    assert (outcomes.count("admitted"), outcomes.count("refused")) == (50, 50)
