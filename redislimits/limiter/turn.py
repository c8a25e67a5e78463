"""One turn, from admission to settling. The faces only add `await`, or leave it out."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from redislimits.errors import LedgerUnavailable, LimitExceeded, TurnClosed
from redislimits.ledger.ledger import new_id
from redislimits.ledger.plans import Part
from redislimits.ledger.steps import Steps, T
from redislimits.limiter.admission import admit
from redislimits.limiter.callers import Caller
from redislimits.limiter.keeper import Keeper
from redislimits.limiter.stream import Metered
from redislimits.limiter.tab import Tab, label
from redislimits.policy.amounts import Money, count, dollars, from_micro, to_micro
from redislimits.policy.readings import Spending
from redislimits.policy.who import Id, Scopes
from redislimits.pricing import Usage, estimate_tokens


class BaseTurn:
    id: str
    degraded = False
    """Whether the turn was let through during an outage, with no check and no hold."""

    _began = 0
    _due = 0.0
    _admitted = _settled = _unreadable = _unread = _ledger_unknown = False
    _tool_calls = 0
    _least_usd = 0  # what the caller said it cost, beside usage that could not be read
    _result: Spending | None = None

    def __init__(
        self,
        keeper: Keeper,
        user: Id | None,
        chat: Id | None,
        scopes: Scopes | None,
        model: str | None,
        provider: str | None,
        prompt: object,
        reserve_usd: Money,
        reserve_tokens: int,
        message: bool,
        check: bool,
    ) -> None:
        if not (isinstance(message, bool) and isinstance(check, bool)):
            raise TypeError("message and check must be True or False")
        self.id = new_id()
        self._keeper, self._desk, self._wire = keeper, keeper.desk, keeper.desk.ledger.wire
        self._caller = Caller(self._desk.policy, user, chat, scopes, spends=True)
        self._tab = self._desk.tab(label(model, "model"), label(provider, "provider"))
        self._prompt_tokens = 0 if prompt is None else estimate_tokens(prompt)
        self._reserve_usd = to_micro(dollars(reserve_usd, "reserve_usd"))
        self._reserve_tokens = count(reserve_tokens, "reserve_tokens")
        self._message, self._check = message and check, check
        most = self._desk.policy.rules.max_cost_usd
        self._ceiling = None if most is None else to_micro(most)
        self._metering: list[Metered] = []
        self._serials = itertools.count(1)
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} user={self._caller.user!r} cost_usd={self.cost_usd}>"

    @property
    def cost_usd(self) -> Decimal:
        """What the turn has cost so far, with an estimate for any stream that is still running."""
        return from_micro(self._so_far().totals()[0])

    @property
    def tokens(self) -> int:
        return self._so_far().totals()[1]

    @property
    def remaining_usd(self) -> Decimal | None:
        """What is left of the turn's own cost ceiling, if it has one."""
        return (
            None if self._ceiling is None else from_micro(max(0, self._ceiling - self._so_far().totals()[0]))
        )

    @property
    def should_wrap_up(self) -> bool:
        """Whether the agent should make one last step, without tools."""
        most = self._desk.policy.rules.max_tool_calls
        return self.remaining_usd == 0 or (most is not None and self._tool_calls >= most)

    @property
    def cost_unknown(self) -> bool:
        """Whether one of the turn's dollar windows is only a lower bound."""
        return self._ledger_unknown or any(step.cost_unknown for step in self._so_far().steps.values())

    def record(
        self,
        usage: object = None,
        *,
        model: str | None = None,
        provider: str | None = None,
        usd: Money | None = None,
        tool_calls: int | None = None,
        kind: str = "reply",
    ) -> None:
        """Add one step, with no I/O: a provider's response, a `Usage`, or a flat cost in `usd`."""
        model, provider, kind = (
            label(model, "model"),
            label(provider, "provider"),
            label(kind, "kind") or "reply",
        )
        calls = None if tool_calls is None else count(tool_calls, "tool_calls")
        with self._lock:
            self._require_open()
            read = None
            if usage is not None or (usd is None and calls is None):
                try:
                    read = Usage.from_response(usage)
                except (TypeError, ValueError):
                    self._unreadable = True  # the answer was given, so it must still be paid for
                    if usd is not None:
                        stated = self._tab.totals()[0] + to_micro(dollars(usd))
                        self._least_usd = max(self._least_usd, stated)
                    raise
            if read is not None or usd is not None:
                self._tab.add(self._tab.price(read, model, provider, usd, kind))
            self._tool_calls += (read.tool_calls if read else 0) if calls is None else calls

    def _require_open(self) -> None:
        if self._settled:
            raise TurnClosed("this turn has settled: book later spend with limiter.charge()")
        if not self._admitted:
            raise TurnClosed("this turn has not been admitted: enter it with `with`, or use limiter.begin()")

    def _meter(
        self, wrap: Callable[..., T], model: str | None, provider: str | None, prompt: object, kind: str
    ) -> T:
        tokens = self._prompt_tokens if prompt is None else estimate_tokens(prompt)
        metered = Metered(
            tokens, label(model, "model"), label(provider, "provider"), label(kind, "kind") or "reply"
        )
        with self._lock:
            self._require_open()
            stream = wrap(metered, self._end_metering)  # first, in case it is no stream at all
            self._metering.append(metered)
        return stream

    def _end_metering(self, metered: Metered, finished: bool) -> None:
        with self._lock:
            if metered in self._metering:
                self._metering.remove(metered)
                usage = metered.add_to(self._tab, finished)
                self._tool_calls += usage.tool_calls if usage else 0
                self._unreadable |= usage is None and (finished or metered.meter.seen)

    def _so_far(self) -> Tab:
        with self._lock:
            tab = self._tab.copy()
            for metered in self._metering:
                metered.add_to(tab, finished=False)
        return tab

    def _or_estimate(self, tab: Tab) -> Tab:
        if not tab.steps and self._prompt_tokens:
            tab.add(tab.estimate(self._prompt_tokens))
        return tab

    def _admit(self) -> Steps[None]:
        if self._settled:
            self._require_open()
        if self._admitted:
            return
        desk, tab = self._desk, self._tab
        if desk.policy.priced and tab.model:
            desk.pricer.require(((tab.provider, tab.model),))
        if desk.policy.windows:
            try:
                yield from desk.look_up_ceilings(self._caller)
            except Exception:
                if self._check:
                    raise
            try:
                yield from self._take_hold()
            except LimitExceeded as refusal:
                if desk.observer:
                    desk.observer.refused(refusal)
                raise
            except LedgerUnavailable:
                if self._check and desk.policy.options.on_outage == "refuse":
                    if desk.observer:
                        desk.observer.unavailable()
                    raise
                self.degraded, self._began = True, desk.ledger.now()
        self._admitted = True
        if desk.observer:
            desk.observer.admitted(self.degraded)

    def _take_hold(self) -> Steps[None]:
        request: dict[str, Any] = {"id": self.id, "usd": self._reserve_usd}
        if self._reserve_tokens:
            request["tokens"] = self._reserve_tokens
        if self._prompt_tokens:
            request["spend"] = self._or_estimate(self._tab.copy()).entries()
        if self._caller.chat_text is not None:
            request["chat"] = self._caller.chat_text
        if not self._message:
            request["no_message"] = True
        if not self._check:
            request["unchecked"] = True
        try:
            admitted = yield from admit(self._desk, self._keeper.backlog, self._caller, request)
        except BaseException:
            self.id = new_id()  # the old id may be aborted, which bars any later write under it
            raise
        self._began, left, self._ledger_unknown, split = admitted
        if left is not None and self._check and self._desk.policy.rules.overrun == "stop":
            self._ceiling = left if self._ceiling is None else min(left, self._ceiling)
        self._keeper.watch(self, at_once=split and self._prompt_tokens > 0)

    @property
    def _has_spend(self) -> bool:
        return bool(self._tab.steps or self._metering)

    def _checkpoint(self) -> Steps[None]:
        """An outage is not an error here: the next checkpoint, or the settle, makes up for it."""
        if self._settled or self.degraded or not (self._admitted and self._desk.policy.windows):
            return
        with self._lock:
            tab, serial = self._or_estimate(self._so_far()), next(self._serials)
        usd, tokens = tab.totals()
        request: dict[str, Any] = {"id": self.id, "serial": serial}
        request |= {"usd": max(usd, self._reserve_usd), "tokens": max(tokens, self._reserve_tokens)}
        if tab.steps:
            request["spend"] = tab.entries()

        def save(parts: list[Part]) -> Steps[None]:
            for part in reversed(parts):
                with contextlib.suppress(LedgerUnavailable):
                    reply = yield from self._desk.ledger.run("checkpoint", part, request)
                    self._desk.announce(self._caller, part, reply)

        yield from self._desk.over_parts(self._caller, save)

    def _close_tab(self, failed: bool, cancel: bool) -> None:
        """No answer is free: stand in for whatever was not reported."""
        for metered in self._metering[:]:
            metered.missed = not (metered.meter.seen or failed or cancel)
            if cancel and not metered.meter.seen:
                self._metering.remove(metered)
            else:
                self._end_metering(metered, finished=False)
        if cancel:
            return
        if self._unreadable or not (self._tab.steps or failed):
            usd = max(self._reserve_usd, self._least_usd)
            self._tab.top_up(self._prompt_tokens, usd, self._reserve_tokens)
        else:
            self._or_estimate(self._tab)

    def _settle(
        self, *, failed: bool = False, cancel: bool = False, quiet: bool = False
    ) -> Steps[Spending | None]:
        """`quiet` skips the readings, which nobody sees when a `with` block ends."""
        with self._lock:
            again = self._settled
            if not again:
                self._require_open()
                self._close_tab(failed, cancel)
                self._settled = True
        if again:
            if self._unread and not quiet:
                with contextlib.suppress(LedgerUnavailable):
                    self._result, self._unread = (yield from self._desk.read(self._caller)), False
            return self._result
        self._keeper.turns.pop(self.id, None)
        if not self._desk.policy.windows:
            self._result = Spending(self._desk.policy, (), False)
            return self._result
        request: dict[str, Any] = {"id": self.id, "spend": self._tab.entries(), "began": self._began}
        if self._caller.chat_text is not None:
            request["chat"] = self._caller.chat_text
        if cancel:
            request["cancel"] = True
        elif self._message:
            request["message"] = True
        if quiet:
            request["quiet"] = True
        result = yield from self._keeper.backlog.book(self._caller, request)
        self._result, self._unread = None if quiet else result, quiet and result is not None
        return self._result
