"""Which price applies to a usage, and what happens when there is none."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from redislimits.errors import ConfigError, UnpricedModel
from redislimits.policy.amounts import EXACT, ZERO
from redislimits.policy.validation import suggestion
from redislimits.pricing.rates import Price, Rates
from redislimits.pricing.report import Report, Variant
from redislimits.pricing.table import table_rates
from redislimits.pricing.usage import Usage

logger = logging.getLogger("redislimits")

_POLICIES = ("reject", "ignore")
_REMEMBERED = 4096  # model names can come from outside, so every cache is bounded
_PRICE_PERIOD = 1800  # the table's prices change only on the hour or the half hour
_RELEASE_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{3,4})$")
_FIXES = (
    "Check the name, pass provider=..., add prices={'name': Price(input=..., output=...)} in USD per "
    "million tokens, or set unpriced='ignore' to count it as free."
)


class Pricer:
    """Prices usage by the provider's own figure, else the user's `prices`, else the table."""

    def __init__(self, prices: Mapping[Any, Any] | None, unpriced: str, clock: Callable[[], float]) -> None:
        if unpriced not in _POLICIES:
            raise ConfigError(f"unpriced: unknown choice {unpriced!r}, {suggestion(unpriced, _POLICIES)}")
        self._own = _own_rates(prices)
        self._ignore = unpriced == "ignore"
        self._clock = clock
        self._table = lru_cache(_REMEMBERED)(_table_rates_in_period)
        self._logged: dict[str, None] = {}
        self._logged_lock = threading.Lock()

    def require(self, models: Iterable[tuple[str | None, str]]) -> None:
        """Check that each `(provider, model)` has a price, before anything is spent on it."""
        missing = [_describe(*named) for named in models if self._rates(*named) is None]
        if missing:
            self._reject(missing)

    def seller(self, provider: str, model: str) -> str | None:
        """`provider`, unless it has no price for a model that has one elsewhere."""
        if self._own_for_answer(provider, model) or self._listed(provider, model, ()):
            return provider
        return None if self._listed(None, model, ()) else provider

    def price(self, usage: Usage, model: str | None, provider: str | None) -> Decimal:
        """The unrounded price. Raises `UnpricedModel` if any of it is unknown."""
        usd, missing, _ = self._assess(usage._report or Report(usage._counts), model, provider, None)
        if missing:
            self._reject(missing)
        return usd

    def quote(self, model: str, provider: str | None, input_tokens: int, output_tokens: int) -> Decimal:
        """The unrounded price of a call that is yet to be made. Raises `UnpricedModel` if it has none."""
        rates = self._rates(provider, model)
        if rates is None:
            self._reject([_describe(provider, model)])
            return ZERO
        return rates.cost((input_tokens, output_tokens, 0, 0, 0))

    def cost(
        self, usage: Usage, model: str | None, provider: str | None, turn_model: str | None
    ) -> tuple[Decimal, bool, str | None]:
        """Price spend that has happened: unrounded USD, whether that is a lower bound, and the model."""
        report = usage._report
        # Most turns: bare counts, and one model that has a price.
        if report is None and (name := model or turn_model) and (rates := self._rates(provider, name)):
            return rates.cost(usage._counts), False, name
        usd, missing, name = self._assess(report or Report(usage._counts), model, provider, turn_model)
        if not missing or not usage.total_tokens:  # a reported zero is zero at any price
            return usd, False, name
        self._log_once(missing)
        return usd, not self._ignore, name

    def _assess(
        self, report: Report, model: str | None, provider: str | None, turn_model: str | None
    ) -> tuple[Decimal, list[str], str | None]:
        """The known part of the price, what has no price, and the model that was priced."""
        if report.cost is not None:
            return report.cost, [], model or report.model or turn_model
        name, rates = self._choose(report, model, provider, turn_model)
        if name is None or rates is None:
            usd, missing = ZERO, [_describe(provider, name)]
        else:
            usd, missing = rates.cost(report.counts, report.special_tokens), []
            for kind, searches in report.searches:
                # A user's Price is for tokens only, so fees always come from the table.
                listed = self._listed(provider, name, report.variant)
                if listed is not None and kind in listed.fees:
                    usd = listed.fees[kind].fma(searches, usd, EXACT)
                else:
                    missing.append(f"the {kind.replace('_', ' ')} of {_describe(provider, name)}")
        for call in report.side_calls:
            if call.model in (None, report.model):
                part = self._assess(call._replace(model=report.model), model, provider, turn_model)
            else:  # an advisor is never priced as the model that it advised
                part = self._assess(call, None, provider, None)
            usd = EXACT.add(usd, part[0])
            missing += part[1]
        return usd, missing, name

    def _choose(
        self, report: Report, model: str | None, provider: str | None, turn_model: str | None
    ) -> tuple[str | None, Rates | None]:
        if model:
            return model, self._rates(provider, model, report.variant)
        if answered := report.model:
            rates = self._own_for_answer(provider, answered) or self._listed(
                provider, answered, report.variant
            )
            if rates is not None:
                return answered, rates
        if turn_model and (rates := self._rates(provider, turn_model, report.variant)):
            return turn_model, rates
        return answered or turn_model, None

    def _rates(self, provider: str | None, model: str, variant: Variant = ()) -> Rates | None:
        return (self._own and self._own_for(provider, model)) or self._listed(provider, model, variant)

    def _own_for(self, provider: str | None, model: str) -> Rates | None:
        return self._own.get((provider and provider.lower(), model)) or self._own.get((None, model))

    def _own_for_answer(self, provider: str | None, answered: str) -> Rates | None:
        """Users price the name that they ask for, and providers answer with a dated one."""
        if not self._own:
            return None
        stem = _RELEASE_DATE.sub("", answered.removeprefix("models/"))
        found = (self._own_for(provider, name) for name in (answered, stem, f"{stem}-latest"))
        return next(filter(None, found), None)

    def _listed(self, provider: str | None, model: str, variant: Variant) -> Rates | None:
        return self._table(provider, model, variant, self._clock() // _PRICE_PERIOD)

    def _reject(self, missing: list[str]) -> None:
        if not self._ignore:
            raise UnpricedModel(f"No price is known for {', '.join(dict.fromkeys(missing))}. {_FIXES}")
        self._log_once(missing)

    def _log_once(self, missing: list[str]) -> None:
        for what in missing:
            with self._logged_lock:
                if what in self._logged:
                    continue
                if len(self._logged) >= _REMEMBERED:
                    del self._logged[next(iter(self._logged))]
                self._logged[what] = None
            if self._ignore:
                logger.warning("No price is known for %s, so it counts as free (unpriced='ignore').", what)
            else:
                logger.warning("No price is known for %s, so it is booked as cost_unknown. %s", what, _FIXES)


def _table_rates_in_period(provider: str | None, model: str, variant: Variant, period: float) -> Rates | None:
    return table_rates(provider, model, variant, datetime.fromtimestamp(period * _PRICE_PERIOD, UTC))


def _describe(provider: str | None, model: str | None) -> str:
    if model is None:
        return "usage that names no model (pass model=...)"
    return f"model {model!r}" if provider is None else f"model {model!r} of provider {provider!r}"


def _own_rates(prices: object) -> dict[tuple[str | None, str], Rates]:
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
                raise ConfigError(f"prices[{key!r}]: a key is a model's name or a (provider, model) pair")
        own[named] = Rates.of(_read_price(key, price))
    return own


def _read_price(key: object, price: object) -> Price:
    if isinstance(price, Price):
        return price
    if not isinstance(price, Mapping):
        raise ConfigError(f"prices[{key!r}] must be Price(input=..., output=...), got {type(price).__name__}")
    try:
        return Price(**{str(field): value for field, value in price.items()})
    except ConfigError as error:
        raise ConfigError(f"prices[{key!r}]: {error}") from None
