"""What a limiter books, for each kind of usage and of failure."""

import asyncio
import json
from decimal import Decimal
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
from botocore.exceptions import ClientError
from google import genai
from pydantic_ai.exceptions import ModelHTTPError
from starlette.exceptions import HTTPException

from redislimits import Limiter, Price, Total, Usage
from tests.pricing.helpers import JUNE, M
from tests.pricing.test_streams import answer
from tests.shared_data import shared_file

PROMPT = "x" * 400  # 100 tokens
ZEROS = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}


@pytest.fixture
def limiter(build):
    return build("memory://", Total(usd=9), prices={"m": M, "n": Price(input=1, output=1)})


def entries(limiter):
    return sorted((each.model, each.tokens, each.estimated) for each in limiter.history("anna"))


@pytest.mark.parametrize("number", range(16))
def test_known_answers(number):
    row = json.loads(shared_file("usage-shapes.jsonl").read_text().splitlines()[number])
    prices = row.get("prices", {})
    if isinstance(prices, list):
        prices = {(provider, model): price for provider, model, price in prices}
    limiter = Limiter("memory://", [Total(usd=9)], prices={"m": M, **prices}, clock=JUNE.timestamp)
    with limiter.turn("anna", **row["turn"]) as turn:
        if "record" in row:
            turn.record(row["record"])
        if "stream" in row:
            assert list(turn.stream(row["stream"])) == row["stream"]
        for step in row.get("steps", ()):
            turn.record(**step)
    history = limiter.history("anna")
    assert len(history) == row.get("entries", 1), row["case"]
    flags = {(entry.estimated, entry.cost_unknown) for entry in history}
    assert flags == {(row.get("estimated", False), row.get("cost_unknown", False))}, row["case"]
    if "cost_unknown" not in row:
        least, most = map(Decimal, row.get("usd_between") or [row["usd"]] * 2)
        assert least <= sum(entry.usd for entry in history) <= most, row["case"]


def test_each_model_of_a_stream_has_its_entry_and_its_windows(build):
    windows = (Total(usd=9), Total(usd=9, id="n", models=["n"]))
    limiter = build("memory://", *windows, prices={"m": M, "n": Price(input=1, output=1)})
    with limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        list(turn.stream(answer("a", 100) + answer("b", 200, "n") + answer("c", 300, "n")[:1]))
    assert entries(limiter) == [("m", 107, False), ("n", 207 + 110, True)]
    assert limiter.spending("anna")["n"].spent_usd == Decimal("0.000317")


def test_a_model_that_takes_over_from_ones_own_has_its_own_price(limiter):
    with limiter.turn("anna", model="m") as turn:
        list(turn.stream(answer("a", 100) + answer("b", 200, "gpt-4o")))
    costs = {entry.model: entry.usd for entry in limiter.history("anna")}
    assert costs == {"m": Decimal("0.000405"), "gpt-4o": Decimal("0.00057")}


def test_zeros_from_a_server_are_estimated_and_ones_own_are_not(limiter):
    with limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        turn.record(Usage(0, 0))
        assert turn.tokens == 0
        turn.record({"usage": ZEROS})
    assert entries(limiter) == [("m", 100, True)]


@pytest.mark.parametrize("window", [Total(usd=9), Total(tokens=9000)])
def test_a_charge_is_flagged_with_or_without_prices(build, window):
    limiter = build("memory://", window, prices={"m": M})
    limiter.charge({"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 5}, user="anna", model="m")
    assert entries(limiter) == [("m", 10, True)]


def test_a_wrapper_that_cannot_close_has_the_stream_inside_it_closed():
    class Wrapper:
        completion_stream = (word for word in ("one", "two"))

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.completion_stream)

    with Limiter("memory://", [Total(tokens=9000)]).turn("anna") as turn:
        next(turn.stream(Wrapper()))
    assert list(Wrapper.completion_stream) == []


def raised(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


def from_openai(url, status):
    client = openai.OpenAI(base_url=f"{url}/status/{status}", api_key="k", max_retries=0)
    return raised(lambda: client.chat.completions.create(model="m", messages=[]))


def after(earlier, error):
    error.__context__ = earlier
    return error


@pytest.fixture(scope="module")
def errors(url):
    refusing = f"{url}/status/400"
    claude = anthropic.Anthropic(base_url=refusing, api_key="k")
    gemini = genai.Client(api_key="k", http_options={"base_url": refusing})
    limited = from_openai(url, 429)
    free = [
        from_openai(url, 400),
        limited,
        raised(lambda: claude.messages.create(model="m", messages=[], max_tokens=1)),
        raised(lambda: gemini.models.generate_content(model="m", contents="hi")),
        raised(lambda: httpx2.post(refusing, json={}).raise_for_status()),
        ClientError({"ResponseMetadata": {"HTTPStatusCode": 400}}, "Converse"),
        ModelHTTPError(422, "m"),
        after(limited, HTTPException(502)),
        ExceptionGroup("tasks", [limited]),
    ]
    billed = [
        from_openai(url, 500),
        from_openai(url, 408),
        HTTPException(404),
        after(limited, openai.APITimeoutError(limited.request)),
        after(limited, TimeoutError()),
        ExceptionGroup("tasks", [limited, KeyError()]),
    ]
    return SimpleNamespace(free=free, billed=billed)


def spent_after(limiter, user, error):
    with pytest.raises(type(error)), limiter.turn(user, model="m", prompt=PROMPT, reserve_usd=1):
        raise error
    return limiter.spending(user).windows[0].spent_usd


def test_a_turn_that_ends_on_a_providers_4xx_costs_nothing(limiter, errors):
    assert [spent_after(limiter, n, error) for n, error in enumerate(errors.free)] == [0] * len(errors.free)


def test_any_other_failure_costs_the_prompt(limiter, errors):
    failures = [*errors.billed, after(errors.free[0], asyncio.CancelledError())]
    assert {spent_after(limiter, n, error) for n, error in enumerate(failures)} == {Decimal("0.0003")}


def test_what_was_recorded_before_a_4xx_is_charged(limiter, errors):
    with pytest.raises(openai.BadRequestError), limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        turn.record(Usage(7))
        raise errors.free[0]
    assert entries(limiter) == [("m", 7, False)]


@pytest.mark.parametrize(("chunks", "booked"), [([], []), (["x" * 40], [("m", 110, True)])])
def test_a_stream_is_free_only_if_turned_down_before_its_first_chunk(limiter, errors, chunks, booked):
    def failing():
        yield from chunks
        raise errors.free[0]

    with limiter.turn("anna", model="m", prompt=PROMPT) as turn, pytest.raises(openai.BadRequestError):
        list(turn.stream(failing()))
    assert entries(limiter) == booked
