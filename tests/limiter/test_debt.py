from decimal import Decimal

from redislimits import Calendar, FirstUse
from tests.limiter.common import admits, at, refusal, spend

FIVE_HOURS = FirstUse("5h", usd="0.30", carry_overrun=True)


def test_overrun_starts_the_next_window(make, clock):
    limiter = make(FIVE_HOURS)
    spend(limiter, usd="0.45")
    clock.advance("5h")
    reading = spend(limiter, usd=0)["5h"]
    assert reading.spent_usd == reading.carried_usd == Decimal("0.15")


def test_each_window_pays_one_ceiling_and_a_refused_request_opens_it(make, clock):
    limiter = make(FIVE_HOURS)
    spend(limiter, usd="0.95")
    for debt in "0.65", "0.35":
        clock.advance("5h")
        assert refusal(limiter).retry_after == 5 * 3600
        assert limiter.spending("anna")["5h"].spent_usd == Decimal(debt)
    clock.advance("5h")
    assert spend(limiter, usd=0)["5h"].spent_usd == Decimal("0.05")


def test_idleness_does_not_forgive_first_use_debt(make, clock, backend):
    limiter = make(FIVE_HOURS)
    spend(limiter, usd="0.95")
    assert backend.client.pttl(backend.key("{user:anna}")) == -1
    clock.advance("400d")
    assert limiter.spending("anna")["5h"].carried_usd == Decimal("0.65")
    assert not admits(limiter)


def test_the_hash_expires_again_once_the_debt_is_paid(make, clock, backend):
    limiter = make(FIVE_HOURS)
    spend(limiter, usd="0.45")
    clock.advance("5h")
    spend(limiter, usd="0.01")
    assert backend.client.pttl(backend.key("{user:anna}")) > 0


def test_calendar_periods_pay_as_they_pass(make, clock):
    limiter = make(Calendar("day", tokens=100, carry_overrun=True))
    spend(limiter, tokens=350)
    assert refusal(limiter).resets_at == at("2026-01-04T00:00Z")
    assert refusal(limiter, reserve_tokens=60).resets_at == at("2026-01-05T00:00Z")
    clock.set("2026-01-04T00:00Z")
    assert spend(limiter, tokens=0)["day"].carried_tokens == 50


def test_debt_is_measured_by_the_ceiling_that_admitted_the_spend(make, clock):
    plan = {"anna": 10}
    limiter = make(Calendar("day", usd=lambda who: plan[who.user], carry_overrun=True))
    turn = limiter.begin("anna")
    plan["anna"] = 5
    turn.record(usd=12)
    turn.settle()
    clock.advance("1d")
    assert limiter.spending("anna")["day"].carried_usd == 2


def test_no_debt_accrues_without_a_ceiling_that_binds(make, clock):
    for user, window, options in [
        ("absent", {"usd": lambda who: None}, {}),
        ("zero", {"usd": 0}, {}),
        ("exempt", {"usd": 1}, {"exempt": lambda who: True}),
        ("trial", {"usd": 1, "enforce": False}, {}),
    ]:
        make(Calendar("day", carry_overrun=True, **window), **options).charge(usd=50, user=user)
        clock.advance("1d")
        assert make(Calendar("day", usd=1, carry_overrun=True)).spending(user)["day"].spent_usd == 0
