"""What `on_threshold` is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from redislimits.errors import Unit
from redislimits.ledger import keys
from redislimits.ledger.calls import Crossing
from redislimits.policy.amounts import from_micro
from redislimits.policy.policy import Spec
from redislimits.policy.readings import moment
from redislimits.policy.who import Id, Scopes, Who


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


def threshold_event(windows: Sequence[Spec], who: Who, crossing: Crossing) -> ThresholdEvent:
    window = next(window for window in windows if keys.counters(window) == crossing.window)
    return ThresholdEvent(
        window_id=window.id,
        scope=window.scope,
        period=window.period,
        hours=window.hours,
        **measures(crossing),
        user=who.user,
        chat=who.chat,
        scopes=who.scopes,
    )


def measures(crossing: Crossing) -> dict[str, Any]:
    """The fields of a `ThresholdEvent` that the ledger gives."""
    used, limit = crossing.used, crossing.limit
    amount = from_micro if crossing.unit == "usd" else int
    return {
        "unit": crossing.unit,
        "threshold": crossing.threshold,
        "share": used / limit,
        "used": amount(used),
        "limit": amount(limit),
        "remaining": amount(max(0, limit - used)),
        "start": moment(crossing.starts),
        "resets_at": moment(crossing.ends),
    }
