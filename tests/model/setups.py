"""The limiters that the machine tries. Amounts are tiny, so that sums often land on a ceiling."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from hypothesis import strategies as st

from redislimits import Calendar, FirstUse, Limiter, Rolling, Total, TurnRules
from tests.conftest import PRICES
from tests.model.calendars import DAY, HOUR, instant
from tests.model.readings import dollars, public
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
    ordinary: bool  # no debt, roomy ceilings and few incidents, so that most turns take the Lua's shortcut
    announces: bool

    def windows_on(self, old):
        return [window for window in self.windows if not (old and window.is_new)]

    def is_priced_on(self, old):
        return self.min_remaining > 0 or any("usd" in window.ceilings for window in self.windows_on(old))


def sometimes(one_in):
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def _windows(draw, name, zone, ordinary):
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
        {
            unit: ceiling * (10 if ordinary else 1)
            for unit, ceiling in draw(st.sampled_from(CEILINGS)).items()
        },
        carry=kind in ("first_use", "calendar") and not ordinary and not draw(sometimes(4)),
        enforce=not draw(sometimes(10)),
        by_function=draw(st.booleans()),
        is_new=kind != "rolling" and name != "w0" and draw(st.booleans()),
        **shape,
    )


@st.composite
def setups(draw, ordinary=False):
    zone, start = draw(st.sampled_from(STARTS))
    ordinary = ordinary or draw(st.sampled_from([False, True, False, True, False]))
    return Setup(
        windows=[
            draw(_windows(f"w{n}", zone, ordinary)) for n in range(draw(st.sampled_from([1, 2, 3, 3, 4, 6])))
        ],
        start=instant(datetime.fromisoformat(start)),
        zone=zone,
        lease=LEASES[0] if ordinary else draw(st.sampled_from(LEASES)),
        dedupe=draw(st.sampled_from([HOUR, 2 * DAY])),
        min_remaining=draw(st.sampled_from([0, 0, 0, 3])),
        max_concurrent=draw(st.sampled_from([None, None, 4, 6] if ordinary else [None, None, 1, 2, 3])),
        pace=draw(st.sampled_from([2, 6, 12] if ordinary else [1, 1, 3, 6])),
        ordinary=ordinary,
        announces=draw(sometimes(3)),
    )


def _declared(window, setup, ledger):
    def ceiling(unit):
        if window.by_function:
            return lambda who: public(unit, ledger.function_value(window, unit, who.user))
        return public(unit, window.ceilings[unit])

    keywords = {unit: ceiling(unit) for unit in window.ceilings}
    keywords |= {"id": window.id, "scope": window.scope}
    keywords |= {"carry_overrun": window.carry, "enforce": window.enforce}
    if window.kind == "total":
        return Total(**keywords)
    if window.kind == "calendar":
        zone = None if window.zone == setup.zone else window.zone
        return Calendar(window.unit, zone, window.week_starts_on, **keywords)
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
        ),
        time_zone=setup.zone,
        prices=PRICES,
        exempt=lambda who: who.user in ledger.exempt,
        dedupe_for=timedelta(milliseconds=setup.dedupe),
        thresholds=THRESHOLDS,
        on_threshold=events.append if setup.announces else None,
        timeout=60,
        namespace=namespace,
        clock=clock,
    )
