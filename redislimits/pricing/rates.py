"""What a model's tokens cost, and the arithmetic. A user's `Price` and the table both become `Rates`."""

from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

from redislimits.policy.amounts import EXACT, ZERO, Money, dollars
from redislimits.policy.validation import Validated, parsed_by
from redislimits.pricing.report import Counts, Extras

# For each kind of token: the count that it is part of, then the rates to use when it has none.
_PART_OF = {
    "cache_read": ("input",),
    "cache_write": ("input",),
    "cache_write_1h": ("cache_write", "input"),
    **{f"input_{kind}": ("input",) for kind in ("audio", "image", "video")},
    **{
        f"cache_{kind}_read": ("cache_read", f"input_{kind}", "input") for kind in ("audio", "image", "video")
    },
    **{f"output_{kind}": ("output",) for kind in ("audio", "image", "video", "reasoning")},
}

_PerMillion = Annotated[Decimal, parsed_by(lambda value: dollars(value, "the rate"))]


class Price(Validated):
    """A model's price in USD per million tokens.

    A missing cache rate is the input rate; for one-hour writes, it is the write rate.
    """

    input: _PerMillion
    output: _PerMillion
    cache_read: _PerMillion | None = None
    cache_write: _PerMillion | None = None
    cache_write_1h: _PerMillion | None = None

    if TYPE_CHECKING:  # money goes in as it is typed, and comes out as Decimal

        def __init__(
            self,
            *,
            input: Money,
            output: Money,
            cache_read: Money | None = None,
            cache_write: Money | None = None,
            cache_write_1h: Money | None = None,
        ) -> None: ...


class Rates:
    """USD for one token of each kind, and `fees` for one request or search.

    `tiers` replace these rates, for the whole call, when its input is longer than their start.
    """

    __slots__ = ("_input", "_output", "_request", "_surcharges", "_tiers", "fees")

    def __init__(
        self,
        per_million: Mapping[str, Decimal],
        fees: Mapping[str, Decimal] | None = None,
        tiers: Mapping[int, "Rates"] | None = None,
    ) -> None:
        def rate(kind: str) -> Decimal:
            listed = (per_million[name] for name in (kind, *_PART_OF.get(kind, ())) if name in per_million)
            return next(listed, ZERO).scaleb(-6, EXACT)

        self.fees = fees or {}
        self._input, self._output = rate("input"), rate("output")
        self._request = self.fees.get("requests", ZERO)
        # Totals are inclusive, so a part only adds its difference from the count that contains it.
        self._surcharges = {kind: EXACT.subtract(rate(kind), rate(of[0])) for kind, of in _PART_OF.items()}
        self._tiers = sorted((tiers or {}).items(), reverse=True)

    @classmethod
    def of(cls, price: Price) -> "Rates":
        return cls({kind: rate for kind, rate in price if rate is not None})

    def cost(self, counts: Counts, special_tokens: Extras = ()) -> Decimal:
        tokens_in, tokens_out, read, written, written_1h = counts
        for start, rates in self._tiers:
            if tokens_in > start:
                return rates.cost(counts, special_tokens)
        usd = self._input.fma(tokens_in, self._output.fma(tokens_out, self._request, EXACT), EXACT)
        if read or written or special_tokens:
            cached = (("cache_read", read), ("cache_write", written), ("cache_write_1h", written_1h))
            for kind, tokens in cached + special_tokens:
                if tokens:
                    usd = self._surcharges[kind].fma(tokens, usd, EXACT)
        return usd
