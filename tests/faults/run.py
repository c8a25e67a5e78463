"""Runs each stage under its share of the turns and faults, and audits it."""

import math
import random
from collections import Counter
from dataclasses import dataclass

from tests.faults.audit import Audit, audit
from tests.faults.claims import Claim, read_claims
from tests.faults.fleet import Fleet


@dataclass
class Outcome:
    name: str
    faults: Counter
    claims: list[Claim]
    audit: Audit
    errors: list[str]  # what replicas logged at error level

    @property
    def problems(self):
        return [*self.errors, *(line for lines in self.audit.findings.values() for line in lines)]


def run_stage(kind, directory, seed, turns, faults):
    """Every kind of fault comes at least once. The seed fixes their order and length, and the amounts."""
    dice = random.Random(f"{seed} {kind.name}")
    schedule = [kind.faults[number % len(kind.faults)] for number in range(max(faults, len(kind.faults)))]
    dice.shuffle(schedule)
    with kind(dice) as stage:
        stage.start(directory / "redis")
        with Fleet(directory, stage.target, seed) as fleet:
            for number, fault in enumerate([*schedule, None], 1):
                fleet.recover()
                goal = math.ceil(turns * number / (len(schedule) + 1))
                fleet.wait_for(lambda goal=goal: fleet.turns >= goal)
                if fault:
                    getattr(stage, fault)(fleet)
            fleet.finish()
        claims = [
            claim
            for process in fleet.processes
            for claim in read_claims(process.events, process.killed_at, stage.failovers)
        ]
        errors = [text for process in fleet.processes if (text := process.log.read_text())]
        return Outcome(kind.name, Counter(schedule), claims, audit(stage.url(), claims, kind.atomic), errors)
