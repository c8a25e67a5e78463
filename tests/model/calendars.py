"""Calendar periods, found by asking a zone for the date and not by date arithmetic."""

from bisect import bisect_right
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from zoneinfo import ZoneInfo

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000

_GRID = 15 * MINUTE  # every zone's midnight is on it
_REACH = 33 * DAY // _GRID
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def moment(instant):
    return None if instant is None else _EPOCH + timedelta(milliseconds=instant)


def instant(when):
    return (when - _EPOCH) // timedelta(milliseconds=1)


@cache
def _bounds(unit, zone, week_starts_on, tick):
    def number(tick):
        day = moment(tick * _GRID).astimezone(ZoneInfo(zone)).date()
        if unit == "month":
            return day.year * 12 + day.month
        return day.toordinal() if unit == "day" else (day.toordinal() - week_starts_on) // 7

    ticks = range(tick - _REACH, tick + _REACH)
    return tuple(ticks[bisect_right(ticks, number(tick) - back, key=number)] * _GRID for back in (1, 0))


@cache
def _starts(unit, zone, anchor, year):
    """The starts of the anchor's periods in this year and those around it, by trying every day."""
    zone = ZoneInfo(zone)
    origin = (
        anchor.astimezone(zone) if isinstance(anchor, datetime) else datetime.combine(anchor, time(), zone)
    )

    def starts_one(day):
        if unit in ("day", "week"):
            return unit == "day" or day.weekday() == origin.weekday()
        is_last = (day + timedelta(1)).day == 1
        on_its_day = day.day == origin.day or (is_last and day.day < origin.day)
        return on_its_day and (day.month - origin.month) % {"month": 1, "quarter": 3, "year": 12}[unit] == 0

    days = (date(year - 2, 12, 1) + timedelta(n) for n in range(3 * 366 + 62))
    clock = origin.time().replace(fold=0)
    return [
        instant(origin if day == origin.date() else datetime.combine(day, clock, zone))
        for day in filter(starts_one, days)
    ]


def bounds(window, at, anchor=None):
    """The start and end of the window's period around `at`."""
    if (anchor := anchor or window.anchor) or window.unit in ("quarter", "year"):
        starts = _starts(window.unit, window.zone, anchor or date(2000, 1, 1), moment(at).year)
        return tuple(starts[bisect_right(starts, at) - back] for back in (1, 0))
    return _bounds(window.unit, window.zone, window.week_starts_on, at // _GRID)
