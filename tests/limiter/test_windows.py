from decimal import Decimal

import pytest

from redislimits import Calendar, FirstUse, Rolling, Total, Usage
from tests.limiter.common import admits, at, refusal, spend

SHAPES = {
    "rolling": lambda **ceilings: Rolling("1h", id="w", **ceilings),
    "first_use": lambda **ceilings: FirstUse("1h", id="w", **ceilings),
    "calendar": lambda **ceilings: Calendar("day", id="w", **ceilings),
    "total": lambda **ceilings: Total(id="w", **ceilings),
}


def test_each_ceiling_of_each_shape_binds_at_exactly_its_limit(make):
    for name, shape in SHAPES.items():
        for unit, limit in ("usd", "0.00002"), ("tokens", 20), ("messages", 2):
            limiter, user = make(shape(**{unit: limit})), name + unit
            spend(limiter, user, tokens=19)
            assert spend(limiter, user, tokens=1)["w"].share == 1
            refused = refusal(limiter, user)
            assert (refused.reason, refused.window_id, refused.unit) == ("exhausted", "w", unit)


def test_a_ceiling_of_zero_locks_out_for_good(make):
    for shape in SHAPES.values():
        for unit in "usd", "tokens", "messages":
            assert refusal(make(shape(**{unit: 0}))).retry_after is None


def test_a_ceiling_function_that_gives_none_lifts_the_ceiling_but_spend_counts(make):
    limiter = make(Total(usd=lambda who: None))
    spend(limiter, usd=500)
    reading = spend(limiter, usd=500)["total"]
    assert (reading.spent_usd, reading.limit_usd, reading.remaining_usd) == (1000, None, None)
    assert limiter.spending("anna").tightest is None


def test_a_rolling_wait_lasts_until_the_request_fits(make, clock):
    limiter = make(Rolling("60s", tokens=100))
    spend(limiter, tokens=10)
    clock.advance(30)
    spend(limiter, tokens=100)
    clock.advance(10)
    assert refusal(limiter).retry_after == 50
    clock.advance(49.999)
    assert not admits(limiter)
    clock.advance(0.001)
    assert admits(limiter)


def test_a_larger_reservation_waits_for_more_to_age_out(make, clock):
    limiter = make(Rolling("60s", tokens=100))
    for _ in range(9):
        spend(limiter, tokens=10)
        clock.advance(1)
    assert refusal(limiter, reserve_tokens=11).retry_after == 51
    assert refusal(limiter, reserve_tokens=41).retry_after == 54
    assert refusal(limiter, reserve_tokens=101).retry_after is None


def test_equal_charges_in_one_millisecond_all_count_and_share_a_slot(make, backend):
    limiter = make(Rolling("1h", tokens=1000))
    for _ in range(100):
        spending = limiter.charge(Usage(3), user="anna")
    assert spending["1h"].spent_tokens == 300
    assert backend.client.zcard(backend.key("{user:anna}:log")) == 1


def test_a_huge_charge_is_as_small_as_any(make, backend):
    make(Rolling("7d", tokens=10**7)).charge(Usage(5_000_000), user="anna")
    assert backend.client.zrange(backend.key("{user:anna}:log"), 0, -1) == ["1767225600000:0:5000000:0:0"]


def test_a_rolling_log_forgets_what_no_window_reads(make, backend, clock):
    limiter = make(Rolling("10s", tokens=1000))
    for _ in range(40):
        clock.advance(1)
        spending = spend(limiter, tokens=1)
    assert spending["10s"].spent_tokens == 10
    assert backend.client.zcard(backend.key("{user:anna}:log")) == 11


def test_a_clock_that_steps_back_loses_nothing(make, clock):
    limiter = make(Rolling("1h", tokens=100), FirstUse("5h", tokens=100))
    spend(limiter, tokens=10)
    clock.advance(-5)
    assert [each.spent_tokens for each in spend(limiter, tokens=20).windows] == [30, 30]


def test_a_first_use_window_opens_on_use_and_not_when_the_last_one_ends(make, clock):
    limiter = make(FirstUse("5h", usd=1))
    clock.set("2026-01-01T09:00Z")
    assert spend(limiter, usd=1)["5h"].resets_at == at("2026-01-01T14:00Z")
    clock.set("2026-01-01T13:00Z")
    assert refusal(limiter).retry_after == 3600
    clock.set("2026-01-01T16:30Z")
    assert limiter.spending("anna")["5h"].start is None
    assert limiter.charge(usd=1, user="anna")["5h"].resets_at == at("2026-01-01T21:30Z")


def test_reading_uses_nothing_and_opens_no_window(make, backend):
    limiter = make(FirstUse("5h", usd=1), Calendar("day", messages=1))
    for _ in range(1000 if backend.name == "server" else 20):
        spending = limiter.spending("anna")
    assert (spending["5h"].start, spending["day"].remaining_messages) == (None, 1)
    assert backend.keys() == []


def test_a_month_that_was_spent_early_stays_spent(make, clock, backend):
    limiter = make(Calendar("month", usd=10))
    clock.set("2026-03-02T00:00Z")
    spend(limiter, usd=10)
    assert backend.client.pttl(backend.key("{user:anna}")) > 30 * 86_400_000
    clock.advance("20d")
    assert refusal(limiter).resets_at == at("2026-04-01T00:00Z")


def test_a_month_ends_at_local_midnight(make, clock):
    limiter = make(Calendar("month", "Asia/Tokyo", usd=10), time_zone="America/Chicago")
    clock.set("2026-07-10T00:00Z")
    spend(limiter, usd=10)
    clock.set("2026-07-31T14:59:59Z")
    refused = refusal(limiter)
    assert (refused.retry_after, refused.time_zone) == (1, "Asia/Tokyo")
    clock.set("2026-07-31T15:00:00Z")
    assert admits(limiter)


def test_days_last_23_to_25_hours(make, clock):
    limiter = make(Calendar("day", usd=1), time_zone="Europe/Berlin")
    for midnight, hours in ("2026-03-29T00:00+01:00", 23), ("2026-10-25T00:00+02:00", 25):
        clock.set(midnight)
        spend(limiter, usd=1)
        assert refusal(limiter).retry_after == hours * 3600


def test_a_week_starts_on_the_chosen_day(make):
    spending = make(Calendar("week", usd=1), Calendar("week", week_starts_on=7, usd=1, id="us")).spending()
    assert [each.start for each in spending.windows] == [at("2025-12-29T00:00Z"), at("2025-12-28T00:00Z")]


def test_a_turn_across_midnight_is_booked_to_the_month_in_which_it_began(make, clock):
    limiter = make(Calendar("month", usd=10, carry_overrun=True), Rolling("1h", usd=100))
    clock.set("2026-01-31T23:59Z")
    turn = limiter.begin("anna")
    turn.record(usd=13)
    clock.set("2026-02-01T00:01Z")
    month, hour = turn.settle().windows
    assert (month.spent_usd, month.carried_usd, hour.spent_usd) == (3, 3, 13)
    clock.set("2026-02-01T01:00:59Z")
    assert limiter.spending("anna")["1h"].spent_usd == 13


def test_a_total_never_frees_or_expires(make, clock, backend):
    limiter = make(Total(usd=1))
    spend(limiter, usd=1)
    clock.advance("3650d")
    assert refusal(limiter).retry_after is None
    assert backend.client.pttl(backend.key("{user:anna}")) == -1


def test_the_refusal_names_the_window_with_the_longest_wait(make, clock):
    limiter = make(Rolling("1m", usd=1), Calendar("day", usd=1, scope="service"), FirstUse("5h", usd=1))
    spend(limiter, usd=1)
    clock.advance(10)
    refused = refusal(limiter)
    assert (refused.window_id, refused.scope, refused.retry_after) == ("service-day", "service", 86_390)


def test_a_window_that_is_not_enforced_counts_but_never_refuses(make):
    limiter = make(Calendar("day", usd=1, messages=1, enforce=False))
    spend(limiter, usd=2)
    spending = spend(limiter, usd=1)
    assert (spending["day"].share, spending.state, spending.tightest) == (3, "ok", None)
    assert "remaining" not in spending.public()["windows"][0]


@pytest.mark.parametrize("shape", SHAPES)
def test_sums_are_exact_past_14_digits(make, shape):
    limiter = make(SHAPES[shape](usd=Decimal(2**53 - 1) / 10**6, tokens=2**53 - 1))
    for _ in range(101):
        spending = limiter.charge(Usage(10**12 - 1), user="anna", usd="999999.999999")
    assert spending["w"].spent_tokens == 101 * (10**12 - 1)
    assert spending["w"].spent_usd == 101 * Decimal("999999.999999")
    assert spending["w"].remaining_tokens == 2**53 - 1 - 101 * (10**12 - 1)
