from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import pytest
from pydantic import BaseModel

from redislimits.pricing import Price, Pricer, StreamMeter, Usage

NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)
JUNE = datetime(2026, 6, 1, tzinfo=UTC)

# Runs a test on the SDK's own objects, and on the dicts that come over the wire.
both_forms = pytest.mark.parametrize("form", ["sdk", "dict"])


def in_form(obj: BaseModel, form: str) -> Any:
    return obj if form == "sdk" else obj.model_dump(mode="json", by_alias=True, exclude_none=True)


def make_pricer(
    prices: Mapping[Any, Any] | None = None, unpriced: str = "reject", at: float = NEW_YEAR.timestamp()
) -> Pricer:
    return Pricer(prices, unpriced, lambda: at)


def metered(chunks: Iterable[object], prompt_tokens: int = 50) -> StreamMeter:
    meter = StreamMeter(prompt_tokens)
    for chunk in chunks:
        meter.feed(chunk)
    return meter


M = Price(input=3, output=15, cache_read="0.30", cache_write="3.75", cache_write_1h=6)


def billed(response, turn_model=None, prices=None, provider=None):
    """The dollars of a response or a usage, then the flags of its entry."""
    pricer = Pricer({"m": M, **(prices or {})}, "reject", JUNE.timestamp)
    cost = pricer.assess(Usage.from_response(response), None, provider, turn_model)
    flags = ["estimated"] * cost.estimated + ["cost_unknown"] * cost.unknown
    return " ".join([f"{cost.usd.normalize():f}", *flags])


def streamed(chunks, turn_model=None, finished=True):
    return billed(metered(chunks).result(finished)[0], turn_model)
