"""A user's journal as a table."""

from decimal import Decimal

from redislimits import JournalEntry
from redislimits.cli.output import Line, amount, columns, local, quantity


def _row(entry: JournalEntry, time_zone: str) -> list[str]:
    flags = {"estimated": entry.estimated, "cost unknown": entry.cost_unknown}
    return [
        local(entry.at, time_zone, seconds=True),
        entry.chat or "",
        entry.kind,
        "/".join(filter(None, (entry.provider, entry.model))),
        amount(entry.tokens, "tokens"),
        amount(entry.usd),
        entry.id,
        ", ".join(flag for flag in flags if flags[flag]),
    ]


def history_page(entries: list[JournalEntry], time_zone: str) -> list[Line]:
    header = ["at", "chat", "kind", "model", ">tokens", ">usd", "id", ""]
    usd, tokens = sum((each.usd for each in entries), Decimal(0)), sum(each.tokens for each in entries)
    total = f"These come to {amount(usd)} and {quantity(tokens, 'tokens')}."
    return [*columns(header, (_row(entry, time_zone) for entry in entries)), "", total]
