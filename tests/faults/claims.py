"""Turns the replicas' records into what the ledger must show, without looking at the ledger."""

import bisect
import math
from dataclasses import dataclass

from redislimits.pricing import estimate_tokens
from tests.faults.workload import PROMPT, RESERVATION

ESTIMATE = estimate_tokens(PROMPT)


@dataclass
class Claim:
    """One turn or charge. `excuse` names the fault that may have cost some of it."""

    ids: set[str]
    user: str
    org: str
    began: float
    ended: float = math.inf  # when its last write was known to have landed
    is_turn: bool = True
    outcome: str = "asking"
    degraded: bool = False
    spent: int = 0
    saved: int = 0  # by a checkpoint
    waited: bool = False  # in the backlog
    excuse: str | None = None

    @property
    def ran(self):
        return self.is_turn and self.outcome in ("admitted", "settled", "cancelled")

    @property
    def least(self):
        if not self.excuse:
            return self.spent
        return 0 if self.excuse.startswith("fail_over") else self.saved

    @property
    def most(self):
        if not (self.excuse and self.is_turn):
            return self.spent
        # A degraded turn's own write may have landed, and the abort of its admission not.
        return self.spent + ESTIMATE if self.degraded else max(self.spent, ESTIMATE)

    @property
    def messages(self):
        """The least and the most."""
        if self.excuse:
            return 0, self.is_turn + self.degraded
        return (int(self.is_turn and self.outcome == "settled"),) * 2

    @property
    def may_hold(self):
        """Until its lease lapses."""
        return RESERVATION if self.excuse and self.is_turn else 0


def read_claims(events, killed_at, failovers):
    """The claims of one replica. `failovers` are (name, start, end) of writes that may not have survived."""
    claims = {}
    flushes = [(event["since"], event["at"]) for event in events if event["event"] == "flushed"]
    for event in events:
        name, key, at = event["event"], event["key"], event["at"]
        if name in ("asking", "charging"):
            claims[key] = Claim({key}, event["user"], event["org"], at, is_turn=name == "asking")
            claims[key].spent = event.get("amount", 0)
        elif name == "spent":
            claims[key].spent += event["amount"]
        elif name == "saved":
            claims[key].saved = event["amount"]
        elif name == "admitted":
            claims[key].ids.add(event["id"])
            claims[key].outcome, claims[key].degraded = name, event["degraded"]
        elif name != "flushed":
            claim = claims[key]
            claim.outcome, claim.waited = name, event.get("landed") is False
            if event.get("landed") and not claim.degraded:
                claim.ended = at
            elif (later := bisect.bisect(flushes, (at,))) < len(flushes):  # it may have left an abort too
                claim.ended = flushes[later][1]

    for claim in claims.values():
        if killed_at and claim.ended == math.inf:
            claim.excuse = "kill_replica"
        for name, start, end in failovers:
            if claim.began <= end and start <= claim.ended:
                claim.excuse = name
    return list(claims.values())
