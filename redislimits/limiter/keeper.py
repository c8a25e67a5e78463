"""The background's work: checkpoint open turns, and retry the backlog."""

import logging
import random
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from redislimits.errors import LedgerError
from redislimits.ledger.steps import Steps, afresh_after_fork
from redislimits.limiter.backlog import Backlog
from redislimits.limiter.desk import Desk
from redislimits.policy.durations import HOUR

log = logging.getLogger("redislimits")

_FIRST_RETRY, _SLOWEST_RETRY = 0.05, 0.5


class Leased(Protocol):
    id: str
    _began: int
    _due: float

    @property
    def _has_spend(self) -> bool: ...
    def _checkpoint(self) -> Steps[None]: ...


class Keeper:
    """`rouse(now)` makes sure that something keeps running `round`; with `now`, it also ends a pause."""

    def __init__(self, desk: Desk, rouse: Callable[[bool], None]) -> None:
        self.desk = desk
        self.backlog = Backlog(desk, self._backlog_grew)
        self._rouse = rouse
        self._interval = desk.policy.rules.lease.total_seconds() / 3
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self.turns: dict[str, weakref.ref[Leased]] = {}  # weak: a turn that is dropped must lapse
        self._retry = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.turns or self.backlog.waiting)

    def _backlog_grew(self) -> None:
        self._rouse(not self._retry)

    def watch(self, turn: Leased, at_once: bool) -> None:
        turn._due = 0 if at_once else monotonic() + self._interval
        self.turns[turn.id] = weakref.ref(turn)
        self._rouse(at_once)

    def round(self) -> Steps[float]:
        """Do what is due, and say how many seconds may pass before the next round."""
        soonest = monotonic() + self._interval
        try:
            for turn_id, reference in self.turns.copy().items():
                soonest = min(soonest, (yield from self._renew(turn_id, reference())))
            if not self.backlog.waiting or (yield from self.backlog.drain()):
                self._retry = 0
            if self.backlog.waiting:  # looked at after the reset: a write that came before it woke nobody
                self._retry = min(max(self._retry * 2, _FIRST_RETRY), _SLOWEST_RETRY)
                soonest = min(soonest, monotonic() + self._retry * random.uniform(0.5, 1))
        except Exception:
            log.exception("Background work failed, and will be tried again")
            return min(self._interval, _SLOWEST_RETRY)
        return max(soonest - monotonic(), 0.001)

    def _renew(self, turn_id: str, turn: Leased | None) -> Steps[float]:
        if turn is None or self.desk.ledger.now() - turn._began >= HOUR:
            self.turns.pop(turn_id, None)
            return float("inf")
        # A little early is fine, and lets one round serve many turns.
        if turn._due - self._interval / 10 <= monotonic():
            turn._due = monotonic() + self._interval
            yield from self._checkpoint(turn)
        return turn._due

    def _checkpoint(self, turn: Leased) -> Steps[None]:
        try:
            yield from turn._checkpoint()
        except LedgerError as error:
            log.error("Could not checkpoint turn %s: %s", turn.id, error)

    def close(self) -> Steps[None]:
        """Turns that are still open lapse, unless they settle, so what they have spent is saved."""
        turns, self.turns = self.turns, {}
        try:
            for reference in list(turns.values()):
                if (turn := reference()) and turn._has_spend:
                    yield from self._checkpoint(turn)
            yield from self.backlog.drain()
        finally:
            self.backlog.abandon("the limiter closed while Redis was unavailable")
