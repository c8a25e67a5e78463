"""Checks that each threshold is announced by the call that crosses it, and once a period."""

from collections import Counter, defaultdict

from tests.model.calendars import instant
from tests.model.records import Caller, owner_of
from tests.servers import wait_until

THRESHOLDS = (0.5, 1)


def _same_period(window, start, other):
    return abs(start - other) < window.width if window.kind == "rolling" else start == other


class Thresholds:
    def __init__(self, ledger):
        self.ledger, self.events, self.resets = ledger, [], Counter()
        self.windows = {window.id: window for window in ledger.setup.windows}

    def _fired(self):
        """The start of each event's period, by owner, window, unit and threshold."""
        fired = defaultdict(list)
        for event in self.events[:]:
            assert event.share >= event.threshold
            owner = owner_of(event.scope, Caller(event.user, event.chat, event.scopes.get("org")))
            key = owner, self.windows[event.window_id], event.unit, event.threshold
            fired[key].append(event.start and instant(event.start))
        return fired

    def _crossed(self, turn):
        ledger, caller = self.ledger, turn.caller
        for window, _, meter in ledger.windows_of(caller):
            if window not in turn.places or not meter.is_current(turn.places[window], ledger.now):
                continue
            for unit, ceiling in ledger.ceilings(window, caller, turn.plan).items():
                for share in THRESHOLDS:
                    if ceiling and meter.spent(unit, ledger.now) / ceiling >= share:
                        yield (owner_of(window.scope, caller), window, unit, share), meter.span(ledger.now)[0]

    def wrote(self, turn):
        """Whatever stands crossed where this turn has just written must be announced, by another thread."""

        def all_announced():
            fired = self._fired()
            return all(
                any(_same_period(key[1], start, each) for each in fired[key]) for key, start in crossed
            )

        if self.ledger.setup.announces and (crossed := list(self._crossed(turn))):
            wait_until(all_announced, f"the events of {crossed}", seconds=10)

    def reset(self, window, caller):
        self.resets[owner_of(window.scope, caller), window] += 1

    def audit(self):
        """Call once the limiters have closed, and so delivered every event."""
        self.ledger.tally["threshold events"] += len(self.events)
        for key, starts in self._fired().items():
            repeats = sum(
                any(_same_period(key[1], start, earlier) for earlier in starts[:n])
                for n, start in enumerate(starts)
            )
            assert repeats <= self.resets[key[:2]], f"{key} fired again"
