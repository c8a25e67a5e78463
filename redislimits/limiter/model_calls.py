"""A turn's steps that are still under way: streams, and calls through a metered client."""

from typing import Literal

from redislimits.limiter.sizing import Cap
from redislimits.limiter.spend import NOTHING, Amounts, Spend
from redislimits.limiter.stream import Metered
from redislimits.pricing import Usage

Outcome = Literal["answered", "stopped", "unanswered", "failed"]


class ModelCall(Metered):
    """One request to a provider. Its `meter` is fed a streamed reply, or `usage` is set for a whole one."""

    def __init__(
        self, prompt_tokens: int, model: str | None, provider: str | None, kind: str, cap: Cap | None
    ) -> None:
        super().__init__(prompt_tokens, model, provider, kind)
        self.prompt_tokens, self.model, self.provider, self.kind = prompt_tokens, model, provider, kind
        self.cap = cap
        self.usage: Usage | None = None
        self.held: Amounts = NOTHING
        self.windows: frozenset[str] = frozenset()  # those for some models in which it holds
        self.booked: Spend | None = None  # what its turn settled with, while this was still under way

    def add_outcome(self, spend: Spend, outcome: Outcome) -> Usage | None:
        """Adds what the call cost, and returns its usage if that is known."""
        if outcome == "failed":
            return None
        if self.usage is not None:
            spend.add(spend.price(self.usage, self.model, self.provider, None, self.kind))
            return self.usage
        usage = None if outcome == "unanswered" else self.add_to(spend, outcome == "answered")
        if usage is None:
            spend.add_held(self.prompt_tokens, self.model, self.provider, self.kind, self.held)
        return usage
