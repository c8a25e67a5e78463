"""Money and counts: read as people type them, kept as exact integers."""

import re
from decimal import ROUND_CEILING, Context, Decimal
from typing import TypeAlias

Money: TypeAlias = Decimal | int | float | str

MAX_CEILING = 2**53 - 1  # the largest integer that Lua holds exactly
MAX_CHARGE = 10**12
ZERO = Decimal(0)

# The application's own decimal context may round to a few digits, so sums and products use this one.
EXACT = Context(prec=60, rounding=ROUND_CEILING)

_LONGEST_TEXT = 100
_PLAIN = re.compile(r"(\d+(_\d+)*\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
# A lone comma ("1,000") is a decimal mark in half the world, so it is not accepted.
_GROUPED = re.compile(r"[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})", re.ASCII)


def _number(text: str, name: str) -> Decimal:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"{name} is longer than {_LONGEST_TEXT} characters")
    if _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text):
        return Decimal(text.replace(",", ""))
    if text.startswith("-"):
        raise ValueError(f"{name} must not be negative, got {text!r}")
    if re.fullmatch(r"\d+,\d{3}", text) and text[0] != "0":
        fix = f"write {text.replace(',', '')!r} or {text.replace(',', '.')!r}"
        raise ValueError(f"{name} {text!r} is ambiguous: {fix}")
    if re.fullmatch(r"\d+,\d+", text):
        raise ValueError(f"{name} {text!r} has a decimal comma: write {text.replace(',', '.')!r}")
    raise ValueError(f"{name} must be a plain number such as '20' or '0.30', got {text!r}")


def dollars(value: object, name: str = "usd", most: int = MAX_CHARGE) -> Decimal:
    """Read an amount of money of at most `most` micro-USD, unrounded."""
    if isinstance(value, str):
        amount = _number(value.strip().removeprefix("$").strip(), name)
    elif isinstance(value, float):
        amount = Decimal(f"{value:.15g}")  # drops binary noise, so that 0.1 + 0.2 is 0.3
    elif isinstance(value, Decimal | int) and not isinstance(value, bool):
        amount = Decimal(value)
    else:
        raise TypeError(f"{name} must be a Decimal, int, float or text, got {type(value).__name__}")
    if not amount.is_finite() or amount < 0:
        raise ValueError(f"{name} must be a finite amount, zero or more, got {amount}")
    if amount > Decimal(most).scaleb(-6, EXACT):
        raise ValueError(f"{name} must be at most ${from_micro(most)}")
    return amount.copy_abs()  # -0 is 0


def count(value: object, name: str, most: int = MAX_CHARGE) -> int:
    """Check a whole number of tokens, messages or calls."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{name} must be a whole number, got {type(value).__name__}")
    if not isinstance(value, int) and not Decimal(value).is_finite():
        raise ValueError(f"{name} must be a whole number, got {value}")
    if not 0 <= value <= most:
        raise ValueError(f"{name} must be from 0 to {most:,}")
    if value != int(value):
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(value)


def ceiling(value: object, unit: str) -> int:
    """Read a ceiling, in the ledger's units."""
    if unit == "usd":
        return to_micro(dollars(value, unit, MAX_CEILING))
    return count(_number(value.strip(), unit) if isinstance(value, str) else value, unit, MAX_CEILING)


def to_micro(amount: Decimal) -> int:
    """Round up to whole micro-USD."""
    return int(amount.scaleb(6, EXACT).to_integral_value(ROUND_CEILING))


def from_micro(micro: int) -> Decimal:
    whole, fraction = divmod(abs(micro), 1_000_000)
    digits = f"{fraction:06d}".rstrip("0").ljust(2, "0")
    return Decimal(f"{'-' if micro < 0 else ''}{whole}.{digits}")
