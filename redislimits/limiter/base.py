"""What `Limiter` and `AsyncLimiter` share: their arguments, and the calls that need no `await`."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Generic, Literal, Self, TypeVar

from redislimits.ledger import keys
from redislimits.ledger.ledger import new_id
from redislimits.ledger.steps import Steps
from redislimits.ledger.wire import Wire
from redislimits.limiter.callers import Caller
from redislimits.limiter.desk import Desk
from redislimits.limiter.events import ThresholdEvent
from redislimits.limiter.keeper import Keeper
from redislimits.limiter.tab import label
from redislimits.limiter.turn import BaseTurn
from redislimits.policy.amounts import Money
from redislimits.policy.durations import Duration
from redislimits.policy.options import Options
from redislimits.policy.policy import Policy
from redislimits.policy.readings import Spending
from redislimits.policy.rules import TurnRules
from redislimits.policy.who import Id, Scopes, Who, identifier
from redislimits.policy.windows import Window
from redislimits.pricing import Price, Usage

TurnType = TypeVar("TurnType", bound=BaseTurn)

_limiters: "weakref.WeakSet[BaseLimiter[Any]]" = weakref.WeakSet()


@atexit.register
def _at_exit() -> None:
    for limiter in list(_limiters):
        if limiter._keeper.backlog.waiting:
            limiter._last_try()
            limiter._keeper.backlog.abandon("the process ended before it could be booked")


class BaseLimiter(Generic[TurnType]):
    _turn_class: type[TurnType]

    def __init__(
        self,
        redis: Any,
        windows: Sequence[Window] | None = None,
        *,
        budget: Callable[[Who], Any] | Mapping[str, Money | None] | None = None,
        period: str | Mapping[str, str] | None = None,
        turn: TurnRules | None = None,
        time_zone: str = "UTC",
        prices: Mapping[Any, Price] | None = None,
        models: Sequence[str | tuple[str, str]] | None = None,
        unpriced: Literal["reject", "ignore"] = "reject",
        exempt: Callable[[Who], Any] | None = None,
        warn_at: float = 0.8,
        thresholds: Sequence[float] = (0.8, 1),
        on_threshold: Callable[[ThresholdEvent], Any] | None = None,
        on_outage: Literal["refuse", "admit"] = "refuse",
        timeout: float = 1.0,
        dedupe_for: Duration = "1h",
        journal_for: Duration | None = "90d",
        journal_max: int | None = 10_000,
        namespace: str = "rl",
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`redis` is a URL, `"memory://"` or a redis-py client. Nothing connects until the first call."""
        options = Options(
            windows=windows,
            budget=budget,
            period=period,
            turn=turn,
            time_zone=time_zone,
            models=models,
            unpriced=unpriced,
            exempt=exempt,
            warn_at=warn_at,
            thresholds=thresholds,
            on_threshold=on_threshold,
            on_outage=on_outage,
            timeout=timeout,
            dedupe_for=dedupe_for,
            journal_for=journal_for,
            journal_max=journal_max,
            namespace=namespace,
            clock=clock,
        )
        self._desk = Desk(Policy(options), prices, self._connect(redis, options.timeout), self._announce)
        self._keeper = Keeper(self._desk, self._rouse)
        _limiters.add(self)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Build a limiter from a `limits.toml`. Keyword arguments outrank the file."""
        from redislimits.limiter.config import load

        return load(cls, path, overrides)

    def __repr__(self) -> str:
        policy = self._desk.policy
        return f"<{type(self).__name__} namespace={policy.options.namespace!r} windows={list(policy.by_id)}>"

    def turn(
        self,
        user: Id | None = None,
        chat: Id | None = None,
        *,
        scopes: Scopes | None = None,
        model: str | None = None,
        provider: str | None = None,
        prompt: object = None,
        reserve_usd: Money = 0,
        reserve_tokens: int = 0,
        message: bool = True,
        check: bool = True,
    ) -> TurnType:
        """A turn for `with`: it is admitted on entry, and settles on exit."""
        return self._turn_class(
            self._keeper, user, chat, scopes, model, provider, prompt,
            reserve_usd, reserve_tokens, message, check,
        )  # fmt: skip

    def price(self, usage: object, *, model: str | None = None, provider: str | None = None) -> Decimal:
        """What this usage costs in dollars, unrounded. Raises `UnpricedModel`."""
        return self._desk.pricer.price(
            Usage.from_response(usage), label(model, "model"), label(provider, "provider")
        )

    def _connect(self, redis: Any, timeout: float) -> Wire:
        raise NotImplementedError

    def _announce(self, event: ThresholdEvent) -> None:
        raise NotImplementedError

    def _rouse(self, now: bool) -> None:
        raise NotImplementedError

    def _last_try(self) -> None:
        """Flush at exit, where that is possible."""

    def _charge(
        self,
        usage: object,
        user: Id | None,
        chat: Id | None,
        scopes: Scopes | None,
        model: str | None,
        provider: str | None,
        usd: Money | None,
        kind: str,
        charge_id: Id | None,
    ) -> Steps[Spending | None]:
        desk = self._desk
        caller, tab = Caller(desk.policy, user, chat, scopes, spends=True), desk.tab()
        if usage is None and usd is None:
            raise ValueError("charge needs usage or usd=")
        read = None if usage is None else Usage.from_response(usage)
        tab.add(
            tab.price(
                read, label(model, "model"), label(provider, "provider"), usd, label(kind, "kind") or "reply"
            )
        )
        request: dict[str, Any] = {"id": new_id(), "spend": tab.entries()}
        if charge_id is not None:
            request["label"] = identifier(charge_id, "id")
            request["receipt"] = keys.charge_receipt(caller.subjects["user"], request["label"])
        if caller.chat_text is not None:
            request["chat"] = caller.chat_text
        if not desk.policy.windows:
            return Spending(desk.policy, (), False)
        with contextlib.suppress(Exception):  # it is logged, and spend is booked all the same
            yield from desk.look_up_ceilings(caller)
        return (yield from self._keeper.backlog.book(caller, request))
