"""What `on_threshold` is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from redislimits.errors import Unit
from redislimits.policy.amounts import from_micro
from redislimits.policy.policy import Policy, Spec
from redislimits.policy.readings import moment
from redislimits.policy.who import Id, Scopes, Who
from redislimits.policy.windows import UNITS


@dataclass(frozen=True)
class ThresholdEvent:
    """A window reached a share of a ceiling. Amounts are `Decimal` dollars or counts, by `unit`."""

    window_id: str
    scope: str
    period: str
    hours: float | None
    unit: Unit
    threshold: float
    share: float
    used: Decimal | int
    limit: Decimal | int
    remaining: Decimal | int
    start: datetime | None
    resets_at: datetime | None
    user: Id | None
    chat: Id | None
    scopes: Scopes


def read_event(policy: Policy, windows: Sequence[Spec], who: Who, row: Sequence[Any]) -> ThresholdEvent:
    """`row` is laid out by lua/lib/thresholds.lua."""
    position, unit_number, threshold_index, used, limit, starts, ends = row
    window, unit = windows[position], UNITS[unit_number - 1]
    amount = from_micro if unit == "usd" else int
    return ThresholdEvent(
        window_id=window.id,
        scope=window.scope,
        period=window.period,
        hours=window.hours,
        unit=unit,
        threshold=policy.thresholds[threshold_index],
        share=used / limit,
        used=amount(used),
        limit=amount(limit),
        remaining=amount(max(0, limit - used)),
        start=moment(starts),
        resets_at=moment(ends),
        user=who.user,
        chat=who.chat,
        scopes=who.scopes,
    )
