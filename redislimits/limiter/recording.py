"""The steps of one turn: those that are recorded, and those still under way. It does no I/O."""

import logging

from redislimits.limiter.model_calls import ModelCall, Outcome
from redislimits.limiter.spend import NOTHING, Amounts, Spend
from redislimits.limiter.stream import Metered
from redislimits.policy.amounts import Money, dollars, to_micro
from redislimits.pricing import Usage

log = logging.getLogger("redislimits")


class Recording:
    """Its turn's lock guards it."""

    __slots__ = ("calls", "made_calls", "prompt_tokens", "spend", "streams", "tool_calls", "unread")

    def __init__(self, spend: Spend, prompt_tokens: int) -> None:
        self.spend, self.prompt_tokens = spend, prompt_tokens
        self.streams: list[Metered] = []
        self.calls: list[ModelCall] = []
        self.tool_calls = 0
        self.made_calls = False  # through a metered client, which misses none
        self.unread: Amounts | None = None  # set once an answer could not be read: the least it cost in all

    @property
    def has_spend(self) -> bool:
        return bool(self.spend.steps or self.streams or self.calls)

    def record(
        self,
        usage: object,
        model: str | None,
        provider: str | None,
        usd: Money | None,
        calls: int | None,
        kind: str,
    ) -> None:
        read = None
        if usage is not None or (usd is None and calls is None):
            try:
                read = Usage.from_response(usage)
            except (TypeError, ValueError):
                self.unread = self.unread or NOTHING  # the answer was given, so it must still be paid for
                if usd is not None:
                    stated = self.spend.totals().usd + to_micro(dollars(usd))
                    self.unread = self.unread.at_least(Amounts(stated))
                raise
        if read is not None or usd is not None:
            self.spend.record(read, model, provider, usd, kind, self.prompt_tokens)
        self.tool_calls += (read.tool_calls if read else 0) if calls is None else calls

    def end_stream(self, stream: Metered, finished: bool) -> None:
        if stream in self.streams:
            self.streams.remove(stream)
            usage = stream.add_to(self.spend, finished)
            self.tool_calls += usage.tool_calls if usage else 0
            self.made_calls |= stream.turned_down  # which is known to have cost nothing
            if usage is None and (finished or stream.meter.seen):
                self.unread = self.unread or NOTHING

    def end_call(self, call: ModelCall, outcome: Outcome) -> Spend | None:
        """For a call that outlasted its turn, returns what it cost beyond what that was booked with."""
        if call in self.calls:
            self.calls.remove(call)
            usage = call.add_outcome(self.spend, outcome)
            self.tool_calls += usage.tool_calls if usage else 0
        elif booked := call.booked:
            call.booked, whole = None, booked.empty()
            call.add_outcome(whole, outcome)
            return whole.beyond(booked)
        return None

    def so_far(self, *, with_calls: bool = True) -> Spend:
        """With an estimate for whatever is still under way."""
        spend = self.spend.copy()
        for step in (*self.streams, *self.calls) if with_calls else self.streams:
            step.add_to(spend, finished=False)
        return spend

    def or_estimate(self, spend: Spend) -> Spend:
        if not spend.steps and self.prompt_tokens and not self.made_calls:
            spend.add(spend.estimate(self.prompt_tokens))
        return spend

    def committed(self, window: str | None) -> Amounts:
        """What the turn has spent, and what its calls in flight hold."""
        amounts = self.so_far(with_calls=False).totals(window)
        for call in self.calls:
            if window is None or window in call.windows:
                amounts = amounts.plus(call.held)
        return amounts

    def stop_steps(self, *, expects_chunks: bool, keeps_unread: bool) -> None:
        """Ends what is under way. A stream that gave nothing yet is estimated, if it `keeps_unread`."""
        for stream in self.streams[:]:
            stream.missed = expects_chunks and not stream.meter.seen
            if keeps_unread or stream.meter.seen:
                self.end_stream(stream, finished=False)
            else:
                self.streams.remove(stream)
        while self.calls:
            call = self.calls.pop()
            call.booked = self.spend.empty()
            call.add_to(call.booked, finished=False)
            for step in call.booked.steps.values():
                self.spend.add(step)

    def stand_in(self, reserved: Amounts, *, failed: bool) -> None:
        """No answer is free: estimate whatever was not reported."""
        if self.unread is not None or not (self.spend.steps or failed or self.made_calls):
            self.spend.top_up(self.prompt_tokens, reserved.at_least(self.unread or NOTHING))
        else:
            self.or_estimate(self.spend)
