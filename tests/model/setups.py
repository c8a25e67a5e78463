"""The limiters that the machine tries. Amounts are tiny, so that sums often land on a ceiling."""

from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta

from hypothesis import strategies as st

from redislimits import Calendar, FirstUse, Limiter, Price, Rolling, Total, TurnRules
from tests.model.calendars import DAY, HOUR, instant
from tests.model.readings import dollars, public
from tests.model.records import MATCHES, PRICES, Caller, owner_of
from tests.model.thresholds import THRESHOLDS
from tests.model.windows import Window

# Each start is shortly before that zone's clocks change, or before an awkward month's end.
STARTS = [
    ("Europe/Berlin", "2026-10-24T20:00:00Z"),
    ("Europe/Berlin", "2026-10-22T09:00:00Z"),
    ("Europe/Berlin", "2027-03-27T21:30:00Z"),
    ("America/Santiago", "2026-09-05T23:00:00Z"),  # midnight is skipped
    ("America/Havana", "2026-10-31T22:00:00Z"),  # midnight comes twice, on the first of the month
    ("Australia/Lord_Howe", "2026-10-03T10:00:00.001Z"),  # by half an hour
    ("Asia/Kathmandu", "2028-02-27T18:14:59.999Z"),
]
KINDS = ["first_use", "calendar", "rolling", "first_use", "calendar", "rolling", "total"]
SCOPES = ["user", "user", "user", "user", "chat", "service", "org"]
CEILINGS = [
    {"usd": 10},
    {"usd": 20},
    {"tokens": 10},
    {"messages": 3},
    {"usd": 10, "tokens": 20},
    {"usd": 30, "messages": 5},
    {"usd": 20, "tokens": 30, "messages": 8},
]
WIDTHS = [5 * HOUR, HOUR, DAY, 7 * DAY, 90_000, 500]
# Background checkpoints come after a third of a lease in real time: far longer than a machine lives.
LEASES = [HOUR, 5 * HOUR, 3 * DAY]
BILLING_UNITS = ["month", "month", "day", "week", "quarter", "year"]
ANCHORS = [
    date(2026, 1, 31),
    date(2024, 2, 29),
    date(2025, 8, 30),
    date(2031, 9, 6),  # in the future
    datetime.fromisoformat("2026-01-28T02:30:00+01:00"),  # a time that Berlin skips in 2027
    datetime.fromisoformat("2026-10-25T02:30:00.250+01:00"),  # the second of two there
    datetime.fromisoformat("2024-02-29T23:30:00-04:00"),
]


@dataclass(frozen=True)
class Setup:
    windows: list
    start: int
    zone: str
    lease: int
    dedupe: int
    min_remaining: int
    max_concurrent: int | None
    pace: int  # the clock may move on every nth step: a slow one lets windows fill
    announces: bool
    min_output: int = 2
    feed: bool = False

    def windows_on(self, old):
        return [window for window in self.windows if not (old and window.is_new)]

    def is_priced_on(self, old):
        return self.feed or self.is_sized_on(old)

    def is_sized_on(self, old):
        """Whether prompts and output caps are reserved in dollars too."""
        return self.min_remaining > 0 or any("usd" in window.ceilings for window in self.windows_on(old))


def sometimes(one_in):
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def _windows(draw, name, zone, scale):
    kind = draw(st.sampled_from(KINDS))
    shape = {}
    if kind == "calendar":
        shape["unit"] = draw(st.sampled_from(["day", "day", "day", "week", "month"]))
        shape["zone"] = draw(st.sampled_from([zone, zone, zone, "America/New_York"]))
        shape["week_starts_on"] = draw(st.sampled_from([1, 7, 3])) if shape["unit"] == "week" else 1
    elif kind != "total":
        shape["width"] = draw(st.sampled_from(WIDTHS))
    return Window(
        name,
        kind,
        draw(st.sampled_from(SCOPES)),
        {unit: ceiling * scale for unit, ceiling in draw(st.sampled_from(CEILINGS)).items()},
        carry=kind in ("first_use", "calendar") and scale == 1 and not draw(sometimes(4)),
        enforce=not draw(sometimes(10)),
        by_function=draw(st.booleans()),
        is_new=kind != "rolling" and name != "w0" and draw(st.booleans()),
        **shape,
    )


@st.composite
def setups(draw, scales=(1, 1, 1, 1, 10), counts=(1, 2, 3, 3, 4, 6)):
    zone, start = draw(st.sampled_from(STARTS))
    scale, count = draw(st.sampled_from(scales)), draw(st.sampled_from(counts))
    return Setup(
        windows=[draw(_windows(f"w{n}", zone, scale)) for n in range(count)],
        start=instant(datetime.fromisoformat(start)),
        zone=zone,
        lease=draw(st.sampled_from(LEASES)),
        dedupe=draw(st.sampled_from([HOUR, 2 * DAY])),
        min_remaining=draw(st.sampled_from([0, 0, 0, 3])),
        max_concurrent=draw(st.sampled_from([None, None, 1, 2, 3] if scale == 1 else [None, None, None, 4])),
        pace=draw(st.sampled_from([1, 1, 3, 6])),
        announces=draw(sometimes(3)),
    )


@st.composite
def _with_features(draw, window, credit_scope):
    """A `credit_scope` makes it take credits."""
    if draw(sometimes(3)) or (window.kind == "calendar" and draw(st.booleans())):
        anchor = draw(st.sampled_from([None, *ANCHORS, *["function"] * len(ANCHORS)]))
        shape = {"unit": draw(st.sampled_from(BILLING_UNITS)), "width": None, "week_starts_on": 1}
        if anchor == "function":
            window = replace(
                window, kind="calendar", **shape, anchor_by_function=True, carry=False, is_new=False
            )
        else:
            window = replace(window, kind="calendar", **shape, anchor=anchor)
    if credit_scope:
        ceilings = window.ceilings | {"usd": draw(st.sampled_from([10, 4, 0, 20]))}
        plain = {"carry": False, "enforce": True, "is_new": False}
        return replace(window, scope=credit_scope, ceilings=ceilings, credits=True, **plain)
    return replace(window, models=draw(st.sampled_from([*MATCHES, None, None])))


@st.composite
def setups_with_features(draw):
    setup = draw(setups(scales=(3, 1, 10), counts=(3, 1, 2, 4, 6)))
    scope = draw(st.sampled_from(["user", "user", "org", "service", None]))
    return replace(
        setup,
        windows=[
            draw(_with_features(window, scope if n == 0 or draw(sometimes(4)) else None))
            for n, window in enumerate(setup.windows)
        ],
        min_output=draw(st.sampled_from([2, 1, 4])),
        feed=draw(st.booleans()),
    )


def _declared(window, setup, ledger):
    def ceiling(unit):
        if window.by_function:
            return lambda who: public(unit, ledger.function_value(window, unit, who.user))
        return public(unit, window.ceilings[unit])

    def anchor_of(who):
        return ledger.anchors.get(
            (window, owner_of(window.scope, Caller(who.user, who.chat, who.scopes.get("org"))))
        )

    keywords = {unit: ceiling(unit) for unit in window.ceilings}
    keywords |= {"id": window.id, "scope": window.scope}
    keywords |= {"carry_overrun": window.carry, "enforce": window.enforce}
    keywords |= {"credits": window.credits, "models": window.models and list(window.models)}
    if window.kind == "total":
        return Total(**keywords)
    if window.kind == "calendar":
        zone = None if window.zone == setup.zone else window.zone
        anchor = anchor_of if window.anchor_by_function else window.anchor
        return Calendar(window.unit, zone, window.week_starts_on, anchor=anchor, **keywords)
    return (Rolling if window.kind == "rolling" else FirstUse)(
        timedelta(milliseconds=window.width), **keywords
    )


def build_limiter(setup, ledger, url, namespace, clock, old, events):
    """Its ceiling functions and `exempt` look at the model's tables, as an application's look at its own."""
    return Limiter(
        url,
        [_declared(window, setup, ledger) for window in setup.windows_on(old)],
        turn=TurnRules(
            min_remaining_usd=dollars(setup.min_remaining),
            max_concurrent=setup.max_concurrent,
            lease=timedelta(milliseconds=setup.lease),
            overrun="stop",
            min_output_tokens=setup.min_output,
            max_duration=None,
        ),
        time_zone=setup.zone,
        prices={model: Price(input=each[0], output=each[1]) for model, each in PRICES.items()},
        feed_for=timedelta(days=36_500) if setup.feed else None,
        exempt=lambda who: who.user in ledger.exempt,
        dedupe_for=timedelta(milliseconds=setup.dedupe),
        thresholds=THRESHOLDS,
        on_threshold=events.append if setup.announces else None,
        timeout=60,
        namespace=namespace,
        clock=clock,
    )
