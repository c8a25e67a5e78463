"""The time and memory of `import`, `export` and `replay`, on an hour of requests and on ten times that."""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from tests.servers import BINARY, Server

TRACE = Path(__file__).resolve().parents[2] / "shared/data/azure-llm-conv-2023.csv"
TRACE_ROWS = 19_366
USERS = 1000

PRICES = '[prices.m]\ninput = "2.50"\noutput = 10\n'
TOKENS_PER_MINUTE = '[[windows]]\nkind = "rolling"\nduration = "60s"\nscope = "service"\ntokens = 400000\n'
PLAN = """
feed_for = "3d"
windows = [
    { kind = "rolling", duration = "7d", usd = 5 },
    { kind = "calendar", unit = "month", usd = 500, scope = "org" },
    { kind = "calendar", unit = "day", usd = 5000, scope = "service" },
]
"""

# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "redislimits", *sys.argv[1:]], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Run(NamedTuple):
    seconds: float
    cpu: float
    bytes: int
    output: str


def _command(directory: Path, *words: str) -> Run:
    started = time.perf_counter()
    ran = subprocess.run(
        [sys.executable, "-c", _MEASURED, *words], cwd=directory, capture_output=True, text=True
    )
    if ran.returncode:
        raise RuntimeError(ran.stderr)
    output, _, used = ran.stdout.strip().rpartition("\n")
    return Run(time.perf_counter() - started, float(used.split()[0]), int(used.split()[1]), output)


def _requests() -> list[tuple[timedelta, int, int]]:
    """From Azure/AzurePublicDataset (CC BY 4.0), or without that file, as many made-up ones."""
    if not TRACE.exists():
        draw = random.Random(1)
        return [
            (timedelta(hours=number / TRACE_ROWS), draw.randrange(2300), draw.randrange(420))
            for number in range(TRACE_ROWS)
        ]
    with TRACE.open(newline="") as file:
        _, *rows = csv.reader(file)
    times = [datetime.fromisoformat(row[0][:23]) for row in rows]
    return [(at - times[0], int(row[1]), int(row[2])) for at, row in zip(times, rows, strict=True)]


def _write_log(path: Path, requests: list[tuple[timedelta, int, int]], hours: int) -> None:
    start = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=hours)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["at", "user", "org", "model", "input_tokens", "output_tokens"])
        for hour in range(hours):
            for number, (after, *tokens) in enumerate(requests):
                at = start + timedelta(hours=hour) + after
                writer.writerow([at.isoformat(), f"user{number % USERS}", f"org{number % 20}", "m", *tokens])


def _measure(server: Server, requests: list[tuple[timedelta, int, int]], hours: int) -> dict[str, Run]:
    """The import fills the feed that is then exported."""
    server.client.flushall()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_log(directory / "log.csv", requests, hours)
        (directory / "limits.toml").write_text(f'namespace = "books"\n{PLAN}{PRICES}')
        (directory / "pace.toml").write_text(TOKENS_PER_MINUTE + PRICES)
        runs = {
            "import": _command(directory, "import", "log.csv", "--redis", server.url),
            "export": _command(directory, "export", "books.db", "--redis", server.url),
            "replay": _command(directory, "replay", "log.csv", "--config", "pace.toml", "--json"),
        }
        (exported,) = json.loads(_command(directory, "report", "books.db", "--json").output)
    if exported["charges"] != len(requests) * hours:
        raise RuntimeError(f"{len(requests) * hours} rows were imported, but {exported['charges']} exported")
    return runs


def books_rows(server: Server, scale: float = 1) -> Iterator[tuple[str, str, str]]:
    """Whole commands, with the start of Python. It empties the server."""
    requests = _requests()[: max(20, int(TRACE_ROWS * scale))]
    size, source = len(requests), "trace" if TRACE.exists() else "made-up log"
    small, large = _measure(server, requests, 1), _measure(server, requests, 10)
    sizes = [
        server.client.memory_usage(f"books:{key}:{{0}}", samples=0) / (10 * size)
        for key in ("feed", "imported")
    ]
    server.client.flushall()
    admitted = json.loads(small["replay"].output)["admitted"]
    replay = small["replay"]
    yield (
        f"`replay` of the {size:,}-row {source}",
        f"{replay.seconds:.1f} s ({replay.cpu:.1f} s of CPU)",
        "under 20 s",
    )
    known = "16,063, $80.112575" if TRACE.exists() and size == TRACE_ROWS else ""
    yield "Its turns and dollars admitted", f"{admitted['turns']:,}, ${admitted['usd']}", known
    for name, what, target in (("export", "events", "at least 10,000"), ("import", "rows", "")):
        run, count = large[name], 10 * size
        rate = f"{count / run.seconds:,.0f} ({run.cpu / count * 1e6:.0f} µs of CPU each)"
        yield f"`{name}` of {count:,} {what}: {what} per second", rate, target
    yield "Bytes of an event in the feed, and of an imported row's mark", "{:.0f}, {:.0f}".format(*sizes), ""
    for name, one in small.items():
        ten = large[name]
        yield f"`{name}` at ten times the size: CPU time", f"{ten.cpu / one.cpu:.1f}x", "about 10x at most"
        yield (
            "Its peak memory, before and after",
            f"{one.bytes / 1e6:.0f} MB, {ten.bytes / 1e6:.0f} MB",
            "level",
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.books", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a thousandth of the work, to see that it runs")
    options = parser.parse_args()
    if not BINARY:
        parser.error("redis-server is not installed")
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        print("| Measure | Result | Target |\n|---|---|---|")
        for row in books_rows(server, 0.001 if options.quick else 1):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
