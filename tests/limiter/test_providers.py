"""Whose price a step gets."""

from decimal import Decimal

import pytest

from redislimits import Price, Total, Usage
from tests.limiter.common import chunk

MILLION = 10**6
OWN = {("Acme", "small"): Price(input=1, output=0), ("acme", "large"): Price(input=7, output=0)}


def answer(model):
    return {"model": model, "usage": {"prompt_tokens": MILLION, "completion_tokens": 0}}


@pytest.fixture
def booked(build):
    def booked(turn_keywords, *args, **keywords):
        limiter = build("memory://", Total(usd=99), prices=OWN)
        with limiter.turn("anna", **turn_keywords) as turn:
            turn.record(*args, **keywords)
        (entry,) = limiter.history("anna")
        return entry.provider, entry.model, entry.usd

    return booked


@pytest.mark.parametrize("turn", [{"provider": "acme"}, {"provider": "acme", "model": "small"}])
def test_a_step_that_names_a_model_keeps_the_turns_provider(booked, turn):
    assert booked(turn, Usage(MILLION), model="large") == ("acme", "large", 7)
    assert booked(turn, answer("large")) == ("acme", "large", 7)


def test_a_step_on_another_providers_model_has_its_own_price(booked):
    turn = {"provider": "anthropic", "model": "claude-sonnet-4-5"}
    assert booked(turn, answer("gpt-4o-mini")) == (None, "gpt-4o-mini", Decimal("0.15"))
    assert booked(turn, Usage(MILLION), model="gpt-4o-mini") == (None, "gpt-4o-mini", Decimal("0.15"))


def test_an_answering_name_with_no_price_falls_back_on_the_turns(booked):
    assert booked({"provider": "ACME", "model": "small"}, answer("build-1234x")) == ("ACME", "small", 1)


def test_an_answering_name_is_made_fit_for_the_journal(booked):
    assert booked({}, answer("odd\ud800" + "x" * 10_000))[1] == "odd?" + "x" * 508


def test_a_streams_own_labels_outrank_the_turns(build):
    limiter = build("memory://", Total(usd=99), prices=OWN)
    with limiter.turn("anna", model="gpt-4o") as turn:
        list(turn.stream([chunk(usage=(MILLION, 0))], model="large", provider="acme", kind="title"))
    assert [(each.kind, each.provider, each.usd) for each in limiter.history("anna")] == [
        ("title", "acme", 7)
    ]
