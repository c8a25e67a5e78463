"""Lets a refused request wait for room, for jobs that pace themselves."""

import random
import threading
from collections.abc import Callable
from time import monotonic

from redislimits.errors import LimitExceeded
from redislimits.ledger.steps import Signal, Steps, T, Wait, afresh_after_fork
from redislimits.limiter.callers import Caller
from redislimits.policy.durations import Duration, duration

_Line = tuple[str | None, str | None]  # a window's id, and its subject's key
_LONGEST_JITTER = 0.25  # seconds


def checked_wait(wait: Duration | None) -> float | None:
    """In seconds."""
    return None if wait is None else duration(wait, "wait").total_seconds()


class Waiters:
    """Those who wait for one window stand in line, so that only the first asks when room comes free.

    That one also adds a little to its sleep, to keep out of step with other replicas.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._last_in: dict[_Line, Signal] = {}
        self._lock = threading.Lock()

    def patiently(self, caller: Caller, attempt: Callable[[], Steps[T]], seconds: float) -> Steps[T]:
        """Tries again while a refusal's wait ends within `seconds`, and otherwise raises it."""
        started, began = monotonic(), self._now()
        line: _Line | None = None
        mine = Signal()

        def left() -> float:  # by whichever clock has moved more, as the ledger's may stand still
            return seconds - max(monotonic() - started, (self._now() - began) / 1000)

        try:
            while True:
                try:
                    return (yield from attempt())
                except LimitExceeded as refusal:
                    pause, wanted = (
                        refusal.retry_after,
                        (refusal.window_id, caller.subjects.get(refusal.scope)),
                    )
                    if pause is None or pause > left():
                        raise
                if wanted != line:
                    self._leave(line, mine)
                    line, mine = wanted, Signal()
                    if ahead := self._join(line, mine):
                        yield Wait(ahead, max(left(), 0))
                        continue
                yield max(pause, min(pause + random.uniform(0, min(pause / 4, _LONGEST_JITTER)), left()))
        finally:
            self._leave(line, mine)

    def _join(self, line: _Line, mine: Signal) -> Signal | None:
        with self._lock:
            ahead, self._last_in[line] = self._last_in.get(line), mine
        return ahead

    def _leave(self, line: _Line | None, mine: Signal) -> None:
        with self._lock:
            if line and self._last_in.get(line) is mine:
                del self._last_in[line]
        mine.set()
