"""One turn, as redislimits does it and as each peer does its nearest equivalent.

Each function takes a Redis URL and returns `turn(user)`. No ceiling is ever reached.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import limits
import redis
import throttled

import redislimits
from tests.release import old_release

Turn = Callable[[str], None]

USERS = [f"user{number}" for number in range(200)]
TOKENS_IN, TOKENS_OUT = 1154, 211
TOKENS, MICRO_USD = TOKENS_IN + TOKENS_OUT, 4995


def headline(library: Any = redislimits, **first: Any) -> dict[str, Any]:
    """A limiter's arguments, in the classes of one release. `first` goes to the first window."""
    windows = [
        library.FirstUse("5h", usd=1000, **first),
        library.Rolling("7d", tokens=1_000_000_000),
        library.Calendar("day", usd=1_000_000, scope="service"),
    ]
    return {"windows": windows}


carrying = partial(headline, carry_overrun=True)


def realistic(library: Any = redislimits) -> dict[str, Any]:
    windows = [
        *carrying(library)["windows"],
        library.Calendar("day", messages=1_000_000),
        library.Calendar("month", usd=1_000_000, scope="org"),
    ]
    return {"windows": windows, "turn": library.TurnRules(max_concurrent=5)}


WINDOWS = headline()["windows"]


def take_turn(limiter: Any, user: str, scopes: Any = None, library: Any = redislimits) -> None:
    with limiter.turn(user, scopes=scopes, model="gpt-4o", reserve_usd="0.05") as turn:
        turn.record(library.Usage(TOKENS_IN, TOKENS_OUT))


async def take_turn_async(limiter: Any, user: str, scopes: Any = None, library: Any = redislimits) -> None:
    async with limiter.turn(user, scopes=scopes, model="gpt-4o", reserve_usd="0.05") as turn:
        turn.record(library.Usage(TOKENS_IN, TOKENS_OUT))


def ours(url: str) -> Turn:
    return partial(take_turn, redislimits.Limiter(url, WINDOWS))


def released(url: str) -> Turn:
    old = old_release.module()
    return partial(take_turn, old.Limiter(url, namespace="old", **headline(old)), library=old)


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
