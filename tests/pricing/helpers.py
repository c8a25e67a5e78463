from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import pytest
from pydantic import BaseModel

from redislimits.pricing import Pricer, StreamMeter

NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)

# Runs a test on the SDK's own objects, and on the dicts that come over the wire.
both_forms = pytest.mark.parametrize("form", ["sdk", "dict"])


def in_form(obj: BaseModel, form: str) -> Any:
    return obj if form == "sdk" else obj.model_dump(mode="json", by_alias=True, exclude_none=True)


def make_pricer(prices: Mapping[Any, Any] | None = None, unpriced: str = "reject") -> Pricer:
    return Pricer(prices, unpriced, NEW_YEAR.timestamp)


def metered(chunks: Iterable[object], prompt_tokens: int = 50) -> StreamMeter:
    meter = StreamMeter(prompt_tokens)
    for chunk in chunks:
        meter.feed(chunk)
    return meter
