"""OpenAI's and Anthropic's own clients, over real connections."""

import inspect
from contextlib import contextmanager
from decimal import Decimal

import anthropic
import openai
import pytest
from starlette.applications import Starlette

from redislimits import FirstUse, Limiter, Price
from redislimits.web import TurnResponse, install
from tests.awaited import Awaited, wait
from tests.servers import wait_until
from tests.web.provider import CACHED, INPUT, OUTPUT, TEXT
from tests.web.serving import serve

PRICES = {"m": Price(input=3, output=15, cache_read="0.30")}
COST = ((INPUT - CACHED) * 3 + CACHED * Decimal("0.30") + OUTPUT * 15) / 1_000_000


def done(result):
    return wait(result) if inspect.isawaitable(result) else result


class Api:
    def __init__(self, name, face):
        self.name, self.face = name, face
        self.sdk = anthropic if name.startswith("anthropic") else openai

    @contextmanager
    def client(self, url):
        """With the SDK's default retries."""
        name, path = ("Anthropic", "") if self.sdk is anthropic else ("OpenAI", "/v1")
        kind = getattr(self.sdk, name if self.face == "sync" else f"Async{name}")
        client = kind(base_url=url + path, api_key="test")
        try:
            yield client
        finally:
            done(client.close())

    def call(self, client, messages):
        request = {"model": "m", "messages": messages}
        match self.name:
            case "openai chat":
                usage = {"include_usage": True}
                return done(client.chat.completions.create(**request, stream=True, stream_options=usage))
            case "openai responses":
                return done(client.responses.create(model="m", input=messages, stream=True))
            case "anthropic":
                return done(client.messages.create(**request, max_tokens=999, stream=True))
            case "anthropic helper":
                manager = client.messages.stream(**request, max_tokens=999)
                return manager.__enter__() if self.face == "sync" else wait(manager.__aenter__())

    def meter(self, turn, chunks):
        """The SDK's own object goes to `turn.stream`, with no test wrapper between."""
        return turn.stream(chunks) if self.face == "sync" else Awaited(turn.inner.stream(chunks))


def text_of(chunk):
    if hasattr(chunk, "choices"):
        return "".join(choice.delta.content or "" for choice in chunk.choices)
    if chunk.type == "content_block_delta":
        return chunk.delta.text
    return chunk.delta if chunk.type == "response.output_text.delta" else ""


@pytest.fixture(params=["openai chat", "openai responses", "anthropic", "anthropic helper"])
def api(request, face):
    return Api(request.param, face)


@pytest.fixture
def limiter(build, server):
    return build(server.url, FirstUse("5h", usd=1), prices=PRICES)


def test_a_stream_is_charged_exactly(api, limiter, provider):
    messages = provider.answer().messages
    with api.client(provider.url) as client, limiter.turn("anna", model="m", prompt=messages) as turn:
        assert "".join(map(text_of, api.meter(turn, api.call(client, messages)))) == TEXT
    [entry] = limiter.history("anna")
    assert (entry.tokens, entry.usd, entry.estimated) == (INPUT + OUTPUT, COST, False)


@pytest.mark.parametrize("read", [True, False], ids=["partly read", "unread"])
def test_closing_our_stream_closes_the_providers(api, limiter, provider, read):
    answer = provider.answer(stall_at=1)
    with api.client(provider.url) as client, limiter.turn("anna", model="m", prompt=answer.messages) as turn:
        theirs = api.call(client, answer.messages)
        ours = api.meter(turn, theirs)
        if read:
            next(filter(text_of, ours))
        wait_until(lambda: answer.stalled)
        ours.close()
        assert theirs.response.is_closed
        wait_until(lambda: answer.hung_up, "the provider to see the connection close")
    [entry] = limiter.history("anna")
    assert entry.estimated
    assert 0 < entry.usd < COST


@pytest.fixture(scope="module")
def gateway():
    """An API in front of a model, whose only user has spent their five hours' budget."""
    app, requests = Starlette(), []

    def endpoint(request):
        requests.append(request.url.path)
        return TurnResponse(limiter.turn("anna"), ["never sent"])

    install(app)
    app.add_route("/v1/{api:path}", endpoint, methods=["POST"])
    with Limiter("memory://", [FirstUse("5h", usd=1)]) as limiter, serve(app) as url:
        limiter.charge(usd=1, user="anna")
        yield url, requests


def test_a_five_hour_429_is_raised_without_a_retry(api, gateway, monkeypatch):
    url, requests = gateway
    requests.clear()
    with api.client(url) as client:
        assert client.max_retries > 0
        # Should the SDK decide to retry, it must fail this test now, not in five hours.
        monkeypatch.setattr(client, "_calculate_retry_timeout", lambda *args, **keywords: 0)
        with pytest.raises(api.sdk.RateLimitError) as raised:
            api.call(client, [{"role": "user", "content": "Hello"}])
    assert len(requests) == 1
    assert int(raised.value.response.headers["retry-after"]) > 4 * 3600
    assert raised.value.response.json()["error"]["code"] == "spending_limit_reached"
