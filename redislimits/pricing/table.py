"""The one adapter to genai-prices, which is slow to import and so loads on the first lookup."""

import re
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from redislimits.policy.amounts import EXACT
from redislimits.pricing.rates import Rates
from redislimits.pricing.report import Variant

if TYPE_CHECKING:
    from genai_prices.types import Provider

# Names that give their provider away, though the table does not infer it.
_TELLTALES = {
    "openai": re.compile(r"text-embedding-|chatgpt-|codex-|ft:"),
    "cohere": re.compile(r"embed-"),
    "aws": re.compile(r"arn:aws|[a-z][a-z0-9-]*\.[a-z]"),  # us.anthropic.claude-..., amazon.nova-...
}


def table_rates(provider: str | None, model: str, variant: Variant, at: datetime) -> Rates | None:
    """The model's rates at that time, or `None` if it is unknown or is not sold by the token."""
    from genai_prices.data_snapshot import get_snapshot

    # The snapshot's own lookup remembers every name that it is ever asked, so it is not used.
    providers = get_snapshot().providers
    for seller, name in _candidates(providers, provider, model.lower().removeprefix("models/")):
        if (listing := seller.find_model(name, all_providers=providers)) is not None:
            # A reseller borrows the maker's standard prices, but not its service tiers.
            own = any(listing is listed for listed in seller.models)
            prices = vars(listing.get_prices(at, dict(variant) if own else None))
            return _rates({key: price for key, price in prices.items() if price is not None})
    return None


def _candidates(
    providers: "list[Provider]", provider: str | None, model: str
) -> "Iterator[tuple[Provider, str]]":
    from genai_prices.data_snapshot import find_provider_by_id

    prefix, _, rest = model.partition("/")
    maker = find_provider_by_id(providers, prefix) if rest else None
    if provider is not None:
        if (seller := find_provider_by_id(providers, provider)) is not None:
            yield seller, model
            if seller is maker:
                yield seller, rest
        return
    for seller in providers:
        telltale = _TELLTALES.get(seller.id)
        if (telltale and telltale.match(model)) or (
            seller.model_match and seller.model_match.is_match(model)
        ):
            yield seller, model
    if maker is not None:
        yield maker, rest


def _rates(prices: dict[str, Any]) -> Rates | None:
    # A listing with no prices is a free model. One sold by the hour or the page has no price here.
    if prices and not prices.keys() & {"input_mtok", "output_mtok", "requests_kcount"}:
        return None

    def in_unit(suffix: str, tokens_in: int) -> dict[str, Decimal]:
        listed = {key.removesuffix(suffix): price for key, price in prices.items() if key.endswith(suffix)}
        return {kind: _tier_price(price, tokens_in) for kind, price in listed.items()}

    fees = {kind: price.scaleb(-3, EXACT) for kind, price in in_unit("_kcount", 0).items()}
    starts = {tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}
    tiers = {start: Rates(in_unit("_mtok", start + 1), fees) for start in starts}
    return Rates(in_unit("_mtok", 0), fees, tiers)


def _tier_price(price: Any, tokens_in: int) -> Decimal:
    if isinstance(price, Decimal):
        return price
    reached: list[Decimal] = [price.base, *(tier.price for tier in price.tiers if tokens_in > tier.start)]
    return reached[-1]
