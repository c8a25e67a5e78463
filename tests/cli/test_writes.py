"""block, unblock, limit and reset."""

from decimal import Decimal

import pytest

from redislimits import LimitExceeded
from tests.cli.conftest import NO_ORG


def test_block_and_unblock(cli, configure, anywhere):
    limiter = configure(anywhere.url)
    assert "Blocked user anna" in cli("block", "anna")
    with pytest.raises(LimitExceeded, match="paused"):
        limiter.begin("anna", scopes=NO_ORG)
    assert "Unblocked user anna" in cli("unblock", "anna")
    limiter.begin("anna", scopes=NO_ORG).cancel()
    assert "was not blocked" in cli("unblock", "anna")


def test_personal_ceilings(cli, limiter):
    for words, said, limits in [
        (["5h", "$2.5"], "a ceiling of $2.50 in 5h", {"5h": Decimal("2.5")}),
        (["5h", "None"], "no ceiling in 5h", {"5h": None}),
        (["5h", "default"], "the shared ceiling in 5h", {}),
        (["7d", "2_000", "--unit", "tokens"], "2,000 tokens in 7d", {"7d": {"tokens": 2000}}),
        (["7d", "none", "--unit", "usd"], "no usd ceiling", {"7d": {"tokens": 2000, "usd": None}}),
        (["7d", "default"], "the shared ceiling", {}),
        (["chat-total", "0"], "$0.00 in chat-total", {"chat-total": 0}),
    ]:
        assert said in cli("limit", "anna", *words)
        assert limiter.get_user_settings("anna").limits == limits
    assert cli.json("status", "anna")["limits"] == {"chat-total": "0.00"}


@pytest.mark.parametrize(
    ("words", "window"),
    [
        (["--user", "anna"], "5h"),
        (["--user", "anna"], "7d"),
        (["--user", "anna", "--chat", "c1"], "chat-total"),
        ([], "service-1d"),
        (["--scope", "org=a=b"], "org-total"),
    ],
)
def test_reset_empties_one_window(cli, limiter, words, window):
    who = {"user": "anna", "chat": "c1", "scopes": {"org": "a=b"}}
    limiter.charge(usd="0.5", **who)
    cli("reset", window, *words)
    assert [each.id for each in limiter.spending(**who) if not each.spent_usd] == [window]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["reset", "5h"], "takes --user USER"),
        (["reset", "5h", "--user", "anna", "--chat", "c1"], "is kept per user"),
        (["reset", "service-1d", "--user", "anna"], "shared by everyone"),
        (["reset", "chat-total", "--user", "anna"], "--chat CHAT"),
        (["reset", "org-total"], "--scope org=ID"),
        (["reset", "org-total", "--scope", "acme"], "NAME=ID"),
        (["reset", "org-total", "--scope", "orgs=acme"], "did you mean 'org'"),
        (["reset", "5hr", "--user", "anna"], "did you mean '5h'"),
        (["limit", "anna", "5h", "0,30"], "write '0.30'"),
        (["limit", "anna", "7d", "5"], "--unit usd or --unit tokens"),
        (["limit", "anna", "7d", "$5", "--unit", "tokens"], "plain number"),
        (["limit", "anna", "7d", "5", "--unit", "token"], "did you mean 'tokens'"),
        (["limit", "anna", "5h", "5", "--unit", "tokens"], "no 'tokens' ceiling"),
        (["limit", "anna", "service-1d", "5"], "is shared"),
        (["block"], "name a USER"),
        (["block", ""], "must not be empty"),
        (["block", "x" * 513], "512 bytes"),
        (["block", "anna", "--anonymous"], "not both"),
        (["status", "--chat", "c1"], "name the user"),
    ],
)
def test_a_mistake_writes_nothing(cli, limiter, server, namespace, words, said):
    assert said in cli.fails(*words)
    assert not server.client.keys(f"{namespace}:*")
