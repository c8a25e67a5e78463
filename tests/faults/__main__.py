"""Runs turns through faults on servers that it starts on loopback, and audits the ledger."""

import argparse
import math
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.faults.report import report
from tests.faults.run import run_stage
from tests.faults.stages import STAGES
from tests.servers import BINARY


def main():
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--turns", type=int, default=100_000, help="at least this many are admitted")
    parser.add_argument("--faults", type=int, default=100, help="at least this many are caused")
    arguments = parser.parse_args()
    if not BINARY:
        parser.error("redis-server is not installed: install it, or name another binary in REDIS_SERVER")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    directory = Path(tempfile.mkdtemp(prefix="redislimits-faults-"))
    turns, faults = (math.ceil(total / len(STAGES)) for total in (arguments.turns, arguments.faults))
    outcomes = []
    for stage in STAGES:
        print(f"{stage.name}: {turns:,} turns, {faults} faults, records in {directory}", file=sys.stderr)
        outcomes.append(run_stage(stage, directory / stage.__name__, arguments.seed, turns, faults))
        print(f"{stage.name}: {len(outcomes[-1].problems):,} problems", file=sys.stderr)
    print(report(outcomes))
    if problems := [problem for outcome in outcomes for problem in outcome.problems]:
        sys.exit("\n".join([f"\n{len(problems):,} problems, starting with:", *problems[:20]]))
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
