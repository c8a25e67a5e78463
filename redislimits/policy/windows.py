"""The four window shapes, as users declare them."""

import re
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypedDict, Unpack

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

from redislimits.errors import ConfigError, InvalidWindow, Unit
from redislimits.policy import amounts, durations
from redislimits.policy.amounts import Money
from redislimits.policy.calendar import zone_name
from redislimits.policy.durations import Duration
from redislimits.policy.validation import Validated, parsed_by
from redislimits.policy.who import Who, identifier

UNITS: tuple[Unit, ...] = ("usd", "tokens", "messages")

CeilingFunction: TypeAlias = Callable[[Who], Any]


def _ceiling(unit: Unit) -> Any:
    def parse(value: Any) -> Any:
        if value is None or callable(value):
            return value
        limit = amounts.ceiling(value, unit)
        return amounts.from_micro(limit) if unit == "usd" else limit

    return parsed_by(parse)


def _scope(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,63}", name := value.strip()):
        raise ValueError(f"scope must be a short name such as 'user', 'service' or 'org', got {value!r}")
    return name.lower() if name.lower() in ("user", "chat", "service") else name


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


class Keywords(TypedDict, total=False):
    usd: Money | CeilingFunction | None
    tokens: int | CeilingFunction | None
    messages: int | CeilingFunction | None
    scope: str
    id: str | None
    carry_overrun: bool
    enforce: bool


class Window(Validated):
    """What all shapes have in common: ceilings, a scope and an id."""

    kind: ClassVar[str]
    _fault: ClassVar[type[ConfigError]] = InvalidWindow

    usd: Annotated[Decimal | CeilingFunction | None, _ceiling("usd")] = None
    tokens: Annotated[int | CeilingFunction | None, _ceiling("tokens")] = None
    messages: Annotated[int | CeilingFunction | None, _ceiling("messages")] = None
    scope: Annotated[str, parsed_by(_scope)] = "user"
    id: Annotated[str, parsed_by(lambda value: identifier(value, "id"))] = ""
    carry_overrun: StrictBool = False
    enforce: StrictBool = True

    def __init__(self, /, **fields: Any) -> None:
        if fields.get("id") is None:
            fields.pop("id", None)
        super().__init__(**fields)
        if not self.id:
            name = self._default_id(fields)
            object.__setattr__(self, "id", name if self.scope == "user" else f"{self.scope}-{name}")

    def _default_id(self, fields: dict[str, Any]) -> str:
        return self.kind

    @classmethod
    def _label(cls, fields: dict[str, Any]) -> str:
        shape = fields.get("duration", fields.get("unit"))
        parts = [] if shape is None else [repr(shape)]
        parts += [f"{name}={fields[name]!r}" for name in ("scope", "id") if name in fields]
        return f"{cls.__name__}({', '.join(parts)[:200]})"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.usd is None and self.tokens is None and self.messages is None:
            raise ValueError("needs a ceiling: give usd=, tokens= or messages=")
        if self.carry_overrun and self.kind not in ("first_use", "calendar"):
            raise ValueError("carry_overrun needs a next period: use it on FirstUse or Calendar")
        return self


class Timed(Window):
    duration: Annotated[timedelta, parsed_by(durations.duration)]

    def __init__(self, duration: Duration, **keywords: Unpack[Keywords]) -> None:
        super().__init__(duration=duration, **keywords)

    def _default_id(self, fields: dict[str, Any]) -> str:
        return durations.short_form(fields["duration"])


class Rolling(Timed):
    """Counts the charges of the last `duration`. It frees continuously and never resets."""

    kind = "rolling"

    if TYPE_CHECKING:  # pydantic would have checkers infer one from the fields

        def __init__(self, duration: Duration, **keywords: Unpack[Keywords]) -> None: ...


class FirstUse(Timed):
    """Opens at the first turn or charge, and lapses `duration` later. The next use opens the next."""

    kind = "first_use"

    if TYPE_CHECKING:  # pydantic would have checkers infer one from the fields

        def __init__(self, duration: Duration, **keywords: Unpack[Keywords]) -> None: ...


class Calendar(Window):
    """Counts this day, week or month, from local midnight. `week_starts_on`: 1 is Monday, 7 Sunday."""

    kind = "calendar"

    unit: Annotated[Literal["day", "week", "month"], BeforeValidator(lowered)]
    time_zone: Annotated[str, parsed_by(zone_name)] | None = None
    week_starts_on: Annotated[StrictInt, Field(ge=1, le=7)] = 1

    def __init__(
        self, unit: str, time_zone: str | None = None, week_starts_on: int = 1, **keywords: Unpack[Keywords]
    ) -> None:
        super().__init__(unit=unit, time_zone=time_zone, week_starts_on=week_starts_on, **keywords)

    def _default_id(self, fields: dict[str, Any]) -> str:
        return self.unit


class Total(Window):
    """Counts everything, until it is reset by hand."""

    kind = "total"

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        super().__init__(**keywords)
