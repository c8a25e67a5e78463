"""Raises an open turn's hold before a step."""

from collections.abc import Callable

from redislimits.errors import LedgerUnavailable, LimitExceeded
from redislimits.ledger.steps import Steps
from redislimits.limiter.model_calls import OpenCall
from redislimits.limiter.sizing import Ask, checked_amounts, checked_cap, size
from redislimits.limiter.spend import Amounts, label
from redislimits.limiter.turn import BaseTurn
from redislimits.limiter.waiting import checked_wait
from redislimits.policy.amounts import Money
from redislimits.policy.durations import Duration
from redislimits.pricing import estimate_tokens


def reserve(
    turn: BaseTurn,
    usd: Money,
    tokens: int,
    model: str | None,
    provider: str | None,
    prompt: object,
    max_output_tokens: int | None,
    wait: Duration | None,
) -> Steps[int | None]:
    spend, seconds = turn._recording.spend, checked_wait(wait)
    model = label(model, "model") or spend.model
    provider, cap = (
        spend.seller(model, label(provider, "provider")),
        checked_cap(turn._engine, max_output_tokens),
    )
    ask = size(turn._engine, checked_amounts(usd, tokens), model, provider, estimate_tokens(prompt), cap)

    def keep(held: Amounts) -> None:
        turn._hold.keep(ask, held, on_top=True)
        spend.asked = model

    return turn._observed(lambda: raise_hold(turn, ask, keep), seconds)


def raise_hold(
    turn: BaseTurn, ask: Ask, granted: Callable[[Amounts], None], call: OpenCall | None = None
) -> Steps[int | None]:
    """`granted` is told what is now held for this step, before the turn's next reservation is made."""
    with turn._hold.in_line() as wait_in_line:
        yield from wait_in_line
        turn._require_open()
        cap = ask.most
        if turn._engine.policy.windows:
            try:
                cap = (yield from turn._hold.raise_by(turn.id, ask, call)).cap
            except LimitExceeded:
                yield from turn._even_out()
                raise
            except LedgerUnavailable:
                if not turn._runs_in_outage:
                    raise
                turn.degraded = True
            else:
                if not turn._hold.is_held:
                    turn._watch(turn._hold.began)
        with turn._lock:
            turn._require_open()
            granted(ask.held(cap))
    yield from turn._even_out()
    return cap
