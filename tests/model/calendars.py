"""Calendar periods, found by asking a zone for the date and not by date arithmetic."""

from bisect import bisect_right
from datetime import UTC, datetime, timedelta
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


def bounds(window, at):
    """The start and end of the window's period around `at`."""
    return _bounds(window.unit, window.zone, window.week_starts_on, at // _GRID)
