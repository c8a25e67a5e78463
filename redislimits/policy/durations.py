"""Durations as people write them, in whole milliseconds."""

import re
from datetime import timedelta
from fractions import Fraction
from typing import TypeAlias

from redislimits.errors import quoted

Duration: TypeAlias = timedelta | str

MILLISECOND = timedelta(milliseconds=1)
HOUR = 3_600_000
DAY = 24 * HOUR

_LONGEST = 36_500 * DAY
_SIZES = {"d": DAY, "h": HOUR, "m": 60_000, "s": 1000, "ms": 1, "w": 7 * DAY}
_SPELLINGS = {
    "ms": "ms msec msecs millisecond milliseconds",
    "s": "s sec secs second seconds",
    "m": "m min mins minute minutes",
    "h": "h hr hrs hour hours",
    "d": "d day days",
    "w": "w wk week weeks",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
_PART = re.compile(r"([0-9]*\.?[0-9]+)\s*([A-Za-z]+)\s*")


def _parts(text: str, name: str) -> list[tuple[str, str]]:
    text = text.strip()
    parts = _PART.findall(text) if len(text) <= 100 and not _PART.sub("", text) else []
    if any(word == "M" or word.lower().startswith("mo") for _, word in parts):
        raise ValueError(
            f"{name} {text!r}: write 'm' for minutes, and use '30d' or Calendar('month') for months"
        )
    if not parts or any(word.lower() not in _UNITS for _, word in parts):
        raise ValueError(
            f"{name} must be a positive number with a unit, such as '90s' or '5h', got {quoted(text)}"
        )
    return [(number, _UNITS[word.lower()]) for number, word in parts]


def duration(value: object, name: str = "duration") -> timedelta:
    if isinstance(value, timedelta):
        length = Fraction(value // timedelta(microseconds=1), 1000)
    elif isinstance(value, str):
        length = sum((Fraction(number) * _SIZES[unit] for number, unit in _parts(value, name)), Fraction(0))
    else:
        raise TypeError(f"{name} must be a timedelta or text with a unit, such as '5h', got {quoted(value)}")
    if not 0 < length <= _LONGEST:
        raise ValueError(f"{name} must be above zero and at most 100 years, got {str(value)!r}")
    if length.denominator != 1:
        raise ValueError(f"{name} must be whole milliseconds, got {str(value)!r}")
    return int(length) * MILLISECOND


def milliseconds(value: object, name: str) -> int:
    """For a call's argument, which may be the time left until a deadline: a timedelta is rounded up."""
    if isinstance(value, timedelta) and timedelta(0) < value < _LONGEST * MILLISECOND:
        return -(-value // MILLISECOND)
    return duration(value, name) // MILLISECOND


def short_form(value: Duration) -> str:
    """Text keeps the units it was written in: "5 Hours" is "5h", and "60s" stays "60s"."""
    if isinstance(value, str):
        return "".join(number + unit for number, unit in _parts(value, "duration"))
    length = value // MILLISECOND
    return next(f"{length // size}{unit}" for unit, size in _SIZES.items() if length % size == 0)
