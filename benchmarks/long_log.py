"""One rolling window, from 100 charges to a million."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from redislimits import Limiter, Rolling, Usage
from redislimits.testing import ManualClock
from tests.servers import Server

WEEK = 7 * 86_400_000
START = 1_767_225_600_000
USAGE = Usage(1154, 211)


@dataclass(frozen=True)
class Point:
    """`read` and `charge` are times, against those of a log of 100 charges."""

    charges: int
    bytes: int
    read: float
    charge: float


class LongLog:
    """Charges arrive evenly, and the last of them comes before the first has aged out."""

    def __init__(self, server: Server, charges: int) -> None:
        self._server, self._total, self._step = server, charges, WEEK * 99 // 100 // charges
        self._clock, self._count = ManualClock(START / 1000), 0
        self._limiter = Limiter(
            server.url, [Rolling("7d", tokens=10**15)], namespace="log", clock=self._clock
        )

    def _charge(self, user: str) -> None:
        self._limiter.charge(USAGE, user=user)

    def _tick(self) -> None:
        self._clock.set((START + self._count * self._step) / 1000)
        self._count += 1

    def _ratio(self, call: Callable[[str], object], short: str) -> float:
        times: dict[str, list[float]] = {"long": [], short: []}
        for _ in range(20):
            self._tick()
            for user, spent in times.items():
                started = time.perf_counter()
                call(user)
                spent.append(time.perf_counter() - started)
        return statistics.fmean(times["long"]) / statistics.fmean(times[short])

    def _point(self) -> Point:
        reads, charges, count, now = [], [], self._count, self._clock()
        for number in range(9):
            short = f"short-{count}-{number}"
            for back in range(90, 0, -1):
                self._clock.set(now - back)
                self._charge(short)
            before = self._count
            reads.append(self._ratio(self._limiter.spending, short))
            self._count = before
            charges.append(self._ratio(self._charge, short))
        size = self._server.client.memory_usage("log:{user:long}:log", samples=0)
        return Point(self._count, size, statistics.median(reads), statistics.median(charges))

    def fill(self) -> list[Point]:
        points = []
        for size in sorted({min(size, self._total) for size in (1000, 10**4, 25_000, 10**5, 300_000, 10**6)}):
            while self._count < size - 180:  # measuring makes the last 180 charges
                self._tick()
                self._charge("long")
            points.append(self._point())
        return points

    def ageing(self) -> tuple[int, float]:
        """Watch the charges leave. Returns how often it under-counted, and the worst lateness as a share."""
        under, late = 0, 0
        for cutoff in range(0, self._count * self._step, self._count * self._step // 5000 + 1):
            self._clock.set((START + cutoff + WEEK) / 1000)
            counted = self._limiter.spending("long")["7d"].spent_tokens // USAGE.total_tokens
            oldest_counted = (self._count - counted) * self._step
            under += counted < self._count - (cutoff // self._step + 1)
            late = max(late, cutoff - oldest_counted)
        return under, late / WEEK

    def wake(self) -> None:
        """The first calls after a long idle, which find the whole log and journal out of date."""
        self._clock.advance("100d")
        for _ in range(100):
            self._clock.advance(1)
            with self._limiter.turn("long") as turn:
                turn.record(USAGE)
