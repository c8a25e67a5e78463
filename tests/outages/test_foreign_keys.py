"""A key of the wrong type, or from a newer release, is a clear error and leaves no write half done."""

import itertools

import pytest

from redislimits import LedgerError, Rolling, Total
from tests.outages.common import PROMPT

WINDOWS = [Total(usd=100, messages=100), Rolling("7d", usd=100, messages=100), Total(usd=100, scope="chat")]
SERVICE = Rolling("1d", usd=100, scope="service")
TURN = {"model": "m", "prompt": PROMPT, "reserve_usd": 1}
USER = "{user:anna}"
SIBLINGS = ("", ":holds", ":log", ":receipts", ":journal", ":settings", ":chat:c1")
NAMES = [*(USER + sibling for sibling in SIBLINGS), "{service}", "{service}:log"]

pytestmark = pytest.mark.lasting_keys


def calls(limiter, clock, open_turns):
    """Every kind of call, made ready while the ledger is still sound."""
    limiter.charge(usd=1, user="anna", chat="c1")
    turns = [limiter.begin("anna", "c1", **TURN) for _ in range(open_turns)]
    turns[0].record(usd=1)
    clock.advance("1s")
    return [
        turns[0].checkpoint,
        turns[0].settle,
        turns[-1].cancel,
        lambda: limiter.begin("anna", "c1", **TURN),
        lambda: limiter.charge(usd=1, user="anna", chat="c1"),
        lambda: limiter.set_user_settings("anna", blocked=False),
        lambda: limiter.reset_window("7d", user="anna"),
        lambda: clock.advance("5m") or limiter.spending("anna", "c1"),
        lambda: limiter.history("anna"),
    ]


def errors_of(calls, backend):
    errors = []
    for call in calls:
        before = backend.dump()
        try:
            call()
        except LedgerError as error:
            errors.append(str(error))
            assert backend.dump() == before, error
    return errors


@pytest.fixture
def limiter(make, backend):
    """A script is all or nothing, and on a cluster each slot has its own."""
    return make(*WINDOWS, *([] if backend.name == "cluster" else [SERVICE]))


@pytest.mark.parametrize(("backend", "face"), [("server", "sync")], indirect=["backend"])
@pytest.mark.parametrize(
    ("name", "open_turns"),
    [*itertools.product(NAMES, [1, 3]), (f"{USER}:leases", 3), (f"{USER}:returned", 3)],
)
def test_a_key_of_the_wrong_type(limiter, backend, clock, name, open_turns):
    ready = calls(limiter, clock, open_turns)
    backend.client.set(backend.key(name), "something else")
    errors = [error for error in errors_of(ready, backend) if backend.key(name) in error]
    assert errors
    assert backend.client.get(backend.key(name)) == "something else"


@pytest.mark.parametrize("name", [USER, f"{USER}:settings"])
def test_a_newer_format_is_refused_and_not_rewritten(limiter, backend, clock, name):
    ready = calls(limiter, clock, 2)
    backend.client.hset(backend.key(name), "format", 2)
    errors = errors_of(ready, backend)
    assert len(errors) == len(ready)
    assert all(backend.key(name) in error and "format" in error for error in errors)
