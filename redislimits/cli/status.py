"""Where a subject stands, and what would refuse its next turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from redislimits import Reading, UserSettings
from redislimits.cli.output import Failure
from redislimits.cli.session import Session
from redislimits.cli.subject import Subject
from redislimits.errors import Reason, Unit
from redislimits.policy.policy import Policy
from redislimits.policy.windows import UNITS


@dataclass(frozen=True)
class Gauge:
    """One unit of a reading."""

    unit: Unit
    spent: Decimal | int
    held: Decimal | int
    carried: Decimal | int
    limit: Decimal | int | None
    remaining: Decimal | int | None

    @classmethod
    def of(cls, reading: Reading, unit: Unit) -> "Gauge":
        names = ("spent", "held", "carried", "limit", "remaining")
        return cls(unit, *(getattr(reading, f"{name}_{unit}", 0) for name in names))

    @property
    def share(self) -> float:
        return 0.0 if self.limit is None else float(self.spent / self.limit) if self.limit else 1.0


@dataclass(frozen=True)
class Refusal:
    """One thing in a turn's way, with the fields of `LimitExceeded`."""

    reason: Reason
    window_id: str | None = None
    scope: str = "user"
    unit: Unit | None = None
    resets_at: datetime | None = None


@dataclass(frozen=True)
class Status:
    user: str | None
    chat: str | None
    scopes: dict[str, str]
    state: str
    blocked: bool
    time_zone: str
    windows: list[Reading]
    tightest: Reading | None
    limits: dict[str, Any]
    running: int | None
    max_concurrent: int | None
    refusals: list[Refusal]


def _full(policy: Policy, reading: Reading) -> Iterator[Refusal]:
    """A reading's own reason leaves out other turns' holds, which admission counts."""
    for gauge in (Gauge.of(reading, unit) for unit in UNITS):
        if gauge.limit is None or gauge.remaining is None:
            continue
        needed = policy.rules.min_remaining_usd if gauge.unit == "usd" else 0
        if not gauge.remaining or gauge.remaining < needed:
            reason: Reason = "exhausted" if gauge.spent >= gauge.limit else "reserve"
            yield Refusal(
                reason, reading.id, reading.scope, gauge.unit, reading.resets_at if reading.reason else None
            )


def read_status(session: Session, subject: Subject) -> Status:
    policy, rules = session.policy, session.policy.rules
    if not policy.windows:
        raise Failure("no window is declared, so nothing is counted and no turn is refused")
    reach = subject.reach & set(policy.scopes)
    if not reach and not subject.is_person:
        raise Failure("there is no service window: name a user, or give --scope NAME=ID")
    only = policy.scopes if subject.is_person else reach
    spending = session.spending(subject.user, subject.chat, subject.scopes, only)
    settings = session.settings(subject.user) if subject.is_person else UserSettings(False, {})
    running = session.running(subject.user) if subject.is_person else None

    refusals = [Refusal("blocked")] if settings.blocked else []
    enforced = [reading for reading in spending if policy.by_id[reading.id].enforce]
    enforced.sort(key=lambda reading: reading is not spending.tightest)
    full = [refusal for reading in enforced for refusal in _full(policy, reading)]
    refusals += sorted(full, key=lambda refusal: refusal.reason != "exhausted")
    if running and rules.max_concurrent and running >= rules.max_concurrent:
        refusals.append(Refusal("concurrency"))
    return Status(
        user=subject.user,
        chat=subject.chat,
        scopes=subject.scopes,
        state="exhausted" if settings.blocked else spending.tightest.state if spending.tightest else "ok",
        blocked=settings.blocked,
        time_zone=spending.time_zone,
        windows=spending.windows,
        tightest=spending.tightest,
        limits=settings.limits,
        running=running,
        max_concurrent=rules.max_concurrent,
        refusals=refusals,
    )
