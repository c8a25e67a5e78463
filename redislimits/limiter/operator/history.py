"""Reads a user's journal."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from redislimits.ledger import keys
from redislimits.ledger.steps import Steps
from redislimits.limiter.callers import Caller
from redislimits.limiter.engine import Engine
from redislimits.limiter.operator.settings import stored_settings
from redislimits.policy import amounts
from redislimits.policy.calendar import to_datetime
from redislimits.policy.durations import MILLISECOND
from redislimits.policy.who import Id

_FIRST_PAGE = 500


@dataclass(frozen=True)
class JournalEntry:
    """A line of a user's history: what one turn or charge spent on one kind, model and provider.

    `estimated` means that the counts are not the provider's own, and `cost_unknown` that `usd` is only a
    lower bound.
    """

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
    credit_usd: Decimal | None = amounts.ZERO
    """The part of `usd` that credits paid. None where another script billed a lapsed hold to them."""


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
        credit_usd=None if "credit_unknown" in fields else amounts.from_micro(int(fields.get("credit", 0))),
    )


def history(engine: Engine, user: Id | None, chat: Id | None, limit: int | None) -> Steps[list[JournalEntry]]:
    most = 2**31 if limit is None else amounts.count(limit, "limit")
    caller = Caller(engine.policy, user, chat, None, spends=False)
    key, options = caller.subjects["user"], engine.policy.options
    now = (yield from stored_settings(engine, key)).now  # which also refuses a newer format
    oldest = now - options.journal_for // MILLISECOND if options.journal_for else -1
    # Each try reads from the top, so that entries arriving meanwhile cannot be seen twice.
    size = most if chat is None else _FIRST_PAGE
    while True:
        size = min(size, options.journal_max or size)
        stored = yield from engine.ledger.command("LRANGE", key + keys.JOURNAL, 0, max(size, 1) - 1, key=key)
        rows = [json.loads(row) for row in stored]
        found = [row for row in rows if row["at"] > oldest and caller.chat_text in (None, row.get("chat"))]
        if len(found) >= most or len(rows) < size or size == options.journal_max:
            found.sort(key=lambda row: -row["at"])  # a lapse or a charge can be booked long after its time
            return [_entry(row) for row in found[:most]]
        size *= 8
