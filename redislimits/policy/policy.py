"""A limiter's arguments taken together: its windows, resolved once for all calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from redislimits.errors import ConfigError, InvalidWindow, Unit
from redislimits.policy import amounts
from redislimits.policy.calendar import Periods
from redislimits.policy.durations import HOUR, MILLISECOND
from redislimits.policy.options import BUDGET_SCOPES, Options
from redislimits.policy.rules import TurnRules
from redislimits.policy.validation import suggestion
from redislimits.policy.windows import UNITS, Calendar, Timed, Total, Window

BUILT_IN_SCOPES = ("user", "chat", "service")


@dataclass(frozen=True, eq=False)
class Spec:
    """A window as the ledger sees it. Constant ceilings are in ledger units; the rest are functions."""

    id: str
    scope: str
    kind: str
    period: str
    width: int | None
    periods: Periods | None
    time_zone: str
    ceilings: Mapping[Unit, Any]
    carry: bool
    enforce: bool

    @property
    def hours(self) -> float | None:
        if self.width is None:
            return None
        return self.width // HOUR if self.width % HOUR == 0 else self.width / HOUR


def _spec(window: Window, time_zone: str) -> Spec:
    period, width, periods = "none", None, None
    if isinstance(window, Timed):
        period, width = window.kind, window.duration // MILLISECOND
    elif isinstance(window, Calendar):
        period, time_zone = window.unit, window.time_zone or time_zone
        periods = Periods(window.unit, time_zone, window.week_starts_on)
    ceilings = {
        unit: value if callable(value) else amounts.ceiling(value, unit)
        for unit in UNITS
        if (value := getattr(window, unit)) is not None
    }
    return Spec(
        window.id, window.scope, window.kind, period, width, periods, time_zone, ceilings,
        window.carry_overrun, window.enforce,
    )  # fmt: skip


def budget_ceilings(budget: object) -> dict[str, int | None]:
    """Read a budget mapping, in micro-USD by scope."""
    if budget is None:
        return dict.fromkeys(BUDGET_SCOPES)
    if not isinstance(budget, Mapping):
        raise ConfigError(f"budget must give a mapping such as {{'user': 10}}, got {type(budget).__name__}")
    for scope in budget.keys() - BUDGET_SCOPES:
        raise ConfigError(f"budget has no scope {scope!r}, {suggestion(scope, BUDGET_SCOPES)}")
    return {scope: checked_ceiling(budget.get(scope), "usd", scope) for scope in BUDGET_SCOPES}


def checked_ceiling(value: object, unit: Unit, window_id: str) -> int | None:
    try:
        return None if value is None else amounts.ceiling(value, unit)
    except (TypeError, ValueError) as error:
        raise InvalidWindow(f"window {window_id!r}: {error}") from None


def _budget_windows(options: Options) -> list[Window]:
    if options.windows is not None:
        raise ConfigError("Limiter: budget is shorthand for windows, so give one or the other")
    if isinstance(options.budget, Mapping):
        budget_ceilings(options.budget)
    windows: list[Window] = []
    for scope in BUDGET_SCOPES:
        period = (options.period or {}).get(scope, "month")
        keywords: dict[str, Any] = {"usd": lambda who: None, "scope": scope, "id": scope}
        windows.append(Total(**keywords) if period == "none" else Calendar(period, **keywords))
    return windows


class Policy:
    def __init__(self, options: Options) -> None:
        if options.budget is None and options.period is not None:
            raise ConfigError(
                "Limiter: period only applies to budget; give budget too, or use Calendar windows"
            )
        declared = options.windows or () if options.budget is None else _budget_windows(options)
        self.options = options
        self.rules = options.turn or TurnRules()
        self.windows = tuple(_spec(window, options.time_zone) for window in declared)
        self.by_id: dict[str, Spec] = {}
        for window in self.windows:
            if self.by_id.setdefault(window.id, window) is not window:
                raise InvalidWindow(
                    f"two windows have the id {window.id!r}: remove one, or give it its own id="
                )
        self.scopes = tuple(dict.fromkeys(window.scope for window in self.windows))
        self.custom_scopes = tuple(scope for scope in self.scopes if scope not in BUILT_IN_SCOPES)
        self.functions = tuple(
            (window, unit)
            for window in self.windows
            for unit, value in window.ceilings.items()
            if callable(value)
        )
        self.thresholds = tuple(sorted(set(options.thresholds))) if options.on_threshold else ()
        self.priced = (
            any("usd" in window.ceilings for window in self.windows)
            or self.rules.max_cost_usd is not None
            or self.rules.min_remaining_usd > 0
        )

    def window(self, window_id: str) -> Spec:
        if window_id not in self.by_id:
            raise ValueError(f"there is no window {window_id!r}, {suggestion(window_id, self.by_id)}")
        return self.by_id[window_id]
