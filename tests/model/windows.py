"""One window of one subject, the slow way: every charge is kept, and summed on every read."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import date

from tests.model.calendars import bounds

UNITS = ("usd", "tokens", "messages")
DEBT_UNITS = ("usd", "tokens")
NEVER = math.inf


@dataclass(frozen=True, eq=False)
class Window:
    id: str
    kind: str
    scope: str
    ceilings: dict  # by unit; dollars are micro-USD throughout the model
    width: int | None = None
    unit: str | None = None
    zone: str = "UTC"
    week_starts_on: int = 1
    carry: bool = False
    enforce: bool = True
    by_function: bool = False
    is_new: bool = False  # so that a replica of the last release does not have it
    credits: bool = False
    models: tuple | None = None  # its patterns
    anchor: date | None = None
    anchor_by_function: bool = False

    def total(self, charges, unit):
        """A window that takes credits leaves out what they paid."""
        paid = total(charges, "credit") if self.credits and unit == "usd" else 0
        return total(charges, unit) - paid


@dataclass(eq=False)
class Charge:
    at: int
    usd: int = 0
    tokens: int = 0
    messages: int = 0
    unknown: int = 0
    refunded: bool = False
    credit: int = 0
    payments: list = field(default_factory=list)


def total(charges, unit):
    return sum(getattr(charge, unit) for charge in charges if not charge.refunded)


class RollingMeter:
    def __init__(self, window):
        self.window = window
        self.reset(None)

    def arrive(self, now, ceilings):
        pass

    def in_debt(self, now):
        return False

    def place(self, now):
        return None

    def place_of(self, began, now):
        return None

    def is_current(self, place, now):
        return True

    def covers(self, at, now):
        return at > now - self.window.width

    def _aged(self, unit, now):
        aged = total((each for each in self.charges if each.at <= now - self.window.width), unit)
        return max(aged, self.skipped[unit])

    def skip(self, charge, now):
        """Past spend that is dated within the window, which does not cover it. As much counts as aged out at
        once, so the charges before it may leave late."""
        if charge.at > now - self.window.width:
            for unit in (*DEBT_UNITS, "unknown"):
                self.skipped[unit] = self._aged(unit, now) + getattr(charge, unit)
            self.charges.append(charge)

    def was_reset_since(self, place):
        return False  # it makes no difference to where a turn is booked

    def book(self, charge, place, ceilings, at):
        self.charges.append(charge)

    def refund(self, charge):
        pass

    def reset(self, now):
        self.charges, self.skipped = [], Counter()

    def spent(self, unit, now):
        paid = self.spent("credit", now) if self.window.credits and unit == "usd" else 0
        return max(0, total(self.charges, unit) - self._aged(unit, now)) - paid

    def carried(self, unit, now):
        return 0

    def span(self, now):
        return now - self.window.width, None

    def boundaries(self, now):
        return sorted(
            each.at + self.window.width for each in self.charges if each.at + self.window.width > now
        )

    def fits_at(self, unit, allowed, ceiling, now):
        return next(at for at in self.boundaries(now) if self.spent(unit, at) <= allowed)


@dataclass(eq=False)
class Period:
    start: int | None = None
    end: int | None = None
    charges: list = field(default_factory=list)
    seen: dict = field(default_factory=dict)  # the last ceiling, by unit
    # By unit and in order of arrival: (own spend, carried debt, the ceiling that it met).
    arrivals: dict = field(default_factory=lambda: {unit: [] for unit in DEBT_UNITS})

    def carried(self, unit):
        return sum(debt for _, debt, _ in self.arrivals.get(unit, ()))

    def overrun(self, unit):
        """How much of its own spend went past the ceiling."""

        def past(own, carried, ceiling):
            return max(0, own - max(0, ceiling - carried)) if ceiling else 0

        own = carried = overrun = 0
        for spend, debt, ceiling in self.arrivals[unit]:
            overrun += past(own + spend, carried + debt, ceiling) - past(own, carried, ceiling)
            own, carried, overrun = own + spend, carried + debt, max(0, overrun)
        return overrun

    def unpaid(self, unit, ceiling=None):
        ceiling = self.seen.get(unit, 0) if ceiling is None else ceiling
        return self.overrun(unit) + max(0, self.carried(unit) - ceiling)


class PeriodMeter:
    """A first-use, calendar or total window: every period since the last reset, idle ones too."""

    def __init__(self, window, now, tally):
        self.window, self.tally = window, tally
        self.reset(now)
        self.reset_at = -NEVER

    def reset(self, now):
        self.periods = [Period(*bounds(self.window, now)) if self.window.kind == "calendar" else Period()]
        self.reset_at, self.booked_under = now, {}
        self.ceilings_met = {unit: set() for unit in DEBT_UNITS}

    def current(self, now):
        while (last := self.periods[-1]).end is not None and last.end <= now:
            following = Period(*bounds(self.window, last.end)) if self.window.kind == "calendar" else Period()
            following.seen = dict(last.seen)
            for unit in DEBT_UNITS:
                if debt := last.unpaid(unit):
                    following.arrivals[unit].append((0, debt, None))
                    self.tally["debt carried"] += 1
            self.periods.append(following)
        return last

    def _open(self, period, at):
        if self.window.kind == "first_use" and period.start is None:
            period.start, period.end = at, at + self.window.width

    def arrive(self, now, ceilings):
        period = self.current(now)
        self._open(period, now)
        for unit in DEBT_UNITS:
            if self.window.carry and ceilings.get(unit) is not None:
                period.seen[unit] = ceilings[unit]
                self.ceilings_met[unit].add(ceilings[unit])

    def in_debt(self, now):
        period = self.current(now)
        return any(period.carried(unit) or period.overrun(unit) for unit in DEBT_UNITS)

    def place(self, now):
        return self.current(now)

    def place_of(self, began, now):
        """For a turn that never entered this window."""
        self.current(now)
        if began <= self.reset_at:
            return Period()
        period = next(each for each in self.periods if each.end is None or each.end > began)
        self._open(period, began)
        return period

    def is_current(self, period, now):
        return period is self.current(now)

    def covers(self, at, now):
        start = self.current(now).start
        return at >= self.reset_at and (self.window.kind == "total" or (start is not None and at >= start))

    def was_reset_since(self, period):
        return period not in self.periods

    def book(self, charge, period, ceilings, at):
        if self.was_reset_since(period):
            period = self.periods[0]
            self._open(period, max(at, self.reset_at))
            self.tally["booked across a reset"] += 1
        if period.end is not None and period.end <= at:
            self.tally["booked to an ended period"] += 1
        period.charges.append(charge)
        self.booked_under[charge] = period, ceilings
        self._accrue(period, charge, ceilings, 1)

    def refund(self, charge):
        if charge in self.booked_under:
            period, ceilings = self.booked_under[charge]
            self._accrue(period, charge, ceilings, -1)

    def _accrue(self, period, charge, ceilings, sign):
        if not (self.window.carry and self.window.enforce):
            return
        for unit in DEBT_UNITS:
            later = self.periods[self.periods.index(period) :]
            spend, debt, ceiling = sign * getattr(charge, unit), 0, ceilings.get(unit)
            self.ceilings_met[unit].add(ceiling)
            for each in later if ceiling is not None else ():
                each.seen.setdefault(unit, ceiling)  # a reset made it forget
            for each in later:
                before = each.unpaid(unit)
                each.arrivals[unit].append((spend, debt, each.seen.get(unit) if debt else ceiling))
                self.tally["debt changed late"] += debt != 0
                spend, debt = 0, each.unpaid(unit) - before
                if not debt:
                    break

    def spent(self, unit, now):
        return self.window.total(self.current(now).charges, unit) + self.carried(unit, now)

    def carried(self, unit, now):
        carried = self.current(now).carried(unit)
        if len(met := self.ceilings_met.get(unit, ())) == 1 and self.window.enforce and (ceiling := min(met)):
            # Under one ceiling, the order of arrival must not matter at all.
            debt = 0
            for period in self.periods[:-1]:
                debt = max(0, debt + total(period.charges, unit) - ceiling)
            assert carried == debt, "the model disagrees with itself"
        return carried

    def span(self, now):
        return self.current(now).start, self.current(now).end

    def boundaries(self, now):
        return [] if self.current(now).end is None else [self.current(now).end]

    def fits_at(self, unit, allowed, ceiling, now):
        period = self.current(now)
        if self.window.kind == "total":
            return NEVER
        if self.window.kind == "first_use":
            return period.end or now + self.window.width
        at, debt = period.end, period.unpaid(unit, ceiling) if unit in DEBT_UNITS else 0
        while debt > allowed:
            at, debt = bounds(self.window, at)[1], debt - ceiling
        return at


class AnchoredMeter:
    """A calendar window whose anchor can change. A turn's place in it is just the time at which it began."""

    def __init__(self, window, ledger, owner):
        self.window, self.ledger, self.owner = window, ledger, owner
        self.stored, self.reset_at = Period(-NEVER), -NEVER

    def _bounds(self, now):
        return bounds(self.window, now, self.ledger.anchors_seen.get((self.window, self.owner)))

    def current(self, now):
        start, _ = self._bounds(now)
        return self.stored if self.stored.start >= start else Period(start)

    def arrive(self, now, ceilings):
        self.stored = self.current(now)

    def in_debt(self, now):
        return False

    def place(self, now):
        return now

    def place_of(self, began, now):
        return began

    def is_current(self, began, now):
        return max(began, self.reset_at) >= self.current(now).start

    def covers(self, at, now):
        return at >= max(self.current(now).start, self.reset_at)

    def was_reset_since(self, began):
        return began <= self.reset_at

    def book(self, charge, began, ceilings, at):
        if self.is_current(began, self.ledger.now):
            self.arrive(self.ledger.now, ceilings)
        if max(began, self.reset_at) >= self.stored.start:
            self.stored.charges.append(charge)

    def refund(self, charge):
        pass

    def reset(self, now):
        self.stored, self.reset_at = Period(self.current(now).start), now

    def spent(self, unit, now):
        return self.window.total(self.current(now).charges, unit)

    def carried(self, unit, now):
        return 0

    def span(self, now):
        return self.current(now).start, self._bounds(now)[1]

    def boundaries(self, now):
        return [self._bounds(now)[1]]

    def fits_at(self, unit, allowed, ceiling, now):
        return self._bounds(now)[1]
