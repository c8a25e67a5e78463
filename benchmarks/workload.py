"""One turn, as redislimits does it and as each peer does its nearest equivalent.

Each function takes a Redis URL and returns `turn(user)`. No ceiling is ever reached.
"""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

import limits
import redis
import throttled

from redislimits import AsyncLimiter, Calendar, FirstUse, Limiter, Rolling, Usage

Turn = Callable[[str], None]

USERS = [f"user{number}" for number in range(200)]
TOKENS_IN, TOKENS_OUT = 1154, 211
TOKENS, MICRO_USD = TOKENS_IN + TOKENS_OUT, 4995
WINDOWS = [
    FirstUse("5h", usd=1000),
    Rolling("7d", tokens=1_000_000_000),
    Calendar("day", usd=1_000_000, scope="service"),
]


def take_turn(limiter: Limiter, user: str) -> None:
    with limiter.turn(user, model="gpt-4o", reserve_usd="0.05") as turn:
        turn.record(Usage(TOKENS_IN, TOKENS_OUT))


def ours(url: str) -> Turn:
    return partial(take_turn, Limiter(url, WINDOWS))


def ours_general(url: str) -> Turn:
    """With `carry_overrun`, which keeps every turn off the scripts' shortcut."""
    windows = [FirstUse("5h", usd=1000, carry_overrun=True), *WINDOWS[1:]]
    return partial(take_turn, Limiter(url, windows, namespace="general"))


def ours_async(limiter: AsyncLimiter) -> Callable[[str], Awaitable[None]]:
    async def take(user: str) -> None:
        async with limiter.turn(user, model="gpt-4o", reserve_usd="0.05") as turn:
            turn.record(Usage(TOKENS_IN, TOKENS_OUT))

    return take


def _peer_windows(usd: int) -> list[tuple[timedelta, int, bool]]:
    """Length, cost of a turn, and whether everyone shares it."""
    return [
        (timedelta(hours=5), usd, False),
        (timedelta(days=7), TOKENS, False),
        (timedelta(days=1), usd, True),
    ]


def _limits(strategy: Any, usd: int, url: str) -> Turn:
    limiter = strategy(limits.storage.RedisStorage(url))
    windows = [
        (limits.RateLimitItemPerSecond(10**9, int(length.total_seconds())), cost, shared)
        for length, cost, shared in _peer_windows(usd)
    ]

    def take(user: str) -> None:
        for item, _, shared in windows:
            assert limiter.test(item, "service" if shared else user)
        for item, cost, shared in windows:
            assert limiter.hit(item, "service" if shared else user, cost=cost)

    return take


limits_counter = partial(_limits, limits.strategies.SlidingWindowCounterRateLimiter, MICRO_USD)
# It stores an entry per unit, so its dollars are counted in whole cents, which flatters it.
limits_exact = partial(_limits, limits.strategies.MovingWindowRateLimiter, 1)


def throttled_py(url: str) -> Turn:
    store = throttled.RedisStore(server=url)
    windows = [
        (throttled.Throttled(quota=throttled.per_duration(length, 10**11), store=store), length, cost, shared)
        for length, cost, shared in _peer_windows(MICRO_USD)
    ]
    named = [(throttle, f"{length.total_seconds():.0f}:", *rest) for throttle, length, *rest in windows]

    def take(user: str) -> None:
        for throttle, name, _, shared in named:
            assert throttle.peek(name + ("service" if shared else user)).remaining
        for throttle, name, cost, shared in named:
            assert not throttle.limit(name + ("service" if shared else user), cost=cost).limited

    return take


def floor(url: str) -> Turn:
    """Two empty script calls through redis-py."""
    client = redis.Redis.from_url(url)
    sha = client.script_load("return 1")

    def take(user: str) -> None:
        client.evalsha(sha, 1, user)
        client.evalsha(sha, 1, user)

    return take
