"""Breaks the Lua on purpose, as it is read, to see the suite catch each fault.

    python -m tests.model.mutations [WORD ...]

Words pick the mutations whose names have them all. It fails if one survives or no longer applies.
"""

import contextlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest

from redislimits.ledger import scripts
from tests.model.faults_in_lua import MUTATIONS

ROOT = Path(__file__).parents[2]
SUITE = ["tests/limiter", "tests/store", "tests/model"]
# A fault in the Lua is the same on every face, and these tests are slow.
SKIPPED = "async or fakeredis or test_trace or test_races"


class FirstFailure:
    test = None

    def pytest_runtest_logreport(self, report):
        if report.failed and not self.test:
            self.test = report.nodeid


def first_failure(*arguments):
    """The id of the first test that fails, or None if all pass."""
    found = FirstFailure()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        status = pytest.main(
            ["-xq", "--tb=no", "-p", "no:cacheprovider", "-k", f"not ({SKIPPED})", *arguments], [found]
        )
    if status and not found.test:
        raise RuntimeError(f"pytest could not run {arguments}: {status!r}")
    return found.test


def catcher(name):
    """Runs in a process of its own. It tries the rest of the suite only if it must."""
    (first, old, new), read_source, started = MUTATIONS[name], scripts.read_source, time.monotonic()
    scripts.read_source = lambda path: read_source(path).replace(old, new)
    scripts.link.cache_clear(), scripts.library.cache_clear()
    test = first_failure(first) or first_failure(*SUITE, f"--deselect={first}")
    return name, test, time.monotonic() - started


def main(words):
    chosen = {name: each for name, each in MUTATIONS.items() if all(word in name for word in words)}
    if not chosen:
        sys.exit("no mutation has those words in its name")
    lua = "".join(path.read_text() for path in (ROOT / "lua").rglob("*.lua"))
    if stale := [name for name, (_, old, _) in chosen.items() if lua.count(old) != 1]:
        sys.exit("the text of these is not in exactly one place any more:\n  " + "\n  ".join(stale))

    os.chdir(ROOT)
    os.environ.pop("MODEL_STEPS", None)
    first_failure("--collect-only", "tests/model")  # so that the forks find everything imported
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        caught_by = []
        for name, test, seconds in pool.imap_unordered(catcher, chosen):
            caught_by += [test] if test else []
            print(f"{name}: {test or 'SURVIVED'} ({seconds:.0f} s)", flush=True)
        for failure in filter(None, pool.imap_unordered(first_failure, set(caught_by))):
            sys.exit(f"{failure} fails with no mutation, so its failures prove nothing")
    print(f"{len(caught_by)} of {len(chosen)} caught")
    sys.exit(len(caught_by) < len(chosen))


if __name__ == "__main__":
    main(sys.argv[1:])
