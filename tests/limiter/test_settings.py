"""Settings for any scope, and for a while."""

from datetime import datetime

import pytest

from redislimits import Total, UserSettings
from tests.limiter.common import admits, at, refusal

WINDOWS = Total(usd=5), Total(usd=50, scope="org"), Total(usd=500, scope="service")
ACME = {"org": "acme"}


def ceilings(limiter):
    return [reading.limit_usd for reading in limiter.spending("anna", scopes=ACME)]


def test_a_temporary_ceiling_lies_over_the_lasting_one(make, clock):
    limiter = make(*WINDOWS)
    limiter.set_user_settings("anna", limits={"total": 50})
    settings = limiter.set_user_settings("anna", limits={"total": 100}, until="1d")
    assert (settings.limits, settings.until) == ({"total": 100}, at("2026-01-02T00:00:00Z"))
    assert ceilings(limiter)[0] == 100
    clock.advance("1d")
    assert (ceilings(limiter)[0], limiter.get_user_settings("anna")) == (
        50,
        UserSettings(False, {"total": 50}),
    )
    limiter.set_user_settings("anna", limits={"total": "default"}, until=at("2026-02-01T00:00:00Z"))
    assert (ceilings(limiter)[0], limiter.get_user_settings("anna").limits) == (5, {})


def test_a_later_call_ends_only_the_temporary_settings_that_it_names(make):
    limiter = make(*WINDOWS)
    limiter.set_user_settings("anna", limits={"total": None}, blocked=True, until="1h")
    assert limiter.set_user_settings("anna", limits={"total": 7}) == UserSettings(True, {"total": 7})


def test_a_block_can_be_lifted_for_a_while(make, clock):
    limiter = make(*WINDOWS)
    limiter.set_user_settings("anna", blocked=True)
    limiter.set_user_settings("anna", blocked=False, until="1h")
    assert admits(limiter, scopes=ACME)
    clock.advance("1h")
    assert not admits(limiter, scopes=ACME)


def test_a_scope_has_ceilings_of_its_own(make):
    limiter = make(*WINDOWS)
    limiter.set_scope_settings("org", "acme", limits={"org-total": 60})
    limiter.set_scope_settings("service", limits={"service-total": None}, until="1h")
    assert ceilings(limiter) == [5, 60, None]
    assert limiter.spending(scopes={"org": "other"})["org-total"].limit_usd == 50
    assert limiter.get_scope_settings("org", "acme") == UserSettings(False, {"org-total": 60})


@pytest.mark.parametrize(("scope", "name"), [("service", None), ("org", "acme")])
def test_the_refusal_says_who_is_blocked(make, scope, name):
    limiter = make(*WINDOWS, exempt=lambda who: True)
    limiter.set_scope_settings(scope, name, blocked=True)
    refused = refusal(limiter, scopes=ACME, reserve_usd=1)
    assert (refused.reason, refused.scope, refused.retry_after) == ("blocked", scope, None)
    spending = limiter.spending("anna", scopes=ACME)
    assert (spending.blocked, spending.public()["scope"], spending["total"].held_usd) == (True, scope, 0)
    assert admits(limiter, scopes={"org": "other"}) == (scope == "org")
    limiter.set_scope_settings(scope, name, blocked=False)
    assert admits(limiter, scopes=ACME)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["team", "a"], {"blocked": True}, "no window has the scope"),
        (["user", "anna"], {"blocked": True}, "set_user_settings"),
        (["org"], {"blocked": True}, "which org"),
        (["service", "x"], {"blocked": True}, "no id"),
        (["service"], {"limits": {"org-total": 1}}, "kept per org"),
        (["service"], {"until": "1h"}, "something to set"),
        (["service"], {"blocked": True, "until": datetime(2030, 1, 1)}, "time zone"),
        (["service"], {"blocked": True, "until": at("2020-01-01T00:00:00Z")}, "in the future"),
    ],
)
def test_a_mistake_names_the_fix_and_writes_nothing(make, backend, arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        make(*WINDOWS).set_scope_settings(*arguments, **keywords)
    assert backend.keys() == []
