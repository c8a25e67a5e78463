"""The example chat, in Chromium."""

import re
import time
from decimal import Decimal
from uuid import uuid4

import pytest
from openai import AsyncOpenAI
from playwright.sync_api import expect

from examples.chat import scripted
from examples.chat.app import create_app
from redislimits import AsyncLimiter, FirstUse, Limiter, Price
from tests.servers import wait_until
from tests.web.provider import INPUT, OUTPUT, TEXT, WORDS
from tests.web.serving import Process, http, serve

CEILING = Decimal("0.4321")
# Each of the mock's answers then costs $0.1932, which is 44.7% of the ceiling.
PRICES = {"m": Price(input=46, output=400)}


class Chat:
    def __init__(self, page, url):
        self.page, self.user = page, uuid4()
        self.input, self.notice = page.get_by_label("Message", exact=True), page.get_by_role("status")
        self.questions, self.answers = page.locator(".user"), page.locator(".assistant")
        page.context.add_cookies([{"name": "visitor", "value": str(self.user), "url": url}])
        page.goto(url)
        expect(page.get_by_role("progressbar").first).to_be_visible()

    def send(self, text):
        expect(self.page.get_by_role("button", name="Send")).to_be_visible()
        self.input.fill(text)
        self.input.press("Enter")


@pytest.fixture
def ledger(server, namespace, clock):
    clock.set(time.time())  # to agree with uvicorn's Date header
    with Limiter(server.url, [FirstUse("5h", usd=CEILING)], namespace=namespace, clock=clock) as limiter:
        yield limiter


@pytest.fixture
def sent():
    """Every header and body that the server sent."""
    return []


@pytest.fixture
def chat(page, ledger, server, namespace, clock, provider, sent):
    options = {"namespace": namespace, "clock": clock, "prices": PRICES, "timeout": 10}
    limiter = AsyncLimiter(server.url, [FirstUse("5h", usd=CEILING)], **options)
    app = create_app(limiter, AsyncOpenAI(base_url=f"{provider.url}/v1", api_key="test"), "m")

    async def recorded(scope, receive, send):
        async def record(message):
            sent.append((scope.get("path"), message))
            await send(message)

        await app(scope, receive, record)

    page.clock.install()
    with serve(recorded) as url:
        yield Chat(page, url)


def assert_no_dollars(sent, *amounts):
    """Neither a price in words, nor a field for one, nor any of the amounts, in dollars or micro-dollars."""
    for path, message in sent:
        body = message.get("body", b"").decode()
        headers = " ".join(value.decode() for name, value in message.get("headers", ()) if name != b"etag")
        assert not re.search(r"\$\s*\d", body + headers), path
        assert not re.search(r'(?i)"\w*(usd|cost|price|dollar)\w*":', body), path
        numbers = set(map(Decimal, re.findall(r"\d+(?:\.\d+)?", body)))
        assert not numbers & {amount * scale for amount in amounts for scale in (1, 10**6)}, path


def test_from_warning_to_exhausted_to_usable_again(chat, provider, ledger, clock, sent):
    for _ in range(2):
        chat.send(provider.answer().prompt)
    expect(chat.notice).to_have_text("89% of your 5-hour limit used")
    expect(chat.input).to_be_enabled()

    chat.send(provider.answer().prompt)
    expect(chat.notice).to_have_text(re.compile("^5-hour limit reached, resets "))
    expect(chat.input).to_be_disabled()

    clock.advance("5h")
    chat.page.clock.fast_forward("05:00:00")
    expect(chat.input).to_be_enabled()
    expect(chat.notice).to_be_empty()
    chat.send(provider.answer().prompt)
    expect(chat.page.get_by_text("44% used")).to_be_visible()
    expect(chat.answers).to_have_text([TEXT] * 4)

    cost = ledger.history(chat.user)[0].usd
    assert {"/", "/chat", "/spending", "/spending-notice.js"} <= {path for path, _ in sent}
    assert_no_dollars(sent, CEILING, cost, 2 * cost, 3 * cost, CEILING - cost, CEILING - 2 * cost)


def test_refused_text_returns_to_the_input(chat, provider, ledger, sent):
    ledger.charge(usd=CEILING, user=chat.user)  # in another tab, say
    answer = provider.answer()
    chat.send(answer.prompt)
    expect(chat.input).to_be_disabled()
    expect(chat.input).to_have_value(answer.prompt)
    expect(chat.questions).to_have_count(0)
    assert answer.requests == 0
    assert 429 in [message.get("status") for _, message in sent]
    assert_no_dollars(sent, CEILING)


def test_stopping_keeps_the_text_so_far_and_pays_for_it(chat, provider, ledger):
    answer = provider.answer(stall_at=2)
    chat.send(answer.prompt)
    expect(chat.answers).to_have_text("".join(WORDS[:2]))
    chat.page.get_by_role("button", name="Stop").click()
    [entry] = wait_until(lambda: ledger.history(chat.user), "the charge")
    assert entry.estimated
    wait_until(lambda: answer.hung_up, "the provider's connection to close")
    expect(chat.answers).to_have_text("".join(WORDS[:2]))


def test_a_providers_error_costs_nothing_and_is_not_passed_on(chat, provider, ledger, sent):
    answer = provider.answer(status=402)
    chat.send(answer.prompt)
    expect(chat.page.get_by_role("alert")).to_have_text("The model did not answer. Try again.")
    expect(chat.input).to_have_value(answer.prompt)
    assert ledger.history(chat.user) == []
    assert_no_dollars(sent)


def test_the_environment_chooses_the_endpoint_and_the_ledger(own_server, provider):
    settings = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_MODEL": "m", "REDIS_URL": own_server.url}
    user = uuid4()
    with Process("examples.chat --port {port} --price 1 2", **settings) as example:
        assert http.get(f"{example.wait().url}/model").json() == {"name": "m", "scripted": False}
        messages, cookie = provider.answer().messages, {"Cookie": f"visitor={user}"}
        assert http.post(f"{example.url}/chat", json=messages, headers=cookie).text == TEXT
    with Limiter(own_server.url, [FirstUse("2m", usd=1)], namespace="example-chat") as ledger:
        assert ledger.spending(user)["2m"].spent_usd * 10**6 == INPUT + 2 * OUTPUT


def test_the_documented_command_starts_a_scripted_chat(page):
    with Process("examples.chat --port {port}") as example:
        page.goto(example.wait().url)
        expect(page.get_by_text("Scripted replies: no model is called")).to_be_visible()
        page.get_by_label("Message", exact=True).fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant")).to_have_text(scripted.REPLIES[0])
        expect(page.get_by_text("29 left")).to_be_visible()
