"""One limiter's policy, prices and ledger: what every operation works with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from redislimits.errors import LedgerUnavailable, LimitExceeded
from redislimits.ledger.calls import Crossing, Entry, Readings
from redislimits.ledger.ledger import Ledger
from redislimits.ledger.plans import Partition, Planner
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps, T
from redislimits.ledger.wire import Wire
from redislimits.limiter.callers import Caller
from redislimits.limiter.models import ModelWindows
from redislimits.limiter.spend import Spend
from redislimits.limiter.thresholds import ThresholdEvent, threshold_event
from redislimits.policy.durations import MILLISECOND
from redislimits.policy.policy import Policy
from redislimits.policy.readings import Answer
from redislimits.pricing import Pricer

_IN_OUTAGE = {
    "refuse": "New turns are refused, and spend waits in this process until it is back.",
    "admit": "No ceiling is enforced (on_outage='admit'), and spend waits in this process until it is back.",
}


class Observer(Protocol):
    """Hears what a limiter does; see `redislimits.otel`."""

    def admitted(self, degraded: bool) -> None: ...
    def refused(self, refusal: LimitExceeded) -> None: ...
    def unavailable(self) -> None: ...
    def charged(self, entries: Sequence[Entry]) -> None: ...


def observed(observer: Observer, request: Steps[T]) -> Steps[T]:
    """Tells the observer if the request is turned away."""
    try:
        return (yield from request)
    except LimitExceeded as refusal:
        observer.refused(refusal)
        raise
    except LedgerUnavailable:
        observer.unavailable()
        raise


def answer_of(partition: Partition, readings: Readings) -> Answer:
    return Answer(partition.plan.windows, *readings)


def regrouped(work: Callable[[], Steps[T]]) -> Steps[T]:
    """Does the work, and does it again if that is how the keys turn out to need splitting by hash slot."""
    try:
        return (yield from work())
    except Regroup:
        return (yield from work())


class Engine:
    def __init__(
        self,
        policy: Policy,
        prices: Mapping[Any, Any] | None,
        wire: Wire,
        announce: Callable[[ThresholdEvent], None],
    ) -> None:
        options = policy.options
        self.policy = policy
        self.ledger = ledger = Ledger(
            wire, options.dedupe_for // MILLISECOND, options.clock, _IN_OUTAGE[options.on_outage]
        )
        self.pricer = Pricer(prices, options.unpriced, lambda: ledger.now() / 1000)
        self.observer: Observer | None = None
        self.planner, self.model_windows = Planner(policy), ModelWindows(policy)
        self._announce = announce
        self._asks = bool(policy.functions or policy.anchored or options.exempt)
        if policy.priced and options.models:
            self.pricer.require(options.models)

    def spend(self, model: str | None = None, provider: str | None = None) -> Spend:
        has_feed = self.policy.options.feed_for is not None  # reports want dollars, limited or not
        pricer = self.pricer if self.policy.priced or has_feed else None
        return Spend(pricer, self.model_windows, has_feed, model, provider)

    def look_up_ceilings(self, caller: Caller) -> Steps[None]:
        if self._asks:
            yield from caller.look_up_ceilings()

    def partitions(self, caller: Caller, for_models: Collection[str] = ()) -> list[Partition]:
        subjects = caller.subjects_with(for_models)
        return self.planner.partitions(subjects, caller.ceilings, self.ledger.wire.split_by_slot)

    def announce(self, caller: Caller, partition: Partition, crossings: Sequence[Crossing]) -> None:
        for crossing in crossings:
            self._announce(threshold_event(partition.plan.windows, caller.who, crossing))
