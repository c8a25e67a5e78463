"""Runs turns through faults on servers that it starts on loopback, and audits the ledger.

The run is made of parts, each of which saves its result in RESULTS. Parts that are there already count, so a
run can be stopped and taken up again, and with --turns 0 --faults 0 it only sums them.
"""

import argparse
import gc
import itertools
import json
import logging
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.faults.report import problems, report
from tests.faults.run import run_part
from tests.faults.stages import STAGES
from tests.servers import BINARY

_TURNS_IN_A_PART, _FAULTS_IN_A_PART = 40_000, 40
# A turn on a cluster takes twice the CPU.
_ROUND = ("single", "watched", "sharded", "guarded", "single", "watched", "guarded", "single", "lossless")


def _one_part(results, name, turns, faults):
    """Its records stay if anything was found."""
    stage, seed = name.split("-")
    directory = results / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    logging.basicConfig(filename=directory / "drills.log")
    gc.set_threshold(200_000)  # the record is large, and has no cycles
    part = run_part(STAGES[stage], directory, int(seed), turns, faults)
    (results / f"{name}.json").write_text(json.dumps(part, indent=1))
    print(f"{name}: {part['counts']['turns']:,} turns, {len(problems([part]))} problems", file=sys.stderr)
    if not part["findings"]:
        shutil.rmtree(directory)


def _all_parts(arguments):
    """Returns the names of those that broke down."""
    count = max(-(-arguments.turns // _TURNS_IN_A_PART), -(-arguments.faults // _FAULTS_IN_A_PART))
    stages = itertools.islice(
        itertools.chain(_ROUND[:3], ["mixed"], _ROUND[3:], itertools.cycle(_ROUND)), count
    )
    names = [f"{stage}-{seed}" for seed, stage in enumerate(stages, arguments.seed)]
    waiting, started = [name for name in names if not (arguments.results / f"{name}.json").exists()], {}
    try:
        while (running := sum(each.poll() is None for each in started.values())) or waiting:
            if waiting and running < arguments.jobs:
                name = waiting.pop(0)
                command = [sys.executable, "-m", "tests.faults", arguments.results, "--part", name]
                share = [f"--{each}={-(-getattr(arguments, each) // count)}" for each in ("turns", "faults")]
                started[name] = subprocess.Popen([*command, *share])
            time.sleep(0.5)
    finally:
        for each in started.values():
            each.terminate()
            each.wait()
    return [name for name, each in started.items() if each.returncode]


def main():
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a directory")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--turns", type=int, default=1_000_000, help="at least this many are admitted")
    parser.add_argument("--faults", type=int, default=1000, help="at least this many are caused")
    parser.add_argument("--jobs", type=int, default=4, help="parts that run side by side")
    parser.add_argument("--part", metavar="STAGE-SEED", help=f"run only this one, on {', '.join(STAGES)}")
    arguments = parser.parse_args()
    if not BINARY:
        parser.error("redis-server is not installed: install it, or name another binary in REDIS_SERVER")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    arguments.results = results = arguments.results.resolve()
    results.mkdir(parents=True, exist_ok=True)
    if arguments.part:
        return _one_part(results, arguments.part, arguments.turns, arguments.faults)
    broken = [f"{name} broke down before its audit" for name in _all_parts(arguments)]
    parts = [json.loads(path.read_text()) for path in sorted(results.glob("*.json"))]
    print(report(parts))
    if found := broken + problems(parts):
        sys.exit("\n".join([f"\n{len(found):,} problems, starting with:", *found[:20]]))
    return None


if __name__ == "__main__":
    main()
