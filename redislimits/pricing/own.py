"""The user's own prices, and the names that each of them covers."""

import re
from collections.abc import Mapping

from redislimits.errors import ConfigError, quoted
from redislimits.policy.model_names import split
from redislimits.pricing.rates import Price, Rates

_RELEASE_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{3,4})$")


class OwnPrices:
    def __init__(self, prices: object) -> None:
        self._rates = _read_prices(prices)

    def for_name(self, provider: str | None, model: str) -> Rates | None:
        """The price for this provider's model, else for the model, else for the name after its prefix."""
        keys = ((provider and provider.lower(), model), (None, model), _as_pair(model))
        if found := next(filter(None, map(self._rates.get, keys)), None):
            return found
        prefix, name = split(model)
        return None if prefix is None else self.for_name(provider or prefix, name)

    def for_answer(self, provider: str | None, answered: str) -> Rates | None:
        """Users price the name that they ask for, and providers answer with a dated one."""
        undated = _RELEASE_DATE.sub("", answered)
        found = (self.for_name(provider, name) for name in (answered, undated, f"{undated}-latest"))
        return next(filter(None, found), None)


def _as_pair(model: str) -> tuple[str | None, str]:
    """In the user's prices any word may be a provider's, so `acme:x` and `acme/x` are the pair."""
    prefix, *name = re.split("[:/]", model, maxsplit=1)
    return (prefix.lower(), name[0]) if name else (None, model)


def _read_prices(prices: object) -> dict[tuple[str | None, str], Rates]:
    if prices is None:
        return {}
    if not isinstance(prices, Mapping):
        raise ConfigError(f"prices must map models to Price(...), got {type(prices).__name__}")
    own = {}
    for key, price in prices.items():
        match key:
            case str(model) if model:
                named: tuple[str | None, str] = (None, model)
            case (str(provider), str(model)) if provider and model:
                named = (provider.lower(), model)
            case _:
                raise ConfigError(
                    f"prices[{quoted(key)}]: a key is a model's name or a (provider, model) pair"
                )
        own[named] = Rates.of(_read_price(key, price))
    for (seller, written), rates in list(own.items()):
        if seller is None:
            own.setdefault(_as_pair(written), rates)
    return own


def _read_price(key: object, price: object) -> Price:
    if isinstance(price, Price):
        return price
    if not isinstance(price, Mapping):
        raise ConfigError(
            f"prices[{quoted(key)}] must be Price(input=..., output=...), got {type(price).__name__}"
        )
    try:
        return Price(**{str(field): value for field, value in price.items()})
    except ConfigError as error:
        raise ConfigError(f"prices[{quoted(key)}]: {error}") from None
