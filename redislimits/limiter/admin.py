"""An operator's calls: personal limits, blocking, resets and the journal."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeAlias
from urllib.parse import unquote

from redislimits.errors import ConfigError
from redislimits.ledger import keys
from redislimits.ledger.ledger import FixedPlan, Job, Keys, Reply, in_time, new_id, text
from redislimits.ledger.steps import Call, Steps
from redislimits.limiter.callers import Caller
from redislimits.limiter.desk import Desk
from redislimits.policy import amounts
from redislimits.policy.calendar import to_datetime
from redislimits.policy.durations import MILLISECOND
from redislimits.policy.policy import Policy, Spec
from redislimits.policy.validation import suggestion
from redislimits.policy.who import Id, Scopes
from redislimits.policy.windows import UNITS, lowered

Limit: TypeAlias = amounts.Money | None
Limits: TypeAlias = Mapping[str, Limit | Mapping[str, Limit]]

_FIRST_PAGE = 500


class _NotUnderBudget(ConfigError, ValueError):
    """The fault may be in the limiter's set-up or in the call."""


@dataclass(frozen=True)
class UserSettings:
    """`limits` has the form that `set_user_settings` takes."""

    blocked: bool
    limits: dict[str, Any]


@dataclass(frozen=True)
class JournalEntry:
    """One kind and model of one turn or charge."""

    at: datetime
    id: str
    chat: str | None
    kind: str
    model: str | None
    provider: str | None
    tokens: int
    usd: Decimal
    estimated: bool
    cost_unknown: bool


def _changes(window: Spec, value: object) -> list[list[Any]]:
    """Rows of [group, field, value] for lua/settings.lua, where False deletes."""
    if window.scope not in ("user", "chat"):
        raise ValueError(f"window {window.id!r} is shared: only user and chat windows take personal limits")
    if isinstance(value, Mapping):
        by_unit = dict(value)
    elif lowered(value) == "default":
        return [[keys.escape(window.id), unit, False] for unit in UNITS]
    elif value is None or len(window.ceilings) == 1:
        by_unit = dict.fromkeys(window.ceilings, value)
    else:
        example = {next(iter(window.ceilings)): value}
        raise ValueError(f"window {window.id!r} has several ceilings: give a mapping such as {example!r}")
    changes = []
    for unit, limit in by_unit.items():
        if unit not in window.ceilings:
            raise ValueError(
                f"window {window.id!r} has no {unit!r} ceiling, {suggestion(unit, window.ceilings)}"
            )
        stored = (
            False
            if lowered(limit) == "default"
            else "none"
            if limit is None
            else amounts.ceiling(limit, unit)
        )
        changes.append([keys.escape(window.id), unit, stored])
    return changes


def _read_settings(policy: Policy, pairs: list[Any]) -> UserSettings:
    fields = dict(zip(map(text, pairs[::2]), map(text, pairs[1::2]), strict=True))
    limits: dict[str, Any] = {}
    for field, value in sorted(fields.items()):
        window_id, _, unit = field.rpartition(":")
        if window_id:
            amount = amounts.from_micro if unit == "usd" else int
            limits.setdefault(unquote(window_id), {})[unit] = None if value == "none" else amount(int(value))
    for window_id, by_unit in limits.items():
        window = policy.by_id.get(window_id)
        if window and by_unit.keys() == window.ceilings.keys():
            values = set(by_unit.values())
            limits[window_id] = values.pop() if len(by_unit) == 1 or values == {None} else by_unit
    return UserSettings(fields.get("blocked") == "1", limits)


def _settings(desk: Desk, home: str, changes: list[list[Any]]) -> Steps[Reply]:
    plan = FixedPlan({"dedupe": desk.policy.options.dedupe_for // MILLISECOND})
    job = Job(plan, Keys([home + keys.RECEIPTS, home, home + keys.SETTINGS]))
    request = {"id": new_id(), "changes": changes} if changes else {}
    return in_time((yield from desk.ledger.run("settings", job, request)))


def user_settings(
    desk: Desk, user: Id | None, limits: Limits | None = None, blocked: bool | None = None
) -> Steps[UserSettings]:
    if not isinstance(blocked, bool | None):
        raise TypeError(f"blocked must be True, False or None, got {blocked!r}")
    if not isinstance(limits, Mapping | None):
        raise TypeError(f"limits must be a mapping such as {{'week': 5}}, got {type(limits).__name__}")
    if limits and desk.policy.options.budget is not None:
        raise _NotUnderBudget("personal limits cannot be combined with budget: declare windows instead")
    changes = [
        row for name, value in (limits or {}).items() for row in _changes(desk.policy.window(name), value)
    ]
    if blocked is not None:
        changes.append(["", "blocked", blocked and 1])
    home = Caller(desk.policy, user, None, None, spends=False).subjects["user"]
    reply = yield from _settings(desk, home, changes)
    return _read_settings(desk.policy, reply[2])


def reset_window(
    desk: Desk, window_id: str, user: Id | None, chat: Id | None, scopes: Scopes | None
) -> Steps[None]:
    window = desk.policy.window(window_id)
    caller = Caller(desk.policy, user, chat, scopes, spends=False)
    if window.scope not in caller.subjects:
        needed = "chat=" if window.scope == "chat" else f"scopes={{{window.scope!r}: ...}}"
        raise ValueError(f"window {window_id!r} is kept per {window.scope}: say which, with {needed}")
    (part,) = desk.planner.parts({window.scope: caller.subjects[window.scope]}, caller.ceilings, False)
    in_time((yield from desk.ledger.run("reset", part, {"id": new_id(), "name": keys.counters(window)})))


def _entry(fields: dict[str, Any]) -> JournalEntry:
    return JournalEntry(
        at=to_datetime(int(fields["at"])),
        id=fields["id"],
        chat=fields.get("chat"),
        kind=fields["kind"],
        model=fields.get("model"),
        provider=fields.get("provider"),
        tokens=int(fields["tokens"]),
        usd=amounts.from_micro(int(fields["usd"])),
        estimated=fields.get("estimated", False),
        cost_unknown=fields.get("cost_unknown", False),
    )


def history(desk: Desk, user: Id | None, chat: Id | None, limit: int | None) -> Steps[list[JournalEntry]]:
    most = 2**31 if limit is None else amounts.count(limit, "limit")
    caller = Caller(desk.policy, user, chat, None, spends=False)
    home, options = caller.subjects["user"], desk.policy.options
    now = (yield from _settings(desk, home, []))[1]  # which also refuses a newer format
    oldest = now - options.journal_for // MILLISECOND if options.journal_for else -1
    # Each try reads from the top, so that entries arriving meanwhile cannot be seen twice.
    size = most if chat is None else _FIRST_PAGE
    while True:
        size = min(size, options.journal_max or size)
        call = Call(("LRANGE", home + keys.JOURNAL, 0, max(size, 1) - 1), home, options.timeout)
        rows = [json.loads(row) for row in (yield from desk.ledger.send(call))]
        found = [row for row in rows if row["at"] > oldest and caller.chat_text in (None, row.get("chat"))]
        if len(found) >= most or len(rows) < size or size == options.journal_max or rows[-1]["at"] <= oldest:
            found.sort(key=lambda row: -row["at"])  # a lapse can be booked long after its time
            return [_entry(row) for row in found[:most]]
        size *= 8
