"""The windows that these tests share, and ways to look at them."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from redislimits import LedgerUnavailable, LimitExceeded, Rolling, Total, Usage
from tests.servers import wait_until

ROOT = Path(__file__).parents[2]
BRIEF = 0.25  # a timeout that a test means to run out
PROMPT = "a prompt that is long enough to cost something " * 10

WINDOWS = [
    Total(usd=100, messages=10_000),
    Rolling("7d", usd=100, messages=10_000),
    Total(usd=1000, messages=100_000, scope="service"),
]


class Standing(NamedTuple):
    usd: Decimal = Decimal(0)
    held: Decimal = Decimal(0)
    messages: int = 0


def standings(limiter, user="anna"):
    return [Standing(w.spent_usd, w.held_usd, w.spent_messages) for w in limiter.spending(user).windows]


def standing(limiter, user="anna"):
    """What every window and the journal agree on."""
    first, *others = standings(limiter, user)
    assert others == [first] * len(others)
    assert sum(entry.usd for entry in limiter.history(user, limit=None)) == first.usd
    return first


def answers(limiter, user="anna"):
    try:
        limiter.spending(user)
    except LedgerUnavailable:
        return False
    return True


def begun(limiter, user="anna", **options):
    """A turn, from a replica whose timeout is so brief that a busy machine may run it out."""

    def attempt():
        try:
            return limiter.begin(user, **options)
        except LedgerUnavailable:
            return None

    turn = wait_until(attempt, "an admission")
    wait_until(limiter.flush, "the backlog")
    return turn


def warm_up(limiter):
    """Connect and load the scripts, leaving nothing spent."""
    turn = begun(limiter, "somebody else")
    turn.checkpoint()
    turn.cancel()
    wait_until(lambda: limiter.flush() and answers(limiter), "the first calls")
    return limiter


def dropped(caplog):
    """The writes that were logged to be booked by hand."""
    lines = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    return [json.loads(line.partition("by hand: ")[2]) for line in lines if "by hand" in line]


def use_everything(limiter):
    """Every call that reaches Redis, with its answers checked."""
    with limiter.turn("Анна", "c1", model="m", prompt=PROMPT, reserve_usd=2) as turn:
        turn.record(Usage(600_000, 400_000))
        turn.checkpoint()
        assert standing(limiter, "Анна") == Standing(0, 2, 1)
    limiter.begin("Анна", reserve_usd=1).cancel()
    for _ in range(2):
        assert limiter.charge(usd=2, user="Анна", id="once")["total"].spent_usd == 3
    assert standing(limiter, "Анна") == Standing(3, 0, 1)
    assert [entry.chat for entry in limiter.history("Анна")] == [None, "c1"]

    assert limiter.set_user_settings("Анна", limits={"total": {"usd": 3}}).limits == {"total": {"usd": 3}}
    try:
        limiter.begin("Анна")
    except LimitExceeded as refusal:
        assert (refusal.reason, refusal.window_id, refusal.retry_after) == ("exhausted", "total", None)
    else:
        raise AssertionError("admitted past a personal limit")
    limiter.set_user_settings("Анна", limits={"total": "default"})
    for window in "total", "7d":
        limiter.reset_window(window, user="Анна")
    assert [each.usd for each in standings(limiter, "Анна")] == [0, 0, 3]
    assert limiter.flush()


def documented(opening):
    """The fenced block of the manual that starts with this text."""
    page = "".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    (block,) = (block for block in re.findall(r"```\w+\n(.*?)```", page, re.S) if block.startswith(opening))
    return block
