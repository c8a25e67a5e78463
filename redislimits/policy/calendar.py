"""Where days, weeks and months begin in a time zone. Instants are epoch milliseconds."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

from redislimits.policy.durations import DAY, MILLISECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MEAN_LENGTHS = {"day": DAY, "week": 7 * DAY, "month": 146_097 * DAY // 4800}


def to_datetime(instant: int) -> datetime:
    return _EPOCH + instant * MILLISECOND


def zone_name(value: object) -> str:
    """Check an IANA name, in any letter case."""
    if not isinstance(value, str | ZoneInfo):
        raise TypeError(f"time_zone must be an IANA name such as 'Europe/Berlin', got {value!r}")
    name = str(value).strip()
    if name.lower() == "localtime":
        raise ValueError("time_zone 'localtime' can differ between replicas: use an IANA name")
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        for known in available_timezones():
            if known.lower() == name.lower():
                return known
    raise ValueError(f"time_zone {name[:100]!r} is unknown: use an IANA name such as 'Europe/Berlin'")


@dataclass(frozen=True)
class Periods:
    unit: str
    time_zone: str
    week_starts_on: int = 1

    @property
    def mean_length(self) -> int:
        return _MEAN_LENGTHS[self.unit]

    def start(self, instant: int, later: int = 0) -> int:
        """The start of the period that is `later` periods after the one around `instant`."""
        zone = ZoneInfo(self.time_zone)
        day = to_datetime(instant).astimezone(zone).date()
        if self.unit == "month":
            year, month = divmod(day.year * 12 + day.month - 1 + later, 12)
            day = date(year, month + 1, 1)
        elif self.unit == "week":
            day += timedelta(days=7 * later - (day.isoweekday() - self.week_starts_on) % 7)
        else:
            day += timedelta(days=later)
        # Where midnight is skipped or repeated, fold=0 gives the day's first instant.
        return (datetime(day.year, day.month, day.day, tzinfo=zone) - _EPOCH) // MILLISECOND
