"""Help for testing an application against `memory://`."""

from datetime import datetime

from redislimits.errors import shortened
from redislimits.policy.durations import Duration, duration

__all__ = ["ManualClock"]


class ManualClock:
    """A `clock` that moves only when it is told to."""

    def __init__(self, start: float | datetime | str = "2026-01-01T00:00:00Z") -> None:
        self.set(start)

    def __call__(self) -> float:
        return self._milliseconds / 1000

    def set(self, instant: float | datetime | str) -> None:
        """Go to epoch seconds, an aware datetime, or ISO 8601 text with an offset."""
        if isinstance(instant, str):
            instant = datetime.fromisoformat(shortened(instant))  # its error repeats the text
        if isinstance(instant, datetime):
            if instant.tzinfo is None:
                raise ValueError(f"{instant} has no time zone: add one, such as 'Z' or tzinfo=UTC")
            instant = instant.timestamp()
        self._milliseconds = round(instant * 1000)

    def advance(self, by: float | Duration) -> None:
        """Move on by seconds, a timedelta, or text such as "5h"."""
        self._milliseconds += round(
            (by if isinstance(by, int | float) else duration(by).total_seconds()) * 1000
        )
