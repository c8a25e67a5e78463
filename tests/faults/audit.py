"""Compares a ledger, read through the public API, with the replicas' claims."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from redislimits import Limiter
from tests.faults.workload import LEASE, ORG_CEILING, RESERVATION, USER_CEILING, is_capped, options

TWICE, MISSING = "charged twice or too much", "missing with no excuse"
HELD, OVERSHOT = "holds left", "ceilings passed"
FINDINGS = (TWICE, MISSING, HELD, OVERSHOT)


@dataclass
class Audit:
    findings: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    lost: Counter = field(default_factory=Counter)  # micro-dollars, by excuse
    short: Counter = field(default_factory=Counter)  # turns and charges that lost some, by excuse
    booked: int = 0
    full: int = 0  # capped subjects with no room for another turn
    overshot_by_failover: int = 0  # micro-dollars

    def expect(self, what, amount, least, most):
        if not least <= amount <= most:
            self.findings[TWICE if amount > most else MISSING].append(
                f"{what}: {amount}, not {least}..{most}"
            )


def _micro(dollars):
    return int(dollars * 10**6)


def _subjects(claims):
    """By the id of its total window and its name, each subject's claims. Users come first."""
    subjects = defaultdict(list)
    for window, name in ("total", "user"), ("org-total", "org"):
        for claim in claims:
            subjects[window, getattr(claim, name)].append(claim)
    subjects["service-total", "service"] = claims
    return subjects


def _read(limiter, claims):
    return limiter.spending(claims[0].user, scopes={"org": claims[0].org})


def audit(url, claims, atomic, **overrides):
    result, subjects, journalled = Audit(), _subjects(claims), {}
    with Limiter(url, **options(timeout=30, **overrides)) as limiter:
        for (window, name), own in subjects.items():
            held = _micro(_read(limiter, own)[window].held_usd)
            if held > sum(claim.may_hold for claim in own):
                result.findings[HELD].append(f"{name} holds {held} for turns that have ended")

    after_leases = time.time() + 2 * LEASE
    with Limiter(url, **options(timeout=30, clock=lambda: after_leases, **overrides)) as limiter:
        for (window, name), own in subjects.items():
            spending = _once_swept(limiter, own, window)
            if spending[window].held_usd:
                result.findings[HELD].append(f"{name} holds {spending[window].held_usd} after every lease")
            if window == "total":
                journalled |= _check_journal(result, limiter.history(name, limit=None), own)
                rolling, total = spending["7d"], spending[window]
                result.expect(f"{name}'s rolling tokens", rolling.spent_tokens, *[total.spent_tokens] * 2)
                result.expect(
                    f"{name}'s rolling messages", rolling.spent_messages, *[total.spent_messages] * 2
                )
            _check_window(result, spending[window], name, own, journalled, atomic or window == "total")
    return result


def _once_swept(limiter, claims, window):
    """Lapsed holds are booked a batch at a time."""
    spending = _read(limiter, claims)
    while held := spending[window].held_usd:
        spending = _read(limiter, claims)
        if spending[window].held_usd == held:
            break
    return spending


def _check_journal(result, entries, claims):
    by_id, journalled = Counter(), {}
    for entry in entries:
        by_id[entry.id] += _micro(entry.usd)
    for claim in claims:
        journalled[id(claim)] = amount = sum(by_id.pop(each, 0) for each in claim.ids)
        result.expect(str(claim), amount, claim.least, claim.most)
        result.booked += amount
        if claim.excuse and amount < claim.spent:
            result.lost[claim.excuse] += claim.spent - amount
            result.short[claim.excuse] += 1
    for unknown, amount in by_id.items():
        result.expect(f"{unknown}, which no replica recorded", amount, 0, 0)
    return journalled


def _check_window(result, reading, name, claims, journalled, booked_with_journal):
    spent = _micro(reading.spent_usd)
    if booked_with_journal:
        least = most = sum(journalled[id(claim)] for claim in claims)
    else:
        least, most = sum(claim.least for claim in claims), sum(claim.most for claim in claims)
    result.expect(f"{name}'s dollars", spent, least, most)
    messages = map(sum, zip(*(claim.messages for claim in claims), strict=True))
    result.expect(f"{name}'s messages", reading.spent_messages, *messages)

    if is_capped(name):
        over = spent - (USER_CEILING if reading.scope == "user" else ORG_CEILING)
        result.full += over > -RESERVATION
        # A turn whose hold the new primary never heard of is still booked when it settles.
        forgotten = sum(claim.spent for claim in claims if (claim.excuse or "").startswith("fail_over"))
        if over > forgotten:
            result.findings[OVERSHOT].append(f"{name} is {over} over its ceiling")
        elif over > 0:
            result.overshot_by_failover += over
