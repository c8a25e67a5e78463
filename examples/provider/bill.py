"""What the provider charges."""

from dataclasses import dataclass
from decimal import Decimal

from examples.provider.script import Request

# Dollars per million tokens: input, output, and input read from the cache.
PRICES = {
    "m": ("3", "15", "0.30"),
    "gpt-4o-mini": ("0.15", "0.60", "0.075"),
    "claude-haiku-4-5": ("1", "5", "0.10"),
    "claude-sonnet-4-5": ("3", "15", "0.30"),
    "gemini-2.5-flash": ("0.30", "2.50", "0.03"),
    "text-embedding-3-small": ("0.02", "0", "0"),
    "gemini-embedding-001": ("0.15", "0", "0"),
}


@dataclass(frozen=True)
class Charge:
    """One line of the bill. A model with no listed price costs what "m" does."""

    request: Request
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0

    @property
    def usd(self) -> Decimal:
        tokens = (self.input_tokens - self.cached_tokens, self.output_tokens, self.cached_tokens)
        prices = PRICES.get(self.request.model, PRICES["m"])
        return sum((Decimal(price) * n for price, n in zip(prices, tokens, strict=True)), Decimal()) / 10**6
