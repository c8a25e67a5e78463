"""Whether promises hold under load: many open turns, a long backlog, and scripts with much to do."""

import asyncio
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import footprint
from benchmarks.delay import delayed
from redislimits import AsyncLimiter, Limiter, Total, TurnRules
from redislimits.testing import ManualClock
from tests.servers import Server

Rows = Iterator[tuple[str, str, str]]

LEASE = 10  # seconds
SERVICE = [Total(usd=1_000_000, scope="service")]


async def _lag(seconds: float) -> None:
    while True:
        time.sleep(seconds)
        await asyncio.sleep(0)


def _watch_leases(server: Server, namespace: str) -> float:
    """Seconds until the soonest of the service's leases lapses."""
    seconds, micros = server.client.time()
    ((_, due),) = server.client.zrange(f"{namespace}:{{service}}:leases", 0, 0, withscores=True)
    return due / 1000 - seconds - micros / 1e6


def open_turns(server: Server, count: int, leases: float) -> tuple[int, float]:
    """Holds that were kept, and the least time that any lease had left."""

    async def run(url: str) -> tuple[int, float]:
        async with AsyncLimiter(url, SERVICE, turn=TurnRules(lease=f"{LEASE}s"), namespace="open") as limiter:
            turns = []
            for first in range(0, count, 500):
                users = range(first, min(count, first + 500))
                turns += await asyncio.gather(*(limiter.begin(user, reserve_usd=1) for user in users))
            lag, least, ends = (
                asyncio.create_task(_lag(0.02)),
                float(LEASE),
                time.monotonic() + leases * LEASE,
            )
            while time.monotonic() < ends:
                least = min(least, _watch_leases(server, "open"))
                await asyncio.sleep(0.1)
            lag.cancel()
            return int((await limiter.spending())["service-total"].held_usd), least

    with delayed(server.port, 0.005) as url:
        return asyncio.run(run(url))


def backlog(server: Server, count: int) -> float:
    """Seconds in which that many waiting writes are booked."""
    with delayed(server.port, 0.008) as url, Limiter(url, SERVICE, namespace="backlog") as limiter:
        server.client.config_set("min-replicas-to-write", 1)
        with ThreadPoolExecutor(200) as threads:
            list(threads.map(lambda user: limiter.charge(usd=1, user=user), range(count)))
        server.client.config_set("min-replicas-to-write", 0)
        started = time.monotonic()
        assert limiter.flush() and limiter.spending()["service-total"].spent_usd == count
        return time.monotonic() - started


def heavy_scripts(server: Server, slowest: dict[str, float]) -> None:
    clock = ManualClock()
    with Limiter(
        server.url, [Total(usd=0, credits=True)], namespace="heavy", clock=clock, feed_for="1h"
    ) as limiter:
        for number in range(1000):
            limiter.grant(1, id=number, user="anna")
        with footprint.slowest(server, slowest, "one charge that spends 1,000 grants"):
            limiter.charge(usd=1000, user="anna")
        with footprint.slowest(server, slowest, "a read of 1,000 events"):
            limiter.events("benchmark").ack()


def rows(server: Server, scale: float) -> Rows:
    logging.getLogger("redislimits").setLevel(logging.ERROR)  # the outage is on purpose
    count = max(10, int(10_000 * scale))
    kept, least = open_turns(server, count, 2.5 * scale)
    measure = f"Of {count:,} open turns at 20 ms of loop lag, 5 ms to Redis and a {LEASE} s lease: holds kept"
    yield f"{measure}, and the least time left on a lease", f"{kept:,}; {least:.1f} s", "all"
    count = max(10, int(9000 * scale))
    yield f"Booking a backlog of {count:,} writes, at 8 ms to Redis", f"{backlog(server, count):.1f} s", ""
    slowest: dict[str, float] = {}
    heavy_scripts(server, slowest)
    for name, milliseconds in slowest.items():
        yield f"Slowest script, for {name}", f"{milliseconds:.1f} ms", "at most 10 ms; aim 5"
