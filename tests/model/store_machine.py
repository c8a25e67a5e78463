"""Drives a `RedisStore` and the pure record functions side by side."""

import json
import uuid
from datetime import timedelta

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from redislimits import CostUnanswered, FirstUse, Rolling
from redislimits.store import (
    EMPTY_RECORD,
    GLOBAL_KEY,
    Record,
    RedisStore,
    charge_record,
    governs_cost,
    read_record,
)
from tests.model.keyspace import Keyspace
from tests.model.readings import dollars
from tests.model.setups import sometimes

WIDTHS = (10, 25, 100, 1000)
CEILINGS = [{"tokens": 10}, {"tokens": 0}, {"usd": dollars(10)}, {"usd": dollars(30), "tokens": 20}]
WINDOWS = [
    kind(timedelta(milliseconds=width), **ceilings)
    for ceilings in CEILINGS
    for width in WIDTHS
    for kind in (Rolling, FirstUse)
]
# These show all that a key holds, whichever windows wrote it. Always exhausted, they always give a hint.
X_RAY = [kind(timedelta(milliseconds=width), usd=0) for width in WIDTHS for kind in (Rolling, FirstUse)]
X_RAY.append(Rolling("365d", usd=0))

window_sets = st.sampled_from([2, 0, 1, 2, 3, 3, 4, 5]).flatmap(
    lambda size: st.tuples(*[st.sampled_from(WINDOWS)] * size)
)
keys = st.sampled_from(["anna"] * 5 + [GLOBAL_KEY, "a}{b"])
amounts = st.sampled_from([1, 0, 0, 2, 3, 5, 9, 10, 20, 10**12])
costs = st.sampled_from([{"cost_micro_usd": cost} for cost in (1, 0, 2, 5, 9, 10, 10**12, None, None)] + [{}])
MOVES = [("by", span) for span in (0, 0, 1, 1, 1, 2, 3, 5, 9, 10, 30, 120)]
MOVES += [("back", span) for span in (1, 2, 5, 10, 26, 150, 2000)]
MOVES += [(row, off) for row in ("slot", "slot end", "bucket end") for off in (0, 0, -1, 1)]
moves = st.tuples(st.sampled_from(MOVES), st.sampled_from(range(12)))


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, servers, tally):
        super().__init__()
        namespace = f"m{uuid.uuid4().hex[:10]}"
        self.store = RedisStore(servers[0].url, namespace, timeout=60)
        self.keys, self.tally, self.records = Keyspace(servers, namespace), tally, {}

    @initialize(now=st.sampled_from([1_792_785_600_000, 0, 2**47]), windows=window_sets)
    def start(self, now, windows):
        self.now, self.windows = now, windows

    def teardown(self):
        self.store.close()
        self.keys.clear()

    def when(self, key, move):
        """The time of a call. It may be behind the engine's clock, which only moves on."""
        (kind, amount), nth = move
        record = self.records.get(key, EMPTY_RECORD)
        edges = {
            "slot": [slot[0] for slot in record.slots],
            "slot end": [slot[0] + width for slot in record.slots[-3:] for width in WIDTHS[:3]],
            "bucket end": [bucket[0] + bucket[1] for bucket in record.buckets],
            "back": [self.now - 2 * amount],
        }.get(kind) or [self.now]
        return max(0, edges[nth % len(edges)] + amount)

    def compare(self, key, windows, now):
        expected = read_record(self.records.get(key, EMPTY_RECORD), windows, now)
        for got, wanted in zip(self.store.read(key, windows, now), expected, strict=True):
            assert got == wanted, f"at {now}"
        return expected

    def charge_at(self, key, tokens, at, cost):
        before = self.records.get(key, EMPTY_RECORD)
        if governs_cost(self.windows) and not cost:
            with pytest.raises(CostUnanswered):
                self.store.charge(key, tokens, at, self.windows)
            self.tally["charge: refused for want of a cost"] += 1
            return
        self.store.charge(key, tokens, at, self.windows, **cost)
        after = charge_record(before, tokens, at, self.windows, **cost)
        self.records[key] = Record(*json.loads(json.dumps(after)))
        self.tally.update(
            {
                "charge": 1,
                "charge: out of order": any(slot[0] > at for slot in before.slots),
                "charge: shares a slot": any(slot[0] == at for slot in before.slots),
                "charge: before its bucket opened": any(bucket.opened_at > at for bucket in after.buckets),
                "charge: of no tokens": tokens == 0,
                "charge: of unknown cost": governs_cost(self.windows) and cost["cost_micro_usd"] is None,
                "charge: dropped slots": len(after.slots) < len(before.slots),
                "charge: dropped buckets": len(after.buckets) < len(before.buckets),
            }
        )

    @rule(
        key=keys,
        move=moves,
        tokens=amounts,
        cost=costs,
        look=moves,
        change=sometimes(10),
        windows=window_sets,
    )
    def charge_and_read(self, key, move, tokens, cost, look, change, windows):
        self.tally["steps"] += 1
        if change:
            self.windows = windows
            self.tally["window set changed"] += 1
        at = self.when(key, move)
        self.now = max(self.now, at)
        self.charge_at(key, tokens, at, cost)
        self.compare(key, X_RAY, self.now)
        for reading in self.compare(key, [*self.windows, X_RAY[-1]], self.when(key, look))[:-1]:
            self.tally["read: exhausted" if reading.exhausted else "read: not exhausted"] += 1
