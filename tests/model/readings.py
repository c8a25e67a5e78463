"""The model's answers, in the shapes that a limiter gives them."""

from decimal import Decimal

from redislimits import LimitExceeded
from tests.model.calendars import HOUR, moment
from tests.model.records import Need
from tests.model.windows import NEVER, UNITS

WARN_AT = 0.8
STATES = ("ok", "warning", "exhausted")


def dollars(micro):
    return None if micro is None else Decimal(micro) / 1_000_000


def public(unit, amount):
    return dollars(amount) if unit == "usd" else amount


def _reading(ledger, window, subject, ceilings, models):
    """The fields of a `Reading`, and its rank in the contest for the tightest."""
    meter, now = subject.meters[window], ledger.now
    fields = {
        "id": window.id,
        "scope": window.scope,
        "period": {"calendar": window.unit, "total": "none"}.get(window.kind, window.kind),
        "hours": window.width and window.width / HOUR,
        "cost_unknown": meter.spent("unknown", now) > 0,
    }
    shares = []
    for unit in UNITS:
        spent, held, ceiling = meter.spent(unit, now), subject.held(unit), ceilings.get(unit)
        amounts = {"spent": spent, "limit": ceiling, "remaining": ceiling and max(0, ceiling - spent - held)}
        if unit != "messages":
            amounts |= {"held": held, "carried": meter.carried(unit, now)}
        fields |= {f"{name}_{unit}": public(unit, amount) for name, amount in amounts.items()}
        if ceiling is not None:
            shares.append(spent / ceiling if ceiling else 1.0)

    any_turn = {"usd": Need(max(1, ledger.setup.min_remaining)), "tokens": Need(1), "messages": Need(1)}
    found = list(ledger.obstacles(window, subject, ceilings, any_turn))
    until = max((each.until for each in found), default=now)
    start, end = meter.span(now)
    if found and start is not None:
        end = None if until == NEVER else until
    share = max(shares, default=0.0)
    state = "exhausted" if found else "warning" if share >= WARN_AT else "ok"
    reasons = {each.reason for each in found}
    fields |= {
        "share": share,
        "state": state,
        "reason": "exhausted" if "exhausted" in reasons else "reserve" if reasons else None,
        "start": moment(start),
        "resets_at": moment(end),
    }
    competes = shares and window.enforce and subject.counts_any(models)
    return fields, (STATES.index(state), until, share) if competes else None


def check_spending(ledger, caller, spending, plan=None, models=()):
    """`models` are those whose windows may be the tightest."""
    plan = plan or ledger.plan(caller.user)
    ledger.anchors_seen = plan.anchors
    expected = [
        _reading(ledger, window, subject, ledger.ceilings(window, caller, plan), models)
        for window, subject, _ in ledger.windows_of(caller)
    ]
    for reading, (fields, _) in zip(spending.windows, expected, strict=True):
        wrong = {
            name: (got, value) for name, value in fields.items() if (got := getattr(reading, name)) != value
        }
        assert not wrong, f"window {reading.id} of {caller}, as (limiter, model): {wrong}"
        ledger.tally["read: " + reading.state] += 1
        ledger.tally["read: in debt"] += bool(reading.carried_usd or reading.carried_tokens)
        ledger.tally["read: cost unknown"] += reading.cost_unknown

    ranks = {fields["id"]: rank for fields, rank in expected if rank}
    worst = max(ranks.values(), default=None)
    assert (spending.tightest and ranks[spending.tightest.id]) == worst
    assert spending.blocked == bool(ledger.blocks(caller))
    payer = ledger.payer(caller)
    assert spending.credit_usd == dollars(payer and payer.account.balance(ledger.now))
    ledger.tally["read: overdrawn"] += (spending.credit_usd or 0) < 0
    assert spending.state == ("exhausted" if spending.blocked else STATES[worst[0]] if worst else "ok")


def check_refusal(ledger, expected, refusal):
    assert isinstance(refusal, LimitExceeded), f"got {refusal!r}, expected {expected}"
    until = None if expected.until == NEVER else expected.until
    answer = refusal.reason, refusal.retry_after, refusal.resets_at
    wanted = expected.reason, until and (until - ledger.now) / 1000, moment(until)
    assert answer == wanted, f"the limiter says {answer}, and the model {wanted}"
    culprits = [(each.window.id, each.window.scope, each.unit) for each in expected.culprits]
    named = refusal.window_id, refusal.scope, refusal.unit
    assert named in (culprits or [(None, scope, None) for scope in expected.scopes]), (
        f"{named} is not among {culprits}"
    )
