"""What only the asyncio face has."""

import asyncio

import pytest

from redislimits import AsyncLimiter, ConfigError, Limiter, LimitExceeded, Total


async def ceiling(who):
    await asyncio.sleep(0)
    return 1


def test_callbacks_may_be_coroutines():
    events = []

    async def exempt(who):
        return who.user == "staff"

    async def tell(event):
        await asyncio.sleep(0)
        events.append(event.threshold)

    async def run():
        async with AsyncLimiter(
            "memory://", [Total(usd=ceiling)], exempt=exempt, on_threshold=tell
        ) as limiter:
            for user in "staff", "anna":
                await limiter.charge(usd=1, user=user)
            await (await limiter.begin("staff")).cancel()
            with pytest.raises(LimitExceeded):
                await limiter.begin("anna")

    asyncio.run(run())
    assert sorted(events) == [0.8, 1]


def test_the_blocking_limiter_says_that_it_cannot_await():
    with pytest.raises(ConfigError, match="only AsyncLimiter"):
        Limiter("memory://", [Total(usd=ceiling)]).begin("anna")


def test_one_limiter_serves_one_event_loop_after_another(server, namespace):
    limiter = AsyncLimiter(server.url, [Total(usd=9)], namespace=namespace)
    totals = [asyncio.run(limiter.charge(usd=1))["total"].spent_usd for _ in range(3)]
    assert totals == [1, 2, 3]


def test_a_threshold_callback_may_close_the_limiter():
    async def run():
        closed = asyncio.Event()

        async def shut_down(event):
            await limiter.close()
            closed.set()

        limiter = AsyncLimiter("memory://", [Total(usd=1)], thresholds=[1], on_threshold=shut_down)
        await limiter.charge(usd=1)
        return await asyncio.wait_for(closed.wait(), 20)

    assert asyncio.run(run())
