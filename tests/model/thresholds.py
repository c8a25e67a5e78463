"""Audits the threshold events of a whole run. They arrive on another thread, so not step by step."""

from collections import Counter, defaultdict
from itertools import combinations

from tests.model.calendars import instant
from tests.model.ledger import Caller, owner_of

THRESHOLDS = (0.5, 1)


class Thresholds:
    def __init__(self, ledger):
        self.ledger, self.events, self.due, self.resets = ledger, [], set(), Counter()

    def wrote(self, turn):
        """Whatever stands crossed where this turn has just written must have been announced."""
        ledger, caller = self.ledger, turn.caller
        for window, _, meter in ledger.windows_of(caller):
            if turn.places[window] is not meter.place(ledger.now):
                continue
            for unit, ceiling in ledger.ceilings(window, caller.user, turn.plan).items():
                for share in THRESHOLDS:
                    if ceiling and meter.spent(unit, ledger.now) / ceiling >= share:
                        key = owner_of(window.scope, caller), window, unit, share
                        self.due.add((key, meter.span(ledger.now)[0]))

    def reset(self, window, caller):
        self.resets[owner_of(window.scope, caller), window] += 1

    def audit(self):
        windows, fired = {window.id: window for window in self.ledger.setup.windows}, defaultdict(list)
        for event in self.events:
            assert event.share >= event.threshold
            owner = owner_of(event.scope, Caller(event.user, event.chat, event.scopes.get("org")))
            key = owner, windows[event.window_id], event.unit, event.threshold
            fired[key].append(event.start and instant(event.start))
        self.ledger.tally["threshold events"] += len(self.events)

        for key, start in self.due:
            assert any(_same_period(key[1], start, each) for each in fired[key]), f"{key} never fired"
        for key, starts in fired.items():
            repeats = {
                j
                for i, j in combinations(range(len(starts)), 2)
                if _same_period(key[1], starts[i], starts[j])
            }
            assert len(repeats) <= self.resets[key[:2]], f"{key} fired again"


def _same_period(window, start, other):
    return abs(start - other) < window.width if window.kind == "rolling" else start == other
