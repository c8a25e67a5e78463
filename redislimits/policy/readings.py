"""What the ledger's rows mean: readings for people, and the refusal of a request."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, NamedTuple

from redislimits.errors import LimitExceeded, Reason, iso
from redislimits.policy.amounts import from_micro
from redislimits.policy.calendar import to_datetime
from redislimits.policy.policy import Policy, Spec
from redislimits.policy.windows import UNITS

State = Literal["ok", "warning", "exhausted"]

_STATES: tuple[State, ...] = ("ok", "warning", "exhausted")
_REASONS: dict[int | None, Reason | None] = {None: None, 1: "exhausted", 2: "reserve", 3: "reserve"}
_ONLY_HOLDS = 3
_SOON = 1000  # the wait while only other turns are in the way, in ms


class Row(NamedTuple):
    """One window in a script's reply, as lua/lib/readings.lua lays it out."""

    usd: int
    tokens: int
    messages: int
    unknown: int
    held_usd: int
    held_tokens: int
    starts: int | None
    ends: int | None
    limit_usd: int | None
    limit_tokens: int | None = None
    limit_messages: int | None = None
    carried_usd: int = 0
    carried_tokens: int = 0
    reason: int | None = None
    unit: int | None = None
    wait: int | None = None
    more_periods: int = 0


class Answer(NamedTuple):
    """The rows that one script gave for its windows, and the time at which it ran."""

    windows: Sequence[Spec]
    rows: Sequence[Sequence[Any]]
    now: int


def _in_order(policy: Policy, answers: Iterable[Answer]) -> list[tuple[Spec, Row, int]]:
    found = {
        window: (window, Row(*row), answer.now)
        for answer in answers
        for window, row in zip(answer.windows, answer.rows, strict=True)
    }
    return [found[window] for window in policy.windows if window in found]


def _wait(window: Spec, row: Row, now: int) -> float:
    """Milliseconds until spend stops blocking this window; infinite if it never does."""
    if row.wait is None:
        return math.inf
    if not (window.periods and row.more_periods):
        return row.wait
    try:
        return window.periods.start(now + row.wait, row.more_periods) - now
    except (OverflowError, ValueError):  # the debt outlasts the calendar
        return math.inf


def moment(instant: float | None) -> datetime | None:
    return None if instant is None or instant == math.inf else to_datetime(int(instant))


def refusal(policy: Policy, answers: Sequence[Answer], blocked: bool) -> LimitExceeded:
    time_zone, now = policy.options.time_zone, answers[0].now
    if blocked:
        return LimitExceeded("blocked", time_zone=time_zone)
    full = [each for each in _in_order(policy, answers) if each[1].reason]
    if not full:
        return LimitExceeded(
            "concurrency", retry_after=_SOON / 1000, resets_at=moment(now + _SOON), time_zone=time_zone
        )
    window, row, now = max(full, key=lambda each: (_wait(*each), -(each[1].reason or 0)))
    wait = _SOON if row.reason == _ONLY_HOLDS else _wait(window, row, now)
    exhausted = any(_REASONS[each[1].reason] == "exhausted" for each in full)
    return LimitExceeded(
        reason="exhausted" if exhausted else "reserve",
        window_id=window.id,
        scope=window.scope,
        unit=UNITS[(row.unit or 1) - 1],
        retry_after=None if wait == math.inf else wait / 1000,
        resets_at=moment(now + wait),
        period=window.period,
        hours=window.hours,
        time_zone=window.time_zone,
    )


@dataclass(frozen=True)
class Reading:
    """One window of one subject. `remaining_*` is the ceiling less what is spent and held."""

    id: str
    scope: str
    period: str
    hours: float | None
    spent_usd: Decimal
    spent_tokens: int
    spent_messages: int
    held_usd: Decimal
    held_tokens: int
    limit_usd: Decimal | None
    limit_tokens: int | None
    limit_messages: int | None
    remaining_usd: Decimal | None
    remaining_tokens: int | None
    remaining_messages: int | None
    carried_usd: Decimal
    carried_tokens: int
    cost_unknown: bool
    share: float
    state: State
    reason: Reason | None
    start: datetime | None
    resets_at: datetime | None


def _left(limit: int | None, used: int) -> int | None:
    return None if limit is None else max(0, limit - used)


def _reading(window: Spec, row: Row, now: int, warn_at: float) -> Reading:
    pairs = (row.usd, row.limit_usd), (row.tokens, row.limit_tokens), (row.messages, row.limit_messages)
    share = max((spent / limit if limit else 1.0 for spent, limit in pairs if limit is not None), default=0.0)
    resets_at: float | None = row.ends
    # A first-use window that is closed has no end yet, even if its debt fills it.
    if row.reason and (row.ends is not None or window.kind == "rolling"):
        resets_at = now + _wait(window, row, now)
    remaining_usd = _left(row.limit_usd, row.usd + row.held_usd)
    return Reading(
        id=window.id,
        scope=window.scope,
        period=window.period,
        hours=window.hours,
        spent_usd=from_micro(row.usd),
        spent_tokens=row.tokens,
        spent_messages=row.messages,
        held_usd=from_micro(row.held_usd),
        held_tokens=row.held_tokens,
        limit_usd=None if row.limit_usd is None else from_micro(row.limit_usd),
        limit_tokens=row.limit_tokens,
        limit_messages=row.limit_messages,
        remaining_usd=None if remaining_usd is None else from_micro(remaining_usd),
        remaining_tokens=_left(row.limit_tokens, row.tokens + row.held_tokens),
        remaining_messages=_left(row.limit_messages, row.messages),
        carried_usd=from_micro(row.carried_usd),
        carried_tokens=row.carried_tokens,
        cost_unknown=row.unknown > 0,
        share=share,
        state="exhausted" if row.reason else "warning" if share >= warn_at else "ok",
        reason=_REASONS[row.reason],
        start=moment(row.starts),
        resets_at=moment(resets_at),
    )


class Spending:
    """Every window that applies to a caller, as it stood at one moment."""

    def __init__(self, policy: Policy, answers: Sequence[Answer], blocked: bool) -> None:
        # Most settles never look at their result, so readings are built on first use.
        self._policy = policy
        self._answers = answers
        self.blocked = blocked

    @cached_property
    def _rows(self) -> list[tuple[Spec, Row, int]]:
        return _in_order(self._policy, self._answers)

    @cached_property
    def windows(self) -> list[Reading]:
        return [_reading(*each, self._policy.options.warn_at) for each in self._rows]

    @cached_property
    def tightest(self) -> Reading | None:
        """The enforced window in the worst state, then with the longest wait, then the largest share."""
        ranked = [
            (
                (_STATES.index(reading.state), _wait(window, row, now) if row.reason else 0, reading.share),
                reading,
            )
            for reading, (window, row, now) in zip(self.windows, self._rows, strict=True)
            if window.enforce and (row.limit_usd, row.limit_tokens, row.limit_messages) != (None, None, None)
        ]
        return max(ranked, key=lambda each: each[0])[1] if ranked else None

    @property
    def state(self) -> State:
        if self.blocked:
            return "exhausted"
        return self.tightest.state if self.tightest else "ok"

    @property
    def time_zone(self) -> str:
        return self._policy.options.time_zone

    def __getitem__(self, window_id: str) -> Reading:
        for reading in self.windows:
            if reading.id == window_id:
                return reading
        raise KeyError(f"no window {window_id!r} here; there are: {[each.id for each in self.windows]}")

    def __iter__(self) -> Iterator[Reading]:
        return iter(self.windows)

    def __contains__(self, window_id: object) -> bool:
        return any(reading.id == window_id for reading in self.windows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spending) and (self.windows, self.blocked) == (other.windows, other.blocked)

    def __repr__(self) -> str:
        return f"Spending(state={self.state!r}, blocked={self.blocked}, windows={self.windows!r})"

    def _public(self, reading: Reading | None) -> dict[str, Any]:
        return {
            "state": reading.state if reading else "ok",
            "reason": reading and reading.reason,
            "windowId": reading and reading.id,
            "period": reading and reading.period,
            "hours": reading and reading.hours,
            "share": reading.share if reading else 0.0,
            "resetsAt": iso(reading.resets_at) if reading else None,
            "timeZone": self._policy.by_id[reading.id].time_zone if reading else self.time_zone,
        }

    def public(self) -> dict[str, Any]:
        """The browser's view, ready for `json.dumps`. It has no dollar amount in it."""
        view = self._public(self.tightest)
        if self.blocked:
            view |= {"state": "exhausted", "reason": "blocked", "resetsAt": None}
        view["windows"] = [self._public(reading) for reading in self.windows]
        for reading, shown in zip(self.windows, view["windows"], strict=True):
            # A ceiling that is only being tried out must not count down in front of users.
            if reading.remaining_messages is not None and self._policy.by_id[reading.id].enforce:
                shown["remaining"] = reading.remaining_messages
        return view
