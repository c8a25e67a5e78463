"""Drives a limiter and the model side by side.

A step moves the clock, makes a call, and reads. The call comes first so that it, and not only a read,
meets lapsed leases and ended periods. Draws never depend on the state, so that turns' random ids
cannot change what a seed generates.
"""

import contextlib
import itertools
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from redislimits import LimitExceeded, Usage
from tests.model.calendars import DAY, HOUR, MINUTE, bounds, instant
from tests.model.keyspace import Keyspace
from tests.model.ledger import LAPSES_PER_CALL, Caller, Ledger, Request, Spend, Turn
from tests.model.readings import check_refusal, check_spending, dollars, public
from tests.model.setups import build_limiter, setups, sometimes
from tests.model.thresholds import Thresholds
from tests.model.windows import DEBT_UNITS, NEVER

ANNA = Caller("anna", "c1", "acme")
CALLERS = [ANNA, Caller("anna", "c2", "acme"), Caller("anna", None, "umbrella")]
CALLERS += [Caller("ben", "c1", "acme"), Caller(None, "c1", None)]
ON_OLD_REPLICAS = [ANNA._replace(old=True)] * 3 + [Caller("ben", "c1", "acme", old=True)]
BYTES_PER_TOKEN = 4
OLDEST_TURN = 60 * DAY  # then its replica is taken for dead

STAY = ("by", 0, 0)
MOVES = [STAY] * 40 + [("by", span, 0) for span in (1, 499, MINUTE, HOUR, 3 * HOUR, 7 * HOUR, 20 * HOUR)]
MOVES += [("by", days * DAY, 0) for days in (1, 2, 3, 8, 40)]
MOVES += [("window", nth, off) for nth in (0, 0, 1, 2) for off in (0, 0, -1, 1)]
MOVES += [("lease", nth, off) for nth in (0, 1) for off in (0, 0, -1, 1)]
MOVES += [(kind, 0, off) for kind in ("lapse", "receipt") for off in (0, -1)]

moves = st.sampled_from(MOVES)
callers = st.sampled_from([ANNA] * 12 + CALLERS + ON_OLD_REPLICAS)
picks = st.sampled_from(range(12))
amounts = st.sampled_from([1, 0, 2, 3, 4, 5, 5, 7, 9, 10, 11, 15, 20, 25, 45])
reservations = st.sampled_from([0, 0, 0, 0, 0, 1, 2, 3, 5, 10, 11])
ceilings = st.sampled_from([5, None, 0, 1, 4, 10, 15, 20, 40, 2**53 - 1])
requests = st.builds(Request, reservations, reservations, sometimes(5).map(lambda no: not no), st.just(True))
prompts = st.sampled_from([0, 0, 1, 3, 6, 12, 25])
uses = st.tuples(st.sampled_from(["priced"] * 4 + ["flat", "both", "unpriced"]), amounts)


@dataclass
class Running:
    real: object
    turn: Turn
    began: int
    estimate: Spend | None
    recorded: Spend | None = None


class LimiterMachine(RuleBasedStateMachine):
    def __init__(self, servers, tally):
        super().__init__()
        self.servers, self.tally, self.limiters = servers, tally, []
        self.clustered, self.between_steps = len(servers) > 1, False

    @initialize(setup=setups())
    def start(self, setup):
        self.setup, self.model, self.running = setup, Ledger(setup, self.tally), []
        self.steps, self.thresholds = itertools.count(), Thresholds(self.model)
        names = [f"m{uuid.uuid4().hex[:10]}" for _ in range(2)]
        self.keys, self.copied_keys = (Keyspace(self.servers, name) for name in names)
        clocks = (lambda: self.model.now / 1000), (lambda: self.future / 1000)
        self.replicas, self.copies = (
            [
                build_limiter(setup, self.model, self.servers[0].url, name, clock, old, events)
                for old in (False, True)
            ]
            for name, clock, events in zip(names, clocks, (self.thresholds.events, []), strict=True)
        )
        self.limiters = self.replicas + self.copies

    def teardown(self):
        for limiter in self.limiters:
            limiter.close()
        if self.limiters:
            self.keys.clear()
            self.copied_keys.clear()
        if self.between_steps and self.setup.announces:  # a step that failed must not be hidden by this
            self.thresholds.audit()

    @invariant()
    def step_is_over(self):
        self.between_steps = True

    @contextlib.contextmanager
    def watching_for_the_shortcut(self, call):
        """Only the general path reads a whole hash."""

        def hashes_read():
            if self.setup.ordinary and not self.clustered:
                return self.servers[0].client.info("commandstats").get("cmdstat_hgetall", {}).get("calls", 0)
            return None

        before = hashes_read()
        yield
        if before is not None and before == hashes_read():
            self.tally[f"shortcut: {call}"] += 1

    def ids(self, caller):
        has_orgs = any(window.scope == "org" for window in self.setup.windows_on(caller.old))
        return {"user": caller.user, "chat": caller.chat, "scopes": {"org": caller.org} if has_orgs else None}

    def step(self, move, paced=True):
        self.tally["steps"] += 1
        self.between_steps = False
        waits = next(self.steps) % self.setup.pace and not (self.setup.ordinary and move[0] == "lease")
        kind, amount, offset = STAY if waits and paced else move
        before = self.model.now
        if kind == "by":
            self.model.now += amount
        elif coming := self.model.boundaries()[kind]:
            self.model.now = coming[amount % len(coming)] + offset
            self.tally[f"clock: {offset:+} ms from the end of a {kind}"] += 1
        if self.model.now - before > MINUTE:
            self.keys.age(self.model.now - before)
        self.running = [each for each in self.running if self.may_come_back(each)]

    def may_come_back(self, running):
        """The ledger cannot tell the debt of a turn that it has forgotten, nor whether it crossed a reset."""
        turn, model = running.turn, self.model
        return running.began > model.now - OLDEST_TURN and not any(
            turn not in subject.holds and (window.carry or meter.was_reset_since(turn.places[window]))
            for window, subject, meter in model.windows_of(turn.caller)
        )

    def read(self, caller):
        self.tally["read: on a replica with fewer windows"] += (
            self.setup.windows_on(caller.old) != self.setup.windows
        )
        self.model.touch(self.model.subjects_of(caller))
        check_spending(self.model, caller, self.replicas[caller.old].spending(**self.ids(caller)))
        for window in self.setup.windows:
            if window.unit == "day":
                start, end = bounds(window, self.model.now)
                self.tally["read: a day that is not 24 hours long"] += end - start != DAY

    def use(self, caller, use):
        """The arguments of `record` or `charge`, and what they should cost."""
        how, amount = use
        if how == "unpriced" and self.setup.ordinary and amount != 1:
            how = "priced"
        priced = self.setup.is_priced_on(caller.old)
        if how == "flat":
            return {"usd": dollars(amount)}, Spend(amount)
        if how == "both":
            return {"usage": Usage(2), "usd": dollars(amount), "kind": "tool"}, Spend(amount, 2)
        if how == "unpriced":
            unknown = priced and amount > 0  # a reported zero is zero
            return {"usage": Usage(amount), "model": "nobody-prices-this"}, Spend(0, amount, unknown)
        return {"usage": Usage(amount), "model": "m"}, Spend(amount * priced, amount)

    def ask(self, limiter, caller, request, **more):
        try:
            return limiter.begin(
                **self.ids(caller),
                reserve_usd=dollars(request.usd),
                reserve_tokens=request.tokens,
                message=request.message,
                check=request.check,
                **more,
            )
        except LimitExceeded as refusal:
            return refusal

    def try_to_begin(self, caller, request, prompt=0, model="m"):
        if self.clustered:
            prompt = 0  # there, a prompt sets off a checkpoint in the background at once
        expected = self.model.decide(caller, request)
        with self.watching_for_the_shortcut("admitted"):
            real = self.ask(
                self.replicas[caller.old], caller, request, model=model, prompt="x" * BYTES_PER_TOKEN * prompt
            )
        assert isinstance(real, LimitExceeded) == bool(expected), f"got {real!r}, expected {expected}"
        self.tally[f"refused: {expected.reason}" if expected else "admitted"] += 1
        if expected:
            check_refusal(self.model, expected, real)
            if expected.until != NEVER:
                self.check_the_wait(caller, request, expected)
            return None
        assert real.remaining_usd == (dollars(self.model.dollars_left(caller)) if request.check else None)
        assert real.cost_unknown == any(
            "usd" in window.ceilings and meter.spent("unknown", self.model.now)
            for window, _, meter in self.model.windows_of(caller)
        )
        priced = self.setup.is_priced_on(caller.old)
        estimate = Spend(prompt * bool(priced and model), prompt, priced and not model) if prompt else None
        turn = self.model.admit(real.id, caller, request, estimate)
        self.thresholds.wrote(turn)
        self.running.append(Running(real, turn, self.model.now, estimate))
        return self.running[-1]

    def check_the_wait(self, caller, request, refusal):
        """Live through the wait in a copy of the ledger, so that the run itself stays where it is."""
        now = self.model.now
        if all(each.until == now for each in refusal.culprits):
            self.tally["wait: only for other turns"] += 1
            return
        self.keys.copy_to(self.copied_keys)
        self.future = refusal.until - 1
        assert isinstance(self.ask(self.copies[caller.old], caller, request), LimitExceeded), (
            "admitted 1 ms early"
        )
        self.tally["wait: refused 1 ms before its end"] += 1

        holds = [hold for subject in self.model.subjects_of(caller) for hold in subject.holds.values()]
        live = [hold for hold in holds if not hold.lapsed]
        if len(holds) > LAPSES_PER_CALL or any(hold.estimate or hold.due > refusal.until for hold in live):
            return
        for window, _, meter in self.model.windows_of(caller):
            if window.kind == "first_use" and any(meter.current(now).unpaid(unit) for unit in DEBT_UNITS):
                return
        self.future = refusal.until
        turn = self.ask(self.copies[caller.old], caller, request)
        assert not isinstance(turn, LimitExceeded), f"still refused when the wait ended: {turn!r}"
        turn.cancel()
        self.tally["wait: admitted at its end"] += 1

    def pick(self, nth):
        if not self.running:
            return self.try_to_begin(ANNA, Request(check=False), prompt=nth)
        return self.running[nth % len(self.running)]

    def pick_window(self, caller, nth):
        windows = self.setup.windows_on(caller.old)
        return windows[nth % len(windows)]

    def record(self, running, use):
        keywords, spend = self.use(running.turn.caller, use)
        running.real.record(**keywords)
        running.recorded = spend.plus(running.recorded or Spend())

    def finish(self, running, how):
        self.running.remove(running)
        turn, spend, estimate = running.turn, running.recorded, running.estimate
        if how == "fail":
            spend = spend or estimate
        elif how != "cancel" and not spend:
            usd = max(turn.request.usd, estimate.usd if estimate else 0)
            tokens = max(turn.request.tokens, estimate.tokens if estimate else 0)
            spend = Spend(usd, tokens, self.setup.is_priced_on(turn.caller.old) and not usd)
        with self.watching_for_the_shortcut(f"turn ended: {how}"):
            if how in ("leave", "fail"):
                running.real.__exit__(
                    *((RuntimeError, RuntimeError(), None) if how == "fail" else (None,) * 3)
                )
            else:
                spending = getattr(running.real, how)()
        self.model.settle(turn, spend, cancel=how == "cancel")
        self.thresholds.wrote(turn)
        if how in ("leave", "fail"):  # a block's end reads nothing, so a later settle does
            spending = running.real.settle()
            self.model.touch(self.model.subjects_of(turn.caller))
        self.tally[f"turn ended: {how}"] += 1
        check_spending(self.model, turn.caller, spending, turn.plan)

    def business_as_usual(self, caller, nth):
        """Where turns are to be ordinary, one follows each operator's call, which the shortcut must heed."""
        if self.setup.ordinary and (running := self.try_to_begin(caller, Request(nth % 4))):
            self.record(running, ("priced", nth))
            if nth % 3:  # the others stay open, for their leases to lapse
                self.finish(running, "leave" if nth % 2 else "settle")
        self.read(caller)

    @rule(move=moves, caller=callers, request=requests, prompt=prompts, nameless=sometimes(8))
    def begin(self, move, caller, request, prompt, nameless):
        self.step(move)
        self.try_to_begin(caller, request, prompt, None if nameless else "m")
        self.read(caller)

    @rule(move=moves, caller=callers, reserve=reservations, prompt=prompts)
    def begin_unchecked(self, move, caller, reserve, prompt):
        self.step(move)
        self.try_to_begin(caller, Request(reserve, check=False), prompt)
        self.read(caller)

    @rule(move=moves, caller=callers, request=requests, use=uses, how=st.sampled_from(["settle", "leave"]))
    def whole_turn(self, move, caller, request, use, how):
        for move_first in (move, STAY, STAY) if self.setup.ordinary else (move,):
            self.step(move_first)
            if running := self.try_to_begin(caller, request):
                self.record(running, use)
                self.finish(running, how)
            self.read(caller)

    @rule(move=moves, caller=callers, nth=picks, really=sometimes(2), cancel=st.booleans())
    def outlive_a_lease(self, move, caller, nth, really, cancel):
        self.step(STAY)
        running = self.try_to_begin(caller, Request(nth % 3, check=False), prompt=2 * nth + 1)
        if really:
            self.step(("by", self.setup.lease, 0), paced=False)
        self.business_as_usual(caller, nth)
        self.step(move)
        if cancel and running in self.running:
            self.finish(running, "cancel")
        self.read(caller)

    @rule(move=moves, nth=picks, use=st.none() | uses)
    def checkpoint(self, move, nth, use):
        running = self.pick(nth)
        self.step(move)
        if running in self.running:
            if use:
                self.record(running, use)
            running.real.checkpoint()
            self.model.checkpoint(running.turn, running.recorded or running.estimate)
        self.read(running.turn.caller)

    @rule(move=moves, nth=picks, use=uses, how=st.sampled_from(["settle", "leave"] * 2 + ["cancel", "fail"]))
    def record_and_end(self, move, nth, use, how):
        running = self.pick(nth)
        self.step(move)
        if running in self.running:
            self.record(running, use)
            self.finish(running, how)
        self.read(running.turn.caller)

    @rule(
        move=moves, nth=picks, how=st.sampled_from(["cancel", "cancel", "cancel", "settle", "leave", "fail"])
    )
    def end(self, move, nth, how):
        running = self.pick(nth)
        self.step(move)
        if running in self.running:
            if self.setup.ordinary and nth > 2:  # or unknown costs and returned messages would be the rule
                self.record(running, ("priced", nth))
                how = "leave"
            self.finish(running, how)
        self.read(running.turn.caller)

    @rule(move=moves, caller=callers, use=uses, charge_id=st.sampled_from([None, "a", "a", "b"]))
    def charge(self, move, caller, use, charge_id):
        self.step(move)
        if charge_id and self.clustered:
            # Each slot keeps its own receipts, so a repeat must go to the same ones.
            charge_id += f"-{caller.org}-{caller.old}"
        keywords, spend = self.use(caller, use)
        spending = self.replicas[caller.old].charge(**keywords, **self.ids(caller), id=charge_id)
        if turn := self.model.charge(caller, spend, charge_id):
            self.thresholds.wrote(turn)
        check_spending(self.model, caller, spending)
        self.read(caller)

    @rule(move=moves, caller=callers, nth=picks, really=st.booleans())
    def reset(self, move, caller, nth, really):
        self.step(move)
        window = self.pick_window(caller, nth)
        if really and (nth < 6 or not self.setup.ordinary) and self.model.subject(window.scope, caller):
            self.replicas[caller.old].reset_window(window.id, **self.ids(caller))
            self.model.reset(window, caller)
            self.thresholds.reset(window, caller)
            self.tally["reset"] += 1
        self.business_as_usual(caller, nth)

    @rule(move=moves, caller=callers, nth=picks, which=picks, ceiling=ceilings, back=sometimes(3))
    def change_a_ceiling(self, move, caller, nth, which, ceiling, back):
        self.step(move)
        window = self.pick_window(caller, nth)
        unit = list(window.ceilings)[which % len(window.ceilings)]
        key = window.id, unit, caller.user
        personal = which == 11 if self.setup.ordinary else which >= 6 or not window.by_function
        if personal and window.scope in ("user", "chat"):
            limit = "default" if back else public(unit, ceiling)
            self.replicas[caller.old].set_user_settings(caller.user, limits={window.id: {unit: limit}})
            self.model.personal[key] = ceiling
            if back:
                del self.model.personal[key]
            self.tally["ceiling: personal"] += 1
        elif window.by_function:
            self.model.by_function[key] = window.ceilings[unit] if back else ceiling
            self.tally["ceiling: by function"] += 1
        self.business_as_usual(caller, nth)

    @rule(move=moves, caller=callers, blocked=sometimes(6), exempt=sometimes(6))
    def block_or_exempt(self, move, caller, blocked, exempt):
        self.step(move)
        blocked = blocked and (exempt or not self.setup.ordinary)
        assert self.replicas[caller.old].set_user_settings(caller.user, blocked=blocked).blocked == blocked
        for group, member in (self.model.blocked, blocked), (self.model.exempt, exempt):
            (group.add if member else group.discard)(caller.user)
        self.business_as_usual(caller, 3)

    @rule(move=moves, crowd=sometimes(25))
    def audit(self, move, crowd):
        self.step(move)
        if crowd and not self.clustered:  # there, a refusal is several calls, and each books a batch
            for _ in range(LAPSES_PER_CALL + 3):
                self.running.remove(self.try_to_begin(ANNA, Request(1, check=False), prompt=1))
        for caller in CALLERS:
            self.read(caller)
        for user in dict.fromkeys(caller.user for caller in CALLERS):
            journal = defaultdict(Counter)
            for entry in self.replicas[0].history(user, limit=None):
                journal[instant(entry.at), entry.chat].update(usd=entry.usd * 1_000_000, tokens=entry.tokens)
            expected = self.model.journal(user)
            for key in journal.keys() | expected.keys():
                assert journal[key] == expected[key], f"the journal of {user} at {key}"


class OrdinaryMachine(LimiterMachine):
    @initialize(setup=setups(ordinary=True))
    def start(self, setup):
        super().start(setup)
