"""What a turn or a step asks the ledger to hold."""

from decimal import ROUND_CEILING
from functools import lru_cache
from typing import NamedTuple

from redislimits.errors import NotConfigured
from redislimits.ledger import calls
from redislimits.limiter.engine import Engine
from redislimits.limiter.spend import NOTHING, Amounts
from redislimits.policy.amounts import EXACT, Money, count, dollars, to_micro
from redislimits.pricing.report import CacheFor

MOST_OUTPUT = 10_000_000  # tokens, which keeps a cap times its price exact in Lua


class Cap(NamedTuple):
    """Output tokens for each of `choices`: `most` if the budget pays for them, and no fewer than `least`."""

    most: int
    least: int
    choices: int = 1


class Ask(NamedTuple):
    amounts: Amounts = NOTHING
    output: calls.Output | None = None
    windows: frozenset[str] = frozenset()  # those for some models that its model matches

    def held(self, cap: int | None) -> Amounts:
        """What it holds once it has been granted this cap."""
        if not (self.output and cap):
            return self.amounts
        return self.amounts.plus(
            Amounts(-(-cap * self.output["price"] // 10**6), cap * self.output["choices"])
        )

    @property
    def most(self) -> int | None:
        return self.output["most"] if self.output else None


def _amounts(usd: Money, tokens: int, prefix: str) -> Amounts:
    return Amounts(to_micro(dollars(usd, f"{prefix}usd")), count(tokens, f"{prefix}tokens"))


_usual_amounts = lru_cache(256)(_amounts)  # callers write the same few on every turn


def checked_amounts(usd: Money, tokens: int, prefix: str = "") -> Amounts:
    is_plain = type(usd) in (str, int) and type(tokens) is int
    return (_usual_amounts if is_plain else _amounts)(usd, tokens, prefix)


def checked_cap(engine: Engine, max_output_tokens: int | None) -> Cap | None:
    if max_output_tokens is None:
        return None
    most = count(max_output_tokens, "max_output_tokens", MOST_OUTPUT)
    if not most:
        raise ValueError("max_output_tokens must be at least 1, or None for no cap")
    return Cap(most, min(most, engine.policy.rules.min_output_tokens))


def size(
    engine: Engine,
    amounts: Amounts,
    model: str | None,
    provider: str | None,
    prompt_tokens: int,
    cap: Cap | None,
    cache_for: CacheFor = None,
) -> Ask:
    """`amounts`, with a call's prompt and output on top. Raises `UnpricedModel`."""
    usd = price = 0
    if model and engine.policy.priced:
        if cap or prompt_tokens:
            prompt = engine.pricer.quote(model, provider, prompt_tokens, 0, cache_for)
            usd = to_micro(prompt)
        else:
            engine.pricer.require(((provider, model),))
        if cap:
            whole = engine.pricer.quote(model, provider, prompt_tokens, cap.most * cap.choices, cache_for)
            each = EXACT.divide(EXACT.subtract(whole, prompt).scaleb(12, EXACT), cap.most)
            price = int(each.to_integral_value(ROUND_CEILING))
    elif (cap or prompt_tokens) and engine.policy.limits_dollars:
        given = "max_output_tokens" if cap else "a prompt"
        raise NotConfigured(f"{given} cannot be reserved in dollars without a price: pass model=")
    output = cap and calls.Output(most=cap.most, least=cap.least, price=price, choices=cap.choices)
    if prompt_tokens:
        amounts = amounts.plus(Amounts(usd, prompt_tokens))
    return Ask(amounts, output, engine.model_windows.of(model))
