"""What a limiter must answer, written to be obviously right and not to be fast."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.model.calendars import DAY, SECOND
from tests.model.windows import NEVER, Charge, PeriodMeter, RollingMeter

LAPSES_PER_CALL = 20
LAPSE_REMEMBERED = 7 * DAY
JOURNAL_FOR = 90 * DAY


class Caller(NamedTuple):
    user: str | None
    chat: str | None
    org: str | None
    old: bool = False  # served by a replica of the last release, as in a rolling deploy


def owner_of(scope, caller):
    if scope in ("chat", "org") and getattr(caller, scope) is None:
        return None
    return scope, *{"user": caller[:1], "chat": caller[:2], "org": (caller.org,), "service": ()}[scope]


class Request(NamedTuple):
    usd: int = 0
    tokens: int = 0
    message: bool = True
    check: bool = True


class Spend(NamedTuple):
    usd: int = 0
    tokens: int = 0
    unknown: bool = False

    def plus(self, other):
        return Spend(self.usd + other.usd, self.tokens + other.tokens, self.unknown or other.unknown)


class Obstacle(NamedTuple):
    """One ceiling that a request does not fit under. `until` is now if only holds are in the way."""

    window: object
    unit: str
    reason: str
    until: float


class Refusal(NamedTuple):
    reason: str
    until: float
    culprits: list  # the obstacles that tie for the longest wait


@dataclass(eq=False)
class Turn:
    id: str
    caller: Caller
    request: Request
    plan: dict
    places: dict = field(default_factory=dict)
    ceilings: dict = field(default_factory=dict)
    messages: dict = field(default_factory=dict)


@dataclass(eq=False)
class Hold:
    turn: Turn
    due: int
    usd: int
    tokens: int
    estimate: Spend | None
    lapsed: bool = False
    billed: list = field(default_factory=list)


@dataclass(eq=False)
class Subject:
    meters: dict
    holds: dict = field(default_factory=dict)
    newest: int = 0
    journal: list = field(default_factory=list)

    def meters_of(self, turn):
        return [(window, meter) for window, meter in self.meters.items() if window in turn.places]

    def limits_messages(self, turn):
        """If so, the message is taken at admission. If not, it is counted when the turn settles."""
        return any("messages" in window.ceilings for window, _ in self.meters_of(turn))

    def live(self):
        return [hold for hold in self.holds.values() if not hold.lapsed]

    def held(self, unit):
        return 0 if unit == "messages" else sum(getattr(hold, unit) for hold in self.live())


class Ledger:
    def __init__(self, setup, tally):
        self.setup, self.tally, self.now = setup, tally, setup.start
        self.subjects, self.receipts = {}, {}
        self.by_function, self.personal = {}, {}
        self.exempt, self.blocked = set(), set()

    def subject(self, scope, caller):
        owner = owner_of(scope, caller)
        if owner and owner not in self.subjects:
            meters = {
                window: RollingMeter(window)
                if window.kind == "rolling"
                else PeriodMeter(window, self.now, self.tally)
                for window in self.setup.windows
                if window.scope == scope
            }
            self.subjects[owner] = Subject(meters)
        return self.subjects.get(owner)

    def subjects_of(self, caller):
        scopes = dict.fromkeys(["user", *(window.scope for window in self.setup.windows_on(caller.old))])
        return [subject for scope in scopes if (subject := self.subject(scope, caller))]

    def windows_of(self, caller):
        pairs = ((window, self.subject(window.scope, caller)) for window in self.setup.windows_on(caller.old))
        return [(window, subject, subject.meters[window]) for window, subject in pairs if subject]

    def function_value(self, window, unit, user):
        return self.by_function.get((window.id, unit, user), window.ceilings[unit])

    def plan(self, user):
        """What the application's functions say now. It is empty for someone exempt."""
        if user in self.exempt:
            return {}
        return {
            window: {unit: self.function_value(window, unit, user) for unit in window.ceilings}
            for window in self.setup.windows
        }

    def ceilings(self, window, user, plan):
        limits = plan.get(window, {})
        return {unit: self.personal.get((window.id, unit, user), limit) for unit, limit in limits.items()}

    def _book(self, subject, turn, spend, at):
        if any(spend):
            subject.newest = max(subject.newest, at)
        charge = Charge(subject.newest, spend.usd, spend.tokens, 0, spend.unknown)
        for window, meter in subject.meters_of(turn):
            meter.book(charge, turn.places[window], turn.ceilings[window], at)
        subject.journal.append((at, turn.id, turn.caller.chat, spend.usd, spend.tokens))
        return charge

    def _book_the_rest(self, subject, hold, spend, at):
        if hold.billed:
            usd = max(0, spend.usd - sum(each.usd for each in hold.billed))
            tokens = max(0, spend.tokens - sum(each.tokens for each in hold.billed))
            is_news = usd or tokens or not any(each.unknown for each in hold.billed)
            spend = Spend(usd, tokens, bool(spend.unknown and is_news))
            if not any(spend):
                return
        hold.billed.append(self._book(subject, hold.turn, spend, at))

    def _refund(self, subject, charge):
        charge.refunded = True
        for meter in subject.meters.values():
            meter.refund(charge)

    def touch(self, subjects, by=None):
        """Book lapsed holds. A turn that gets to its own first is spared its estimate."""
        for subject in subjects:
            due = [hold for hold in subject.holds.values() if hold.due <= self.now]
            self.tally["more lapses than one call books"] += len(due) > LAPSES_PER_CALL
            for hold in sorted(due, key=lambda hold: (hold.due, hold.turn.id))[:LAPSES_PER_CALL]:
                if hold.turn is by:
                    continue
                if hold.lapsed:
                    del subject.holds[hold.turn]
                    continue
                self.tally["lease lapsed"] += 1
                self.tally["lease lapsed that very millisecond"] += hold.due == self.now
                if hold.estimate:
                    self._book_the_rest(subject, hold, hold.estimate, hold.due)
                hold.lapsed, hold.due = True, self.now + LAPSE_REMEMBERED

    def obstacles(self, window, subject, ceilings, request, count_holds):
        meter = subject.meters[window]
        needs = {"usd": max(request.usd, self.setup.min_remaining), "tokens": request.tokens, "messages": 1}
        for unit, ceiling in ceilings.items():
            if ceiling is None or not window.enforce or (unit == "messages" and not request.message):
                continue
            spent, held = meter.spent(unit, self.now), subject.held(unit) if count_holds else 0
            if spent >= ceiling or ceiling - spent < needs[unit]:
                allowed = min(ceiling - 1, ceiling - needs[unit])
                until = NEVER if allowed < 0 else meter.fits_at(unit, allowed, ceiling, self.now)
                yield Obstacle(window, unit, "exhausted" if spent >= ceiling else "reserve", until)
            elif spent + held >= ceiling or ceiling - spent - held < needs[unit]:
                yield Obstacle(window, unit, "reserve", self.now)

    def _refusal(self, caller, request, plan):
        if caller.user in self.blocked:
            return Refusal("blocked", NEVER, [])
        found = [
            obstacle
            for window, subject, _ in self.windows_of(caller)
            for obstacle in self.obstacles(
                window, subject, self.ceilings(window, caller.user, plan), request, count_holds=True
            )
        ]
        if found:
            until = max(each.until for each in found)
            return Refusal(
                "exhausted" if any(each.reason == "exhausted" for each in found) else "reserve",
                self.now + SECOND if until == self.now else until,
                [each for each in found if each.until == until],
            )
        running = sum(hold.turn.request.check for hold in self.subject("user", caller).live())
        if self.setup.max_concurrent and running >= self.setup.max_concurrent:
            return Refusal("concurrency", self.now + SECOND, [])
        return None

    def decide(self, caller, request):
        """The refusal, or None if `admit` may follow."""
        self.touch(self.subjects_of(caller))
        plan = self.plan(caller.user)
        refusal = self._refusal(caller, request, plan) if request.check else None
        for window, _, meter in self.windows_of(caller) if refusal else ():
            if meter.in_debt(self.now):
                self.tally["a refusal opened a window"] += meter.span(self.now)[0] is None
                meter.arrive(self.now, self.ceilings(window, caller.user, plan))
        return refusal

    def dollars_left(self, caller):
        plan = self.plan(caller.user)
        return min(
            (
                max(0, ceiling - meter.spent("usd", self.now) - subject.held("usd"))
                for window, subject, meter in self.windows_of(caller)
                if window.enforce
                and (ceiling := self.ceilings(window, caller.user, plan).get("usd")) is not None
            ),
            default=None,
        )

    def _arrive(self, turn_id, caller, request):
        turn = Turn(turn_id, caller, request, self.plan(caller.user))
        for window, _, meter in self.windows_of(caller):
            turn.ceilings[window] = self.ceilings(window, caller.user, turn.plan)
            meter.arrive(self.now, turn.ceilings[window])
            turn.places[window] = meter.place(self.now)
        return turn

    def admit(self, turn_id, caller, request, estimate):
        turn = self._arrive(turn_id, caller, request)
        for subject in self.subjects_of(caller):
            subject.holds[turn] = Hold(
                turn, self.now + self.setup.lease, request.usd, request.tokens, estimate
            )
            if subject.limits_messages(turn):
                self._count_message(subject, turn)
        return turn

    def _count_message(self, subject, turn):
        if turn.request.message and turn.request.check:
            subject.newest, turn.messages[subject] = self.now, Charge(self.now, messages=1)
            for window, meter in subject.meters_of(turn):
                meter.book(turn.messages[subject], turn.places[window], turn.ceilings[window], self.now)

    def checkpoint(self, turn, spend):
        self.touch(self.subjects_of(turn.caller), by=turn)
        for subject in self.subjects_of(turn.caller):
            if hold := subject.holds.get(turn):
                self.tally["hold revived"] += hold.lapsed
                hold.lapsed, hold.due, hold.estimate = False, self.now + self.setup.lease, spend
                for unit in ("usd", "tokens"):
                    wanted = max(getattr(spend or Spend(), unit), getattr(turn.request, unit))
                    setattr(hold, unit, max(0, wanted - sum(getattr(each, unit) for each in hold.billed)))

    def settle(self, turn, spend, cancel=False):
        """`spend` is None where there is nothing to charge."""
        self.touch(self.subjects_of(turn.caller), by=turn)
        for subject in self.subjects_of(turn.caller):
            hold = subject.holds.pop(turn, None)
            self.tally["settled after its estimate was billed"] += bool(hold and hold.billed and spend)
            self.tally["settled after its hold was forgotten"] += not hold
            if cancel and hold:
                self._return_message(subject, turn)
            if not cancel and not subject.limits_messages(turn):
                self._count_message(subject, turn)
            if spend and hold:
                self._book_the_rest(subject, hold, spend, self.now)
            elif spend:
                self._book(subject, turn, spend, self.now)
            elif cancel and hold:
                for charge in hold.billed:
                    self.tally["estimate refunded"] += 1
                    self._refund(subject, charge)
                    subject.journal.append((self.now, turn.id, turn.caller.chat, -charge.usd, -charge.tokens))

    def _return_message(self, subject, turn):
        for window, meter in subject.meters_of(turn):
            place = turn.places[window] or meter
            place.charges = [charge for charge in place.charges if charge is not turn.messages.get(subject)]

    def charge(self, caller, spend, charge_id):
        self.touch(self.subjects_of(caller))
        if charge_id and self.now < self.receipts.get((caller.user, charge_id), 0):
            self.tally["charge repeated"] += 1
            return None
        self.receipts[caller.user, charge_id] = self.now + self.setup.dedupe
        turn = self._arrive(charge_id, caller, Request())
        for subject in self.subjects_of(caller):
            self._book(subject, turn, spend, self.now)
        return turn

    def reset(self, window, caller):
        subject = self.subject(window.scope, caller)
        self.touch([subject])
        subject.meters[window].reset(self.now)

    def journal(self, user):
        """Dollars and tokens by time and chat."""
        sums = defaultdict(Counter)
        for at, _, chat, usd, tokens in self.subject("user", Caller(user, None, None)).journal:
            if at > self.now - JOURNAL_FOR:
                sums[at, chat].update(usd=usd, tokens=tokens)
        return sums

    def boundaries(self):
        """The coming instants at which some answer changes."""
        subjects = self.subjects.values()
        by_kind = {
            "window": [
                at for each in subjects for meter in each.meters.values() for at in meter.boundaries(self.now)
            ],
            "lease": [hold.due for each in subjects for hold in each.live()],
            "lapse": [hold.due for each in subjects for hold in each.holds.values() if hold.lapsed],
            "receipt": [at for (_, charge_id), at in self.receipts.items() if charge_id],
        }
        return {kind: sorted({at for at in times if at > self.now}) for kind, times in by_kind.items()}
