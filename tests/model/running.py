"""Runs a state machine from fixed seeds.

    MODEL_STEPS=100000 pytest tests/model/test_limiter_machine.py -k one_server

runs at least that many steps, and prints how often each case came up. A longer run starts with the
steps of a shorter one. MODEL_SEED picks other seeds, and MODEL_SHRINK=1 shrinks a failure, slowly.
"""

import itertools
import os
import time
from collections import Counter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test


def _report(tally, seconds):
    print(
        f"\n{tally['steps']:,} steps in {seconds:.0f} s; Python has used {time.process_time():.0f} s of CPU"
    )
    for case, times in sorted(tally.items()):
        print(f"{times:>9,}  {case}")


def run(build, usual_steps, capsys, first_seed=0):
    """`build(tally)` makes a machine, which counts its own "steps". Returns the tally."""
    asked = os.environ.get("MODEL_STEPS")
    options = settings(
        max_examples=2,  # the simplest and a fresh one: later ones would be near copies of it
        stateful_step_count=80,
        phases=[Phase.generate] + [Phase.shrink] * (os.environ.get("MODEL_SHRINK") == "1"),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    tally, started = Counter(), time.monotonic()
    seeds = itertools.count(int(os.environ.get("MODEL_SEED", 0)) * 1_000_000 + first_seed)
    try:
        while tally["steps"] < int(asked or usual_steps):
            run_state_machine_as_test(seed(next(seeds))(lambda: build(tally)), settings=options)
    finally:
        if asked:
            with capsys.disabled():
                _report(tally, time.monotonic() - started)
    return tally
