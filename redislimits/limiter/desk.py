"""One limiter's policy, prices and ledger: what every operation works with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from redislimits.errors import LimitExceeded
from redislimits.ledger.ledger import Ledger, Reply, new_id
from redislimits.ledger.plans import Part, Planner
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps, T
from redislimits.ledger.wire import Wire
from redislimits.limiter.callers import Caller
from redislimits.limiter.events import ThresholdEvent, read_event
from redislimits.limiter.tab import Entry, Tab
from redislimits.policy.durations import MILLISECOND
from redislimits.policy.policy import Policy
from redislimits.policy.readings import Answer, Spending
from redislimits.policy.who import Id, Scopes
from redislimits.pricing import Pricer


class Observer(Protocol):
    """Hears what a limiter does; see `redislimits.otel`."""

    def admitted(self, degraded: bool) -> None: ...
    def refused(self, refusal: LimitExceeded) -> None: ...
    def unavailable(self) -> None: ...
    def charged(self, entries: Sequence[Entry]) -> None: ...


class Desk:
    def __init__(
        self,
        policy: Policy,
        prices: Mapping[Any, Any] | None,
        wire: Wire,
        announce: Callable[[ThresholdEvent], None],
    ) -> None:
        options = policy.options
        self.policy = policy
        self.ledger = ledger = Ledger(wire, options.dedupe_for // MILLISECOND, options.clock)
        self.pricer = Pricer(prices, options.unpriced, lambda: ledger.now() / 1000)
        self.observer: Observer | None = None
        self.planner = Planner(policy)
        self._announce = announce
        self._asks = bool(policy.functions or options.exempt)
        if policy.priced and options.models:
            self.pricer.require(options.models)

    def tab(self, model: str | None = None, provider: str | None = None) -> Tab:
        return Tab(self.pricer if self.policy.priced else None, model, provider)

    def look_up_ceilings(self, caller: Caller) -> Steps[None]:
        if self._asks:
            yield from caller.look_up_ceilings(self.policy)

    def parts(self, caller: Caller) -> list[Part]:
        return self.planner.parts(caller.subjects, caller.ceilings, self.ledger.wire.split_by_slot)

    def over_parts(self, caller: Caller, work: Callable[[list[Part]], Steps[T]]) -> Steps[T]:
        try:
            return (yield from work(self.parts(caller)))
        except Regroup:
            return (yield from work(self.parts(caller)))

    def announce(self, caller: Caller, part: Part, reply: Reply) -> None:
        for row in reply[2] or ():
            self._announce(read_event(self.policy, part.plan.windows, caller.who, row))

    def spending(self, user: Id | None, chat: Id | None, scopes: Scopes | None) -> Steps[Spending]:
        caller = Caller(self.policy, user, chat, scopes, spends=False)
        if not self.policy.windows:
            return Spending(self.policy, (), False)
        yield from self.look_up_ceilings(caller)
        return (yield from self.read(caller))

    def read(self, caller: Caller) -> Steps[Spending]:
        def read(parts: list[Part]) -> Steps[Spending]:
            answers, blocked = [], False
            for part in parts:
                reply = yield from self.ledger.run("read", part, {"id": new_id()})
                self.announce(caller, part, reply)
                answers.append(Answer(part.plan.windows, reply[3], reply[1]))
                blocked |= reply[4] == 1
            return Spending(self.policy, answers, blocked)

        return self.over_parts(caller, read)
