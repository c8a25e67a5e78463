"""Limits on a single turn."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StrictInt

from redislimits.policy.amounts import MAX_CEILING, ZERO, Money, dollars
from redislimits.policy.durations import Duration, duration
from redislimits.policy.validation import Validated, parsed_by
from redislimits.policy.windows import lowered

_Count = Annotated[StrictInt, Field(ge=0, le=MAX_CEILING)]


class TurnRules(Validated):
    """Limits on each turn by itself. Pass them to a limiter as `turn=`.

    A turn starts only if `min_remaining_usd` is left, the user has fewer than `max_concurrent` running, and
    an output cap of `min_output_tokens` fits. `should_wrap_up` is true at `max_cost_usd` or `max_tool_calls`,
    and with `overrun="stop"` also once the turn has spent what the budget had left. Its hold is renewed for
    up to `max_duration`, and outlives a dead process by at most `lease`.
    """

    min_remaining_usd: Annotated[Decimal, parsed_by(lambda value: dollars(value, "min_remaining_usd"))] = ZERO
    max_cost_usd: Annotated[Decimal, parsed_by(lambda value: dollars(value, "max_cost_usd"))] | None = None
    max_tool_calls: _Count | None = None
    overrun: Annotated[Literal["finish", "stop"], BeforeValidator(lowered)] = "finish"
    max_concurrent: Annotated[_Count, Field(ge=1)] | None = None
    lease: Annotated[timedelta, parsed_by(lambda value: duration(value, "lease"))] = timedelta(minutes=1)
    min_output_tokens: Annotated[_Count, Field(ge=1)] = 256
    max_duration: Annotated[timedelta, parsed_by(lambda value: duration(value, "max_duration"))] | None = (
        timedelta(hours=1)
    )

    def __init__(
        self,
        min_remaining_usd: Money = 0,
        max_cost_usd: Money | None = None,
        max_tool_calls: int | None = None,
        overrun: Literal["finish", "stop"] = "finish",
        max_concurrent: int | None = None,
        lease: Duration = "1m",
        *,
        min_output_tokens: int = 256,
        max_duration: Duration | None = "1h",
        **unknown: object,
    ) -> None:
        super().__init__(
            min_remaining_usd=min_remaining_usd,
            max_cost_usd=max_cost_usd,
            max_tool_calls=max_tool_calls,
            overrun=overrun,
            max_concurrent=max_concurrent,
            lease=lease,
            min_output_tokens=min_output_tokens,
            max_duration=max_duration,
            **unknown,
        )
