"""Calls that a TurnResponse's body makes through a metered client are steps of its turn."""

from decimal import Decimal

import pytest
from openai import AsyncOpenAI, OpenAI
from starlette.applications import Starlette
from starlette.testclient import TestClient

from examples.provider import Provider, Reply
from redislimits import AsyncLimiter, Limiter, Price, Total
from redislimits.web import TurnResponse, install

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100}
TEXT = Reply().text


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


def limiter_of(kind, usd=1):
    return kind("memory://", [Total(usd=usd, messages=9)], prices={"m": Price(input=3, output=15)})


def two_calls(limiter, provider, face):
    options = {"base_url": f"{provider.url}/v1", "api_key": "test"}

    def blocking():
        with OpenAI(**options, http_client=limiter.http_client()) as openai:
            for _ in range(2):
                yield openai.chat.completions.create(**REQUEST).choices[0].message.content

    async def asynchronous():
        async with AsyncOpenAI(**options, http_client=limiter.async_http_client()) as openai:
            for _ in range(2):
                yield (await openai.chat.completions.create(**REQUEST)).choices[0].message.content

    return blocking() if face == "sync" else asynchronous()


def get(limiter, endpoint):
    """The response, and then the reading of anna's window."""
    app = Starlette()
    install(app, limiter, who=lambda request: "anna")
    app.add_route("/", endpoint)
    with TestClient(app) as client:
        return client.get("/"), client.get("/spending").json()["windows"][0]


@pytest.mark.parametrize("begun", [False, True], ids=["turn", "begin"])
@pytest.mark.parametrize(("kind", "face"), [(Limiter, "sync"), (Limiter, "async"), (AsyncLimiter, "async")])
def test_the_turn_is_current_before_and_after_a_yield(provider, kind, face, begun):
    limiter, turns = limiter_of(kind), []

    async def endpoint(request):
        turn = limiter.begin("anna") if begun else limiter.turn("anna")
        turns.append(await turn if begun and kind is AsyncLimiter else turn)
        return TurnResponse(turns[0], two_calls(limiter, provider, face))

    response, window = get(limiter, endpoint)
    assert response.text == TEXT * 2
    assert turns[0].cost_usd == provider.usd > 0
    assert (window["share"], window["remaining"]) == (pytest.approx(1 / 9), 8)


def test_a_turn_that_a_sync_body_enters_stays_current_after_a_yield(provider):
    limiter = limiter_of(Limiter)

    def body():
        with limiter.turn("ben"):
            yield from two_calls(limiter, provider, "sync")

    get(limiter, lambda request: TurnResponse(limiter.turn("anna"), body()))
    assert limiter.spending("ben")["total"].spent_usd == provider.usd > 0


def test_a_call_that_is_refused_before_the_first_chunk_is_our_429(provider, face):
    limiter = limiter_of(Limiter if face == "sync" else AsyncLimiter, usd=Decimal("0.001"))
    response, _ = get(
        limiter, lambda _: TurnResponse(limiter.turn("anna"), two_calls(limiter, provider, face))
    )
    assert (response.status_code, response.json()["error"]["reason"]) == (429, "reserve")
    assert provider.requests == []
