"""Turns that size themselves, reserve step by step and fall back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from redislimits import (
    Calendar,
    LimitExceeded,
    Price,
    Rolling,
    Total,
    TurnClosed,
    TurnRules,
    UnpricedModel,
    Usage,
)
from redislimits.errors import InvalidWindow
from tests.limiter.common import refusal, spend

PRICES = {"m": Price(input=3, output=15), "cheap": Price(input="0.15", output="0.6")}
PROMPT = "word " * 80


def held(limiter, user="anna", **keywords):
    return [reading.held_usd for reading in limiter.spending(user, **keywords)]


def test_the_cap_is_what_the_budget_pays_for(make):
    limiter = make(Total(usd="0.03"), prices=PRICES)
    turn = limiter.begin("anna", model="m", max_output_tokens=4096)
    assert (turn.max_output_tokens, held(limiter)) == (2000, [Decimal("0.03")])
    turn.cancel()
    assert limiter.begin("anna", model="m", max_output_tokens=100).max_output_tokens == 100
    assert limiter.begin("ben").max_output_tokens is None


def test_a_cap_under_the_floor_is_refused(make):
    limiter = make(Total(usd="0.003"), prices=PRICES)
    refused = refusal(limiter, model="m", max_output_tokens=4096)
    assert (refused.reason, refused.retry_after, held(limiter)) == ("reserve", None, [0])
    assert limiter.begin("anna", model="m", max_output_tokens=200).max_output_tokens == 200
    lenient = make(Total(usd="0.003"), prices=PRICES, turn=TurnRules(min_output_tokens=10))
    assert lenient.begin("ben", model="m", max_output_tokens=4096).max_output_tokens == 200


def test_tokens_bound_the_cap_and_need_no_model(make):
    limiter = make(Total(tokens=1000))
    assert limiter.begin("anna", max_output_tokens=4096).max_output_tokens == 1000
    turn = limiter.begin("ben", prompt=PROMPT, reserve_tokens=50, max_output_tokens=4096)
    assert 800 < turn.max_output_tokens < 900
    assert limiter.spending("ben")["total"].held_tokens == 1000


def test_the_tightest_scope_sets_the_cap_and_every_scope_holds_just_that(make):
    limiter = make(Total(usd=1), Total(usd="0.001", scope="service"), prices=PRICES)
    turn = limiter.begin("anna", model="cheap", max_output_tokens=4096)
    assert (turn.max_output_tokens, held(limiter)) == (1666, [Decimal("0.001")] * 2)


def test_a_sized_turn_that_records_nothing_costs_what_it_held(make):
    limiter = make(Total(usd=1), prices=PRICES)
    assert limiter.begin("anna", model="m", max_output_tokens=1000).settle()["total"].spent_usd == Decimal(
        "0.015"
    )


def test_an_unchecked_turn_gets_its_whole_cap(make):
    turn = make(Total(usd=0), prices=PRICES).begin("anna", model="m", max_output_tokens=4096, check=False)
    assert (turn.max_output_tokens, turn.reserve(5, max_output_tokens=999)) == (4096, 999)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"max_output_tokens": 100}, ValueError, "pass model="),
        ({"model": "m", "max_output_tokens": 0}, ValueError, "at least 1"),
        ({"model": "m", "max_output_tokens": "9"}, TypeError, "whole number"),
        ({"model": "m", "fallback": "cheap"}, TypeError, "a list"),
        ({"fallback": ["cheap"]}, ValueError, "pass model="),
        ({"model": "m", "fallback": ["nobody's"]}, UnpricedModel, "nobody's"),
        ({"wait": "soon"}, ValueError, "wait"),
        ({"tags": {str(number): "x" for number in range(17)}}, ValueError, "at most 16"),
        ({"tags": {"feature": None}}, TypeError, "a tag's value"),
    ],
)
def test_bad_arguments_name_the_fix(build, keywords, error, message):
    with pytest.raises(error, match=message):
        build("memory://", Total(usd=1), prices=PRICES).begin("anna", **keywords)


def test_five_agents_that_reserve_each_step_spend_exactly_the_budget(make):
    limiter, start = make(Total(usd=1)), threading.Barrier(5)

    def agent(_):
        turn = limiter.begin("anna")
        start.wait()
        with turn, pytest.raises(LimitExceeded):
            while True:
                turn.reserve("0.1")
                turn.record(usd="0.1")

    with ThreadPoolExecutor(5) as agents:
        list(agents.map(agent, range(5)))
    assert sum(entry.usd for entry in limiter.history("anna") if not entry.estimated) == 1
    assert limiter.spending("anna")["total"].spent_usd == 1


def test_reserve_raises_the_hold_to_what_is_recorded_plus_the_step(make):
    limiter = make(Total(usd=10, messages=1), Total(usd=5, scope="service"))
    turn = limiter.begin("anna", reserve_usd=2)
    turn.reserve(1)
    assert held(limiter) == [2, 2]
    turn.record(usd=2)
    turn.reserve(1)
    turn.checkpoint()
    assert held(limiter) == [3, 3]
    with pytest.raises(LimitExceeded) as caught:
        turn.reserve(4)
    assert (caught.value.window_id, caught.value.reason, held(limiter)) == (
        "service-total",
        "reserve",
        [3, 3],
    )
    assert turn.reserve(model="m", max_output_tokens=5_000_000) == 3_000_000
    assert held(limiter) == [5, 5]
    spending = turn.settle()
    assert (spending["total"].spent_usd, spending["total"].spent_messages) == (2, 1)
    with pytest.raises(TurnClosed):
        turn.reserve(1)


def test_reserve_heeds_blocks_but_not_the_rules_for_starting(make):
    limiter = make(Total(usd=1), turn=TurnRules(max_concurrent=1, min_remaining_usd="0.9"))
    turn = limiter.begin("anna")
    limiter.charge(usd="0.5", user="anna")
    turn.reserve("0.5")
    limiter.set_user_settings("anna", blocked=True)
    with pytest.raises(LimitExceeded, match="paused"):
        turn.reserve()


def test_reserve_after_a_lapse_counts_what_was_billed_once(make, clock):
    limiter = make(Total(usd=3))
    turn = limiter.begin("anna")
    turn.record(usd=2)
    turn.checkpoint()
    clock.advance("1m")
    assert limiter.spending("anna")["total"].spent_usd == 2
    turn.reserve(1)
    assert held(limiter) == [1]


OPUS = Total(usd=1, models=["*opus*"], id="opus")


def test_a_full_window_for_one_model_falls_back_to_another(make):
    limiter = make(OPUS, Total(usd=10))
    limiter.charge(usd=1, user="anna", model="claude-opus-4-6")
    with limiter.turn("anna", model="claude-opus-4-6", fallback=["claude-haiku-4-5"], reserve_usd=1) as turn:
        assert (turn.model, held(limiter)) == ("claude-haiku-4-5", [0, 1])
        turn.record(Usage(1_000_000))
    assert [(each.spent_usd, each.spent_messages) for each in limiter.spending("anna")] == [(1, 0), (2, 1)]


def test_with_no_model_left_the_refusal_has_the_shortest_wait(make):
    limiter = make(OPUS, Rolling("1h", usd=1, models=["*haiku*"], id="haiku"))
    for model in "claude-opus-4-6", "claude-haiku-4-5":
        limiter.charge(usd=1, user="anna", model=model)
    refused = refusal(limiter, model="claude-opus-4-6", fallback=["claude-haiku-4-5"])
    assert (refused.window_id, refused.retry_after) == ("haiku", 3600)


@pytest.mark.parametrize(
    ("patterns", "model", "counts"),
    [
        (["!llama-*"], "llama-3", False),
        (["!llama-*"], "groq/Llama-3", False),
        (["!llama-*"], "gpt-4o", True),
        (["gpt-5*", "!gpt-5-mini"], "openai:GPT-5-mini", False),
        (["openai/gpt-5*"], "gpt-5.1", True),
        (["claude-opus-*"], "us.anthropic.claude-opus-4-6", True),
    ],
)
def test_patterns(build, patterns, model, counts):
    limiter = build("memory://", Total(usd=1, models=patterns, id="some"), unpriced="ignore")
    assert limiter.charge(usd=1, user="anna", model=model)["some"].spent_usd == counts
    assert limiter.spending("anna").state == "ok"
    assert limiter.spending("anna", model=model).state == ("exhausted" if counts else "ok")


def test_a_window_counts_only_its_models_steps_also_when_the_lease_lapses(make, clock):
    limiter = make(Rolling("1h", usd=9, models=["*opus*"], id="opus", scope="service"), Total(usd=9))
    turn = limiter.begin("anna")
    turn.record(usd=1, model="claude-opus-4-6")
    turn.record(usd=2, model="gpt-4o")
    turn.checkpoint()
    assert held(limiter) == [1, 3]
    clock.advance("1m")
    assert [each.spent_usd for each in limiter.spending("anna")] == [1, 3]
    turn.record({"model": "claude-opus-4-6", "usage": {"input_tokens": 200_000, "output_tokens": 0}}, usd=1)
    assert [each.spent_usd for each in turn.settle()] == [2, 4]


def test_reserve_takes_a_message_when_it_first_names_a_model(make):
    limiter = make(Calendar("day", messages=1, models=["m"], id="best"), Total(usd=1, scope="service"))
    with limiter.turn("anna") as turn:
        with pytest.raises(LimitExceeded):
            turn.reserve(2, model="m")
        assert limiter.spending("anna")["best"].spent_messages == 0
        turn.reserve(model="m"), turn.reserve(model="m")
        turn.record(Usage(5), model="m")
    assert limiter.spending("anna")["best"].spent_messages == 1
    with limiter.turn("anna") as turn, pytest.raises(LimitExceeded, match="best"):
        turn.reserve(model="m")


def test_a_window_for_some_models_takes_personal_limits_and_resets(make):
    limiter = make(OPUS)
    spend(limiter, usd=1, model="claude-opus-4-6")
    limiter.charge(usd=1, user="anna", model="claude-opus-4-6")
    limiter.set_user_settings("anna", limits={"opus": 5})
    assert limiter.spending("anna")["opus"].remaining_usd == 4
    limiter.reset_window("opus", user="anna")
    assert limiter.spending("anna")["opus"].remaining_usd == 5


def test_a_turn_that_reserves_after_midnight_spends_the_new_days_room(make, clock):
    limiter = make(Calendar("day", usd=1), turn=TurnRules(lease="3h", max_duration=None))
    clock.advance("23h")
    turns = [limiter.begin("anna") for _ in range(2)]
    clock.advance("2h")
    turns[0].reserve(usd="0.8")
    turns[0].record(usd="0.8")
    assert turns[0].settle()["day"].spent_usd == Decimal("0.8")
    with pytest.raises(LimitExceeded):
        turns[1].reserve(usd="0.8")


def test_a_step_is_priced_as_the_model_that_was_reserved_for_it(make):
    turn = make(Total(usd=10), prices=PRICES).begin("anna", model="cheap")
    turn.reserve(model="m", max_output_tokens=1000)
    turn.record(Usage(0, 1000))
    assert turn.cost_usd == Decimal("0.015")


def test_a_turn_that_ends_on_its_own_refused_step_costs_nothing(make):
    limiter = make(Total(usd=1), prices=PRICES)
    with pytest.raises(LimitExceeded), limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        turn.reserve(usd=2)
    assert limiter.spending("anna")["total"].spent_usd == 0


@pytest.mark.parametrize("pattern", ["anthropic/*", "openai:*", "anthropic.*", "!us.anthropic.*", "!"])
def test_a_pattern_that_is_only_a_prefix_is_an_error(pattern):
    with pytest.raises(InvalidWindow, match="names no model"):
        Total(usd=1, id="some", models=["*", "llama3:*", pattern])
    assert Total(usd=1, id="some", models=["*", "llama3:*"]).models
