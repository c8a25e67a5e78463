"""Money, durations and calendars as people type them."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal, localcontext

import pytest

from redislimits import Calendar, ConfigError, FirstUse, Limiter, Rolling, Total, Usage
from redislimits.policy.calendar import Periods, to_datetime
from redislimits.testing import ManualClock


@pytest.mark.parametrize("typed", ["0.30", "$0.30", " $ .3 ", 0.3, 0.1 + 0.2, Decimal("0.3"), "3e-1"])
def test_money_reads_the_same_however_it_is_given(typed):
    assert Total(usd=typed).usd == Decimal("0.30")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("0,30", "write '0.30'"),
        ("1,000", "ambiguous"),
        ("-1", "negative"),
        ("30c", "plain number"),
        (float("nan"), "finite"),
        (float("inf"), "finite"),
        (True, "got bool"),
        (Decimal(2**53) / 10**6, "at most"),
        ("1e999", "at most"),
        ("9" * 10_000, "longer than"),
    ],
)
def test_bad_money_names_the_window_the_field_and_the_cause(typed, message):
    with pytest.raises(ConfigError, match=rf"FirstUse\('5h'\): usd .*{message}"):
        FirstUse("5h", usd=typed)


def test_the_applications_decimal_context_changes_nothing():
    with localcontext(prec=2):
        limiter = Limiter("memory://", [Total(usd="1234.567891")], clock=ManualClock())
        reading = limiter.charge(Usage(1154, 211), model="gpt-4o")["total"]
    assert (reading.spent_usd, reading.remaining_usd) == (Decimal("0.004995"), Decimal("1234.562896"))


@pytest.mark.parametrize(
    ("typed", "seconds", "window_id"),
    [
        ("500ms", 0.5, "500ms"),
        ("90s", 90, "90s"),
        ("10m", 600, "10m"),
        (" 5 Hours ", 18_000, "5h"),
        ("7D", 604_800, "7d"),
        ("1h 30min", 5400, "1h30m"),
        (timedelta(hours=5), 18_000, "5h"),
    ],
)
def test_durations_and_their_default_ids(typed, seconds, window_id):
    window = Rolling(typed, tokens=1)
    assert (window.duration.total_seconds(), window.id) == (seconds, window_id)


@pytest.mark.parametrize("typed", ["0s", "-5h", "5", 5, "", "1M", "1 month", "0.5ms", "5 parsecs", None])
def test_bad_durations(typed):
    with pytest.raises(ConfigError, match="duration"):
        Rolling(typed, tokens=1)


def test_ids_are_prefixed_for_other_scopes():
    windows = Calendar("Day", usd=1), Calendar("day", usd=1, scope="service"), Total(usd=1, scope="chat")
    assert [window.id for window in windows] == ["day", "service-day", "chat-total"]


@pytest.mark.parametrize(
    ("zone", "noon", "start", "hours"),
    [
        ("America/Santiago", "2026-09-06T16:00Z", "2026-09-06T04:00Z", 23),  # midnight is skipped
        ("America/Havana", "2026-11-01T17:00Z", "2026-11-01T04:00Z", 25),  # midnight comes twice
        ("Australia/Lord_Howe", "2026-10-04T02:00Z", "2026-10-03T13:30Z", 23.5),
        ("Pacific/Kiritimati", "2026-12-31T22:00Z", "2026-12-31T10:00Z", 24),
    ],
)
def test_days_in_awkward_zones(zone, noon, start, hours):
    days, instant = Periods("day", zone), int(datetime.fromisoformat(noon).timestamp() * 1000)
    assert to_datetime(days.start(instant)) == datetime.fromisoformat(start)
    assert days.start(instant, 1) - days.start(instant) == hours * 3_600_000


def test_the_manual_clock():
    clock = ManualClock(datetime(2026, 1, 1, tzinfo=UTC))
    for step in 1, "5h", timedelta(milliseconds=1):
        clock.advance(step)
    assert clock() == 1_767_225_600 + 18_001.001
    with pytest.raises(ValueError, match="no time zone"):
        clock.set("2026-01-01T00:00")
