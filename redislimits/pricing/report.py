"""What a provider said about one call, in one shape for all providers."""

from decimal import Decimal
from typing import NamedTuple, TypeAlias

from redislimits.policy.amounts import count

COUNT_NAMES = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
)

Counts: TypeAlias = tuple[int, int, int, int, int]  # in the order of COUNT_NAMES
Variant: TypeAlias = tuple[tuple[str, str], ...]  # such as (("service_tier", "flex"),)
Extras: TypeAlias = tuple[tuple[str, int], ...]  # such as (("input_audio", 44),)


def checked(*values: object) -> Counts:
    """Whole counts whose parts fit inside their totals."""
    tokens_in, tokens_out, read, written, written_1h = map(count, values, COUNT_NAMES)
    if read + written > tokens_in:
        raise ValueError(
            f"cache_read_tokens and cache_write_tokens ({read + written:,}) are part of input_tokens "
            f"({tokens_in:,}), so they cannot exceed it"
        )
    if written_1h > written:
        raise ValueError(
            f"cache_write_1h_tokens ({written_1h:,}) are part of cache_write_tokens ({written:,}), "
            "so they cannot exceed it"
        )
    return tokens_in, tokens_out, read, written, written_1h


class Report(NamedTuple):
    counts: Counts
    model: str | None = None
    tool_calls: int = 0
    cost: Decimal | None = None  # the provider's own figure
    variant: Variant = ()
    special_tokens: Extras = ()  # parts of `counts` that may have a rate of their own
    searches: Extras = ()  # billed by the call, on top of tokens
    response_id: str | None = None
    side_calls: tuple["Report", ...] = ()  # billed with this call, but left out of `counts`

    def totals(self) -> Counts:
        if not self.side_calls:
            return self.counts
        columns = zip(self.counts, *(call.counts for call in self.side_calls), strict=True)
        return checked(*map(sum, columns))
