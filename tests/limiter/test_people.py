from decimal import Decimal

import pytest

from redislimits import Calendar, ConfigError, FirstUse, Rolling, Total, TurnRules, Usage
from tests.limiter.common import admits, at, refusal, spend


def test_a_blocked_users_running_turn_is_charged_and_they_stay_blocked(make):
    limiter = make(Total(usd=9))
    turn = limiter.begin("anna")
    limiter.set_user_settings("anna", blocked=True)
    turn.record(usd=1)
    spending = turn.settle()
    assert (spending["total"].spent_usd, spending.blocked, spending.public()["reason"]) == (
        1,
        True,
        "blocked",
    )
    refused = refusal(limiter)
    assert (refused.reason, refused.retry_after) == ("blocked", None)
    limiter.set_user_settings("anna", blocked=False)
    assert admits(limiter)


def test_a_block_holds_where_the_user_has_no_window_of_their_own(make):
    limiter = make(Total(usd=9, scope="service"))
    spend(limiter, usd=1)
    limiter.set_user_settings("anna", blocked=True)
    assert not admits(limiter) and admits(limiter, "ben")


def test_a_plan_change_acts_at_once_and_keeps_the_spend(make):
    plan = {"anna": 1}
    limiter = make(Calendar("month", usd=lambda who: plan[who.user]))
    spend(limiter, usd=1)
    assert not admits(limiter)
    plan["anna"] = "$20"
    assert spend(limiter, usd=1)["month"].remaining_usd == 18


def test_a_personal_limit_outranks_the_function_and_never_expires(make, backend):
    limiter = make(Calendar("week", usd=lambda who: 1), FirstUse("5h", usd=1, tokens=5))
    limiter.set_user_settings("anna", limits={"week": 5, "5h": {"usd": None, "tokens": 50}})
    week, hours = spend(limiter, usd=2).windows
    assert (week.limit_usd, hours.limit_usd, hours.limit_tokens) == (5, None, 50)
    assert limiter.get_user_settings("anna").limits == {"week": 5, "5h": {"usd": None, "tokens": 50}}
    assert backend.client.pttl(backend.key("{user:anna}:settings")) == -1
    assert limiter.spending("ben")["week"].limit_usd == 1

    limiter.set_user_settings("anna", limits={"week": "default", "5h": "default"})
    assert not admits(limiter)
    assert not backend.client.exists(backend.key("{user:anna}:settings"))


def test_a_faulty_personal_limit_changes_nothing(make, backend):
    limiter = make(Total(usd=1), Total(usd=1, scope="service"), Rolling("1h", usd=1, tokens=1))
    for limits, message in [
        ({"totl": 1}, "did you mean 'total'"),
        ({"service-total": 1}, "only user and chat"),
        ({"1h": 1}, "several ceilings"),
        ({"total": {"tokens": 1}}, "no 'tokens' ceiling"),
        ({"total": -1}, "zero or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            limiter.set_user_settings("anna", limits=limits, blocked=True)
    assert backend.keys() == []


def test_exempt_lifts_the_windows_but_not_a_block_or_the_turns_rules(make):
    windows = Total(usd=1), Total(usd=1, scope="service")
    limiter = make(*windows, exempt=lambda who: who.user == "anna", turn=TurnRules(max_concurrent=1))
    spend(limiter, usd=2)
    with limiter.turn("anna") as turn:
        assert refusal(limiter).reason == "concurrency"
        turn.record(usd=1)
    assert limiter.spending("ben")["service-total"].spent_usd == 3
    limiter.set_user_settings("anna", blocked=True)
    assert refusal(limiter).reason == "blocked"


@pytest.mark.parametrize("where", ["exempt", "ceiling"])
def test_a_failing_function_stops_turns_but_not_spend(make, caplog, where):
    def lookup(who):
        raise LookupError("plans are down")

    limiter = make(Total(usd=1), exempt=lookup) if where == "exempt" else make(Total(usd=lookup))
    with pytest.raises(LookupError):
        limiter.begin("anna")
    assert "plans are down" in caplog.text
    limiter.charge(usd=3, user="anna")
    assert make(Total(usd=1)).spending("anna")["total"].spent_usd == 3


def test_budget_is_shorthand_for_a_user_and_a_chat_window(make):
    budgets = {"anna": {"user": 10, "chat": 2}, "ben": {"user": 10}}
    limiter = make(budget=lambda who: budgets[who.user], period={"user": "week", "chat": "none"})
    spending = spend(limiter, usd=2, chat="c1")
    assert [(each.id, each.period, each.limit_usd) for each in spending.windows] == [
        ("user", "week", 10),
        ("chat", "none", 2),
    ]
    assert refusal(limiter, chat="c1").window_id == "chat"
    assert spend(limiter, "ben", usd=5, chat="c1").state == "ok"
    with pytest.raises(ConfigError, match="budget"):
        limiter.set_user_settings("anna", limits={"user": 1})
    limiter.set_user_settings("ben", blocked=True)
    assert not admits(limiter, "ben")


def test_a_reset_clears_one_window_alone_and_leaves_the_journal(make):
    windows = [Rolling("1h", usd=9), Rolling("2h", usd=9), Calendar("day", usd=9), Total(usd=9)]
    limiter = make(*windows, FirstUse("5h", usd=1, carry_overrun=True))
    limiter.charge(usd=3, user="anna")
    for done, window_id in enumerate(["1h", "2h", "day", "total", "5h"], 1):
        limiter.reset_window(window_id, user="anna")
        assert [each.spent_usd for each in limiter.spending("anna").windows] == [0] * done + [3] * (5 - done)
    assert limiter.spending("anna")["5h"].start is None
    assert [each.spent_usd for each in spend(limiter, usd=1).windows] == [1] * 5
    assert len(limiter.history("anna")) == 2


def test_a_turn_across_a_reset_is_booked_after_it(make, clock):
    limiter = make(FirstUse("5h", usd=9), Calendar("day", usd=9, scope="org"))
    acme = {"org": "acme"}
    spend(limiter, usd=1, scopes=acme)
    turn = limiter.begin("anna", scopes=acme)
    clock.advance(1)
    limiter.reset_window("5h", user="anna")
    limiter.reset_window("org-day", scopes=acme)
    turn.record(usd=2)
    assert [each.spent_usd for each in turn.settle().windows] == [2, 2]


def test_a_reset_must_say_which_chat(make):
    with pytest.raises(ValueError, match="chat="):
        make(Total(usd=1, scope="chat")).reset_window("chat-total", user="anna")


def test_the_journal_has_one_entry_per_kind_and_model_newest_first(make, clock):
    limiter = make(Total(usd=9))
    limiter.charge(usd="0.5", user="anna", kind="image", id="job-1")
    clock.advance(5)
    with limiter.turn("anna", "c1", model="m", provider="local") as turn:
        turn.record(Usage(10))
        turn.record(Usage(5), kind="title")
        turn.record(Usage(20))
    *steps, image = limiter.history("anna")
    assert {(each.kind, each.tokens) for each in steps} == {("reply", 30), ("title", 5)}
    assert {(each.at, each.id, each.chat, each.model, each.provider) for each in steps} == {
        (at("2026-01-01T00:00:05Z"), turn.id, "c1", "m", "local")
    }
    assert (image.id, image.usd, image.chat) == ("job-1", Decimal("0.5"), None)
    assert limiter.history("anna", chat="c1") == steps
    assert [len(limiter.history("anna", limit=limit)) for limit in (0, 1, None)] == [0, 1, 3]


def test_the_journal_is_bounded_by_age_and_length(make, clock, backend):
    limiter = make(Total(usd=99), journal_for="1h", journal_max=3)
    for usd in range(1, 6):
        limiter.charge(usd=usd, user="anna")
        clock.advance("10m")
    assert [entry.usd for entry in limiter.history("anna")] == [5, 4, 3]
    clock.advance("40m")
    assert [entry.usd for entry in limiter.history("anna")] == [5]
    limiter.charge(usd=6, user="anna")
    assert backend.client.llen(backend.key("{user:anna}:journal")) == 2


@pytest.mark.lasting_keys
def test_the_journal_can_be_unbounded(make, clock, backend):
    limiter = make(Rolling("1h", usd=9), journal_for=None, journal_max=None)
    limiter.charge(usd=1, user="anna")
    clock.advance("1000d")
    assert len(limiter.history("anna")) == 1
    assert backend.client.pttl(backend.key("{user:anna}:journal")) == -1
