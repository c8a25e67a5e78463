from datetime import date, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from redislimits import Calendar, ConfigError
from tests.limiter.common import at, spend


def bounds(limiter):
    reading = limiter.spending("anna").windows[0]
    return reading.start.isoformat()[:16], reading.resets_at.isoformat()[:16]


@pytest.mark.parametrize(
    ("window", "starts"),
    [
        (Calendar("month", anchor=date(2026, 1, 31), usd=1), "2026-01-31 2026-02-28 2026-03-31 2026-04-30"),
        (Calendar("year", anchor=date(2024, 2, 29), usd=1), "2026-02-28 2027-02-28 2028-02-29 2029-02-28"),
        (Calendar("quarter", usd=1), "2026-01-01 2026-04-01 2026-07-01"),
        (Calendar("week", anchor="2030-01-02", usd=1), "2026-01-07 2026-01-14"),
        (
            Calendar(
                "day", "Europe/Berlin", anchor=datetime(2026, 1, 5, 9, 30, tzinfo=ZoneInfo("UTC")), usd=1
            ),
            "2026-03-28T09:30 2026-03-29T08:30 2026-03-30T08:30",
        ),
    ],
)
def test_periods_run_from_the_anchor(make, clock, window, starts):
    limiter, starts = make(window), [f"{each}T00:00"[:16] for each in starts.split()]
    for start, end in pairwise(starts):
        clock.set(f"{start}Z")
        assert spend(limiter, usd=1).windows[0].spent_usd == 1
        assert bounds(limiter) == (start, end)


def test_a_changed_anchor_acts_at_once(make, clock):
    anchors = {"anna": date(2026, 1, 10)}
    limiter = make(Calendar("month", anchor=lambda who: anchors[who.user], usd=5))
    clock.set("2026-01-20T00:00:00Z")
    spend(limiter, usd=3)
    anchors["anna"] = date(2026, 1, 5)
    assert bounds(limiter) == ("2026-01-10T00:00", "2026-02-05T00:00")
    anchors["anna"] = None
    assert spend(limiter, usd=1)["month"].spent_usd == 4
    assert bounds(limiter) == ("2026-01-10T00:00", "2026-02-01T00:00")
    anchors["anna"] = at("2026-01-20T00:00:00Z")  # an upgrade
    assert spend(limiter, usd=1)["month"].spent_usd == 1
    assert bounds(limiter) == ("2026-01-20T00:00", "2026-02-20T00:00")


def test_an_anchor_that_cannot_be_looked_up_loses_no_spend(make, clock):
    anchors = {"anna": date(2026, 1, 10)}
    limiter = make(Calendar("month", anchor=lambda who: anchors[who.user], usd=5))
    clock.set("2026-02-03T00:00:00Z")
    spend(limiter, usd=3)
    del anchors["anna"]
    assert limiter.charge(usd=1, user="anna")["month"].spent_usd == 4
    anchors["anna"] = date(2026, 1, 10)
    assert limiter.spending("anna")["month"].spent_usd == 4


def test_an_anchor_needs_a_time_zone(build):
    with pytest.raises(ConfigError, match="time zone"):
        Calendar("month", anchor=datetime(2026, 1, 31), usd=1)
    with pytest.raises(ConfigError, match="time zone"):
        build("memory://", Calendar("month", anchor=lambda who: datetime(2026, 1, 31), usd=1)).begin("anna")
