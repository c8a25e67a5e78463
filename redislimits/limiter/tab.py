"""What a turn has spent so far, as the journal entries that it will be booked as."""

from decimal import Decimal
from typing import Any, NamedTuple

from redislimits.policy.amounts import EXACT, MAX_CHARGE, ZERO, Money, dollars, from_micro, to_micro
from redislimits.policy.who import identifier
from redislimits.pricing import Pricer, Usage

Entry = dict[str, Any]  # as lua/lib/journal.lua stores it, with `usd` in micro-USD

_MOST_ENTRIES = 1000


class Step(NamedTuple):
    kind: str
    model: str | None
    provider: str | None
    tokens: int
    usd: Decimal
    estimated: bool
    cost_unknown: bool


def label(value: object, name: str) -> str | None:
    """Check a model's, provider's or kind's name."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, got {type(value).__name__}")
    return identifier(value, name)


class Tab:
    """Steps of one kind and model add up unrounded, and are rounded once."""

    __slots__ = ("_pricer", "model", "provider", "steps")

    def __init__(self, pricer: Pricer | None, model: str | None = None, provider: str | None = None) -> None:
        self._pricer = pricer  # None where nothing is in dollars
        self.model, self.provider = model, provider
        self.steps: dict[tuple[str, str | None], Step] = {}

    def copy(self) -> "Tab":
        other = Tab(self._pricer, self.model, self.provider)
        other.steps = self.steps.copy()
        return other

    def price(
        self,
        usage: Usage | None,
        model: str | None,
        provider: str | None,
        usd: Money | None,
        kind: str,
        estimated: bool = False,
    ) -> Step:
        if usage is None:
            return Step(kind, model, provider, 0, dollars(usd), False, False)
        name, cost, unknown = model or usage.model or self.model, ZERO, False
        if provider is None:
            provider = self.provider
            if provider and name and name != self.model and self._pricer:  # a step may use another's model
                provider = self._pricer.seller(provider, name)
        if usd is not None:
            cost = dollars(usd)
        elif self._pricer:
            cost, unknown, name = self._pricer.cost(usage, model, provider, self.model)
        return Step(kind, name, provider, usage.total_tokens, cost, estimated, unknown)

    def estimate(self, prompt_tokens: int) -> Step:
        """What a prompt alone costs."""
        if prompt_tokens and self.model:
            return self.price(Usage(prompt_tokens), None, None, None, "reply", estimated=True)
        return Step("reply", self.model, self.provider, prompt_tokens, ZERO, True, self._pricer is not None)

    def add(self, step: Step) -> None:
        known = self.steps.get((step.kind, step.model))
        if known:
            step = Step(
                step.kind,
                step.model,
                known.provider or step.provider,
                known.tokens + step.tokens,
                EXACT.add(known.usd, step.usd),
                known.estimated or step.estimated,
                known.cost_unknown or step.cost_unknown,
            )
        elif len(self.steps) >= _MOST_ENTRIES:
            raise ValueError(f"a turn can have at most {_MOST_ENTRIES} different kinds and models")
        if step.tokens > MAX_CHARGE or step.usd > MAX_CHARGE // 1_000_000:
            raise ValueError(f"one charge can be at most {MAX_CHARGE:,} tokens or ${from_micro(MAX_CHARGE)}")
        self.steps[step.kind, step.model] = step

    def top_up(self, prompt_tokens: int, usd: int, tokens: int) -> None:
        """Stand in for unreported usage: the prompt's estimate, raised to the turn's reservation."""
        step = self.estimate(prompt_tokens)
        spent_usd, spent_tokens = self.totals()
        cost = max(step.usd, from_micro(usd - spent_usd))
        unknown = step.cost_unknown and not cost
        self.add(
            step._replace(usd=cost, tokens=max(step.tokens, tokens - spent_tokens), cost_unknown=unknown)
        )

    def totals(self) -> tuple[int, int]:
        """Micro-USD and tokens."""
        steps = self.steps.values()
        return sum(to_micro(step.usd) for step in steps), sum(step.tokens for step in steps)

    def entries(self) -> list[Entry]:
        entries = []
        for kind, model, provider, tokens, usd, estimated, cost_unknown in self.steps.values():
            entry: Entry = {"kind": kind, "tokens": tokens, "usd": to_micro(usd)}
            if model:
                entry["model"] = model
            if provider:
                entry["provider"] = provider
            if estimated:
                entry["estimated"] = True
            if cost_unknown:
                entry["cost_unknown"] = True
            entries.append(entry)
        return entries
