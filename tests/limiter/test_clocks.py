"""Whatever the clock does, spend counts in the window that admission reads."""

from decimal import Decimal

import pytest

from redislimits import Calendar, FirstUse, Rolling, Total
from tests.limiter.common import admits, at, spend

BEFORE_MIDNIGHT = "2026-01-01T23:59:50Z"
WINDOWS = [
    Calendar("day", usd=1),
    Calendar("day", usd=1, carry_overrun=True),
    Calendar("day", usd=1, credits=True),
    FirstUse("24h", usd=1),
    Rolling("24h", usd=1),
]


@pytest.mark.parametrize("lead", ["15s", "400d"])
@pytest.mark.parametrize("window", WINDOWS, ids=range(len(WINDOWS)))
def test_a_write_while_the_clock_was_ahead_lifts_no_ceiling(make, clock, window, lead):
    limiter = make(window)
    limiter.begin("anna").cancel()
    clock.set(BEFORE_MIDNIGHT)
    running = limiter.begin("anna")
    clock.advance(lead)
    ahead = limiter.begin("anna")
    spend(limiter, usd="0.1")
    clock.set(BEFORE_MIDNIGHT)
    behind = limiter.begin("anna")
    for turn in running, ahead:
        turn.record(usd="0.2")
        turn.settle()
    limiter.charge(usd="0.1", user="anna")
    assert spend(limiter, usd="0.2").windows[0].spent_usd == Decimal("0.8")
    clock.advance("15s" if lead == "15s" else "1s")
    behind.record(usd="0.2")
    assert behind.settle().windows[0].spent_usd == 1
    assert not admits(limiter)


@pytest.mark.parametrize(
    "window", [Calendar("day", usd=1), FirstUse("5h", usd=1)], ids=["calendar", "first use"]
)
def test_a_clock_that_was_far_ahead_locks_nobody_out_for_that_long(make, clock, window):
    limiter = make(window)
    clock.advance("400d")
    limiter.reset_window(window.id, user="anna")
    spend(limiter, usd=1)
    clock.set("2026-01-01T00:00:00Z")
    assert not admits(limiter)
    clock.advance("1d")
    assert [spend(limiter, usd="0.5").windows[0].spent_usd for _ in range(2)] == [Decimal("0.5"), 1]


def test_spend_from_the_past_counts_only_where_it_is_still_covered(make, clock):
    events = []
    windows = Calendar("day", usd=1), Calendar("month", usd=1), FirstUse("5h", usd=1), Rolling("2d", usd=1)
    limiter = make(*windows, Total(usd=1, credits=True), on_threshold=events.append)
    clock.set("2026-01-10T12:00:00Z")
    limiter.grant(5, id="pi", user="anna")
    for usd, when in (
        (8, "2025-12-31T00:00"),
        (4, "2026-01-02T00:00"),
        (2, "2026-01-09T00:00"),
        (1, "2026-01-10T11:00"),
    ):
        for _ in range(2):
            spending = limiter.charge(usd=usd, user="anna", id=when, at=at(f"{when}Z"))
    assert ([each.spent_usd for each in spending], spending.credit_usd) == ([1, 7, 0, 3, 15], 5)
    assert (spending["5h"].start, limiter.history("anna")[-1].at.year) == (None, 2025)
    clock.set("2026-01-11T00:00:00Z")
    assert limiter.spending("anna")["2d"].spent_usd == 1
    limiter.close()
    assert events == []
    with pytest.raises(ValueError, match="in the past"):
        limiter.charge(usd=1, user="anna", at=at("2026-01-12T00:00:00Z"))
