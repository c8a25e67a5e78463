"""Breaks the Lua on purpose, in a copy of the project, to see the suite catch each fault.

    python -m tests.model.mutations [WORD ...]

Words pick the mutations whose names have them all. It fails if one survives or no longer applies.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIMITER, STORE, THINNING = (
    f"tests/model/test_{name}.py" for name in ("limiter_machine", "store_machine", "thinned_log")
)
SUITE = ["tests/model", "tests/store", "tests/limiter"]
SUITE += [f"--ignore=tests/limiter/test_{slow}.py" for slow in ("trace", "races")]

# By name: the tests to try first, text that is in one place in lua/, and what it becomes.
MUTATIONS = {
    "a period lasts 1 ms too long": (
        LIMITER,
        "moment < state.ends) or window",
        "moment <= state.ends) or window",
    ),
    "a rolling window is 1 ms too wide": (
        LIMITER,
        "log, now - window.width)",
        "log, now - window.width - 1)",
    ),
    "a rolling wait ends 1 ms early": (LIMITER, "found.at + window.width", "found.at + window.width - 1"),
    "a lone lease lapses 1 ms late": (LIMITER, "ends + 0 <= now", "ends + 0 < now"),
    "the carry is dropped": (LIMITER, "positive(handed_on(closed, unit)), old", "nil, old"),
    "idle periods pay no debt": (LIMITER, "closed.idle = idle", "closed.idle = 0"),
    "a charge's receipt is skipped": (LIMITER, "    receipts.add(keys[1], request, now, plan.dedupe)\n", ""),
    "holds do not count at admission": (LIMITER, "usd + held.usd, tokens + held.tokens", "usd, tokens"),
    "a late settle is charged in full": (
        LIMITER,
        'require("lib.lapses").beyond(entries, hold.billed)',
        "entries",
    ),
    "a turn is booked when it ends": (LIMITER, "crossed_reset and state.reset_at or began", "at"),
    "a cancel keeps its message": (LIMITER, "    return_message(subject, hold, now)\n", ""),
    "a rolling reset keeps the tokens": (LIMITER, "base_tokens = head.tokens", "base_tokens = 0"),
    "the shortcut overlooks a lapsed lease": (LIMITER, "return not due and held", "return held"),
    "the shortcut overlooks a rolling reset": (LIMITER, " or root[7] and root[7] + 2 * width > now", ""),
    "the shortcut overlooks thresholds": (LIMITER, ">= plan.thresholds[1] + 0", ">= 1 / 0"),
    "the shortcut books to an ended period": (LIMITER, "starts <= began and now < ends", "starts <= began"),
    "the shortcut counts a message twice": (
        LIMITER,
        "local messages = request.message and not hold.message",
        "local messages = request.message",
    ),
    "the shortcut forgets other turns' holds": (LIMITER, "row and row[1] + held.usd", "row and row[1]"),
    "a back-dated charge leaves later slots alone": (STORE, "if at < slots.head.at then", "if false then"),
    "the store keeps buckets of old widths": (STORE, "if not given[name] then", "if false then"),
    "thinning is ten times too coarse": (THINNING, "(following - kept) * 1000", "(following - kept) * 100"),
    "the log is never thinned": (THINNING, "if dropped[1] then", "if false then"),
    "thinning never starts over": (THINNING, "rank + SWEEP + 2 > size", "rank + 3 > size"),
}


def copy_project(target):
    for name in "lua", "redislimits", "tests":
        shutil.copytree(
            ROOT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(ROOT / "pyproject.toml", target)


def place_of(project, text):
    places = [path for path in (project / "lua").rglob("*.lua") for _ in range(path.read_text().count(text))]
    return places[0] if len(places) == 1 else None


def first_failure(project, paths):
    """The id of the first test that fails, or None if all pass."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MODEL_")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-rf", *paths],
        cwd=project,  # which `python -m` puts ahead of any installed copy
        env=environment,
        capture_output=True,
        text=True,
    )
    failed = re.search(r"^FAILED (\S+)", done.stdout, re.MULTILINE)
    if done.returncode and not failed:
        sys.exit(f"pytest could not run the suite:\n{done.stdout}{done.stderr}")
    return failed and failed[1]


def catcher(project, first, old, new):
    path = place_of(project, old)
    source = path.read_text()
    path.write_text(source.replace(old, new))
    try:
        return first_failure(project, [first]) or first_failure(project, [*SUITE, f"--deselect={first}"])
    finally:
        path.write_text(source)


def main(words):
    chosen = {name: each for name, each in MUTATIONS.items() if all(word in name for word in words)}
    if not chosen:
        sys.exit("no mutation has those words in its name")
    with tempfile.TemporaryDirectory() as directory:
        project, caught = Path(directory), 0
        copy_project(project)
        if stale := [name for name, (_, old, _) in chosen.items() if not place_of(project, old)]:
            sys.exit("the text of these is not in exactly one place any more:\n  " + "\n  ".join(stale))
        if failure := first_failure(project, SUITE):
            sys.exit(f"{failure} fails with no mutation, so a failure would prove nothing")
        for name, mutation in chosen.items():
            started, test = time.monotonic(), catcher(project, *mutation)
            caught += bool(test)
            print(f"{name}: {test or 'SURVIVED'} ({time.monotonic() - started:.0f} s)", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main(sys.argv[1:])
