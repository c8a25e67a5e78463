"""TurnResponse, driven as a server drives it, so that a test chooses the moment of the disconnect."""

import asyncio
import inspect
import json
import threading
from decimal import Decimal

import anyio
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware

from redislimits import AsyncLimiter, FirstUse, Limiter, Usage
from redislimits.web import TurnResponse, install
from tests.awaited import wait
from tests.servers import wait_until

PROMPT = "p" * 400  # 100 tokens
WORD = "w" * 40  # 10 tokens
USAGE = {"usage": {"prompt_tokens": 700, "completion_tokens": 77}}


async def let_the_loop_catch_up():
    """Counted in rounds, not seconds, so that a busy machine makes no difference."""
    for _ in range(100):
        await asyncio.sleep(0)


class Model:
    """A provider's stream, sync or async. It is silent before chunk `stall_at`, until `go` is set."""

    def __init__(self, *chunks, stall_at=None):
        self._chunks, self._stall_at, self._read = chunks, stall_at, 0
        self.go = threading.Event()
        self.called = self.stalled = self.closed = False

    def __iter__(self):
        return self

    def __next__(self):
        if self._read == self._stall_at:
            self.stalled = True
            assert self.go.wait(20)
        if self._read == len(self._chunks):
            raise StopIteration
        chunk, self._read = self._chunks[self._read], self._read + 1
        if isinstance(chunk, Exception):
            raise chunk
        return chunk

    def close(self):
        self.closed = True


class AsyncModel(Model):
    def __aiter__(self):
        return self

    async def __anext__(self):
        while self._read == self._stall_at and not self.go.is_set():
            self.stalled = True
            await asyncio.sleep(0.005)
        if (chunk := next(self, None)) is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self):
        await asyncio.sleep(0)  # as a real connection would, which a second cancellation interrupts
        self.close()


def sync_reply(turn, model):
    model.called = True
    yield from (chunk for chunk in turn.stream(model) if isinstance(chunk, str))


async def async_reply(turn, model):
    model.called = True
    async for chunk in turn.stream(model):
        if isinstance(chunk, str):
            yield chunk


class Connection:
    """One request. Once the client has left, a 2.4 server raises from `send`; an older one ignores it."""

    def __init__(self, app, spec):
        self._app, self._spec = app, spec
        self.messages, self.on_end = [], lambda: None
        self.left = self.sends_fail = self._told = self._asked = False

    def leave(self):
        self.left = self.sends_fail = True

    def wait_until_told(self):
        wait_until(lambda: self._told, "the application to hear of the disconnect")
        wait(let_the_loop_catch_up())

    async def _receive(self):
        if not self._asked:
            self._asked = True
            return {"type": "http.request", "body": b""}
        while not self.left:
            await asyncio.sleep(0.005)
        self._told = True
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if self.sends_fail and self._spec == "2.4":
            raise BrokenPipeError
        if not self.sends_fail:
            self.messages.append(message)
            if self.ended:
                await asyncio.to_thread(self.on_end)

    async def run(self):
        scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
        await self._app(scope | {"asgi": {"spec_version": self._spec}}, self._receive, self._send)

    def start(self, run=None):
        async def spawn():
            return asyncio.create_task((run or self.run)())

        self.task = wait(spawn())
        return self

    def finish(self):
        wait_until(self.task.done, "the response to end")
        self.task.result()
        return self

    @property
    def status(self):
        return self.messages[0]["status"]

    @property
    def text(self):
        return b"".join(message.get("body", b"") for message in self.messages).decode()

    @property
    def ended(self):
        return self.messages[-1]["type"] == "http.response.body" and not self.messages[-1].get("more_body")


class Chat:
    def __init__(self, limiter, face, spec, middleware):
        self.limiter, self.face, self.spec, self.middleware = limiter, face, spec, middleware
        self.inner = getattr(limiter, "inner", limiter)
        self.model, self.reply = (Model, sync_reply) if face == "sync" else (AsyncModel, async_reply)

    def connect(self, model, *, begin=False, reply=None, prompt=PROMPT, **keywords):
        async def endpoint(request):
            turn = (self.inner.begin if begin else self.inner.turn)(
                "anna", model="m", prompt=prompt, reserve_usd="0.01"
            )
            turn = await turn if inspect.isawaitable(turn) else turn
            return TurnResponse(turn, (reply or self.reply)(turn, model), **keywords)

        app = Starlette()
        install(app)
        app.add_route("/", endpoint)
        if self.middleware:
            app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
        return Connection(app, self.spec)

    def leave(self, connection, model):
        """Leave while the model is silent. Only a blocking body has to wait for its next chunk."""
        wait_until(lambda: model.stalled)
        connection.leave()
        if not isinstance(model, AsyncModel):
            connection.wait_until_told()
            model.go.set()
        self.finish_without_client(connection)

    def finish_without_client(self, connection):
        try:
            connection.finish()
        except BrokenPipeError:  # the middleware's own sends are not ours to guard
            assert self.middleware

    def charges(self):
        assert self.limiter.spending("anna")["5h"].held_usd == 0
        return [(entry.tokens, entry.estimated) for entry in self.limiter.history("anna")]


@pytest.fixture(params=["2.3", "2.4", "2.3 middleware", "2.4 middleware"])
def chat(request, build, face, server):
    limiter = build(server.url, FirstUse("5h", usd=1, messages=10))
    return Chat(limiter, face, request.param[:3], "middleware" in request.param)


def test_a_whole_reply_is_charged_exactly_before_the_response_ends(chat):
    connection, seen = chat.connect(chat.model("Grüß ", "dich", USAGE), headers={"x-chat": "1"}), []
    connection.on_end = lambda: seen.append(chat.charges())
    connection.start().finish()
    assert (connection.status, connection.text) == (200, "Grüß dich")
    assert (b"x-chat", b"1") in connection.messages[0]["headers"]
    assert seen == [[(777, False)]]


def test_a_refusal_is_a_429_and_never_reaches_the_model(chat):
    chat.limiter.charge(usd=1, user="anna")
    model = chat.model(WORD)
    connection = chat.connect(model).start().finish()
    assert (connection.status, json.loads(connection.text)["error"]["windowId"]) == (429, "5h")
    assert not model.called


def test_a_client_that_left_before_admission_pays_nothing(chat, server):
    model = chat.model(WORD)
    connection = chat.connect(model)
    connection.leave()
    server.client.client_pause(20_000, all=False)  # admission takes longer than the news
    try:
        connection.start().wait_until_told()
    finally:
        server.client.client_unpause()
    chat.finish_without_client(connection)
    assert not model.called
    assert chat.charges() == []
    assert chat.limiter.spending("anna")["5h"].spent_messages == 0


def test_an_answer_that_the_endpoint_began_is_charged_and_closed_after_an_early_disconnect(chat):
    model = chat.model(WORD, WORD, USAGE)
    connection = chat.connect(model, begin=True)
    connection.leave()
    chat.finish_without_client(connection.start())
    [(tokens, _)] = chat.charges()
    assert tokens >= 110
    assert model.closed


@pytest.mark.parametrize("words", [0, 2])
def test_a_disconnect_charges_the_prompt_and_the_text_so_far(chat, words):
    model = chat.model(*[WORD] * 50, USAGE, stall_at=words)
    chat.leave(chat.connect(model).start(), model)
    read = words + (chat.face == "sync")
    assert chat.charges() == [(100 + 10 * read, True)]
    assert model.closed


def test_a_failed_send_alone_ends_the_turn(build, face, server):
    chat = Chat(build(server.url, FirstUse("5h", usd=1)), face, "2.4", middleware=False)
    model = chat.model(*[WORD] * 50, USAGE, stall_at=1)
    connection = chat.connect(model).start()
    wait_until(lambda: model.stalled)
    connection.sends_fail = True
    model.go.set()
    connection.finish()
    assert chat.charges() == [(120, True)]
    assert model.closed


@pytest.mark.parametrize(("prompt", "usd"), [(PROMPT, "0.0001"), (None, "0.01")], ids=["prompt", "no prompt"])
def test_leaving_while_the_model_is_being_called_is_not_free(chat, prompt, usd):
    async def call(turn, model):
        yield await anext(model)

    model = AsyncModel(WORD, stall_at=0)
    chat.leave(chat.connect(model, reply=call, prompt=prompt).start(), model)
    assert len(chat.charges()) == 1
    assert chat.limiter.spending("anna")["5h"].spent_usd == Decimal(usd)


def test_a_body_may_await_and_record_as_it_cleans_up(chat):
    async def careful(turn, model):
        try:
            yield WORD
            yield await anext(model)
        finally:
            await asyncio.sleep(0.02)
            turn.record(Usage(5, 6))

    model = AsyncModel(WORD, stall_at=0)
    chat.leave(chat.connect(model, reply=careful).start(), model)
    assert chat.charges() == [(11, False)]


def test_a_body_left_at_a_yield_is_closed_before_the_turn_settles(chat):
    def sync_body(turn, model):
        try:
            yield from model
        finally:
            turn.record(Usage(5, 6))

    async def async_body(turn, model):
        try:
            for chunk in model:
                yield chunk
        finally:
            turn.record(Usage(5, 6))

    body = sync_body if chat.face == "sync" else async_body
    connection = chat.connect(Model(*[WORD] * 50), reply=body, begin=True)
    connection.leave()
    chat.finish_without_client(connection.start())
    assert chat.charges() == [(11, False)]


def test_an_error_before_the_first_chunk_reaches_the_handlers(chat):
    connection = chat.connect(chat.model(HTTPException(502, "no model"))).start().finish()
    assert (connection.status, connection.text) == (502, "no model")
    assert chat.charges() == [(100, True)]


def test_an_error_in_mid_stream_is_charged_and_not_taken_for_a_disconnect(chat):
    model = chat.model(WORD, ConnectionResetError("the provider hung up"))
    connection = chat.connect(model).start()
    with pytest.raises(ConnectionResetError, match="the provider hung up"):
        connection.finish()
    assert connection.text == WORD
    assert chat.middleware or not connection.ended  # BaseHTTPMiddleware ends every response cleanly
    assert chat.charges() == [(110, True)]
    assert model.closed


@pytest.mark.parametrize("canceller", ["asyncio", "anyio"])
def test_a_cancelled_request_settles_before_it_ends(chat, canceller):
    model, scopes = chat.model(*[WORD] * 50, stall_at=1), []
    connection = chat.connect(model)

    async def run():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await connection.run()

    async def cancel():
        (connection.task if canceller == "asyncio" else scopes[0]).cancel()
        await let_the_loop_catch_up()

    connection.start(run)
    wait_until(lambda: model.stalled)
    wait(cancel())
    model.go.set()
    wait_until(connection.task.done)
    assert connection.task.cancelled() or scopes[0].cancelled_caught
    assert chat.charges() == [(110 + 10 * (chat.face == "sync"), True)]
    assert model.closed


def test_the_background_task_runs_after_settling(chat):
    seen = []
    task = BackgroundTask(lambda: seen.append(chat.charges()))
    connection = chat.connect(chat.model(USAGE), background=task).start().finish()
    assert (connection.status, connection.text) == (200, "")
    assert seen == [[(777, False)]]


def test_a_chunk_that_is_not_text_is_named_and_still_charged(chat):
    connection = chat.connect(chat.model(USAGE), reply=lambda turn, model: turn.stream(model), begin=True)
    with pytest.raises(TypeError, match="must yield text or bytes, got dict"):
        connection.start().finish()
    assert chat.charges() == [(777, False)]


def test_wrong_arguments_are_named():
    turn = Limiter("memory://").turn("anna")
    for content, kind in (async_reply, "function"), ("hello", "str"):
        with pytest.raises(TypeError, match=f"content must be an iterable of chunks.*got {kind}"):
            TurnResponse(turn, content)
    unawaited = AsyncLimiter("memory://").begin("anna")
    with pytest.raises(TypeError, match=r"an awaited limiter\.begin\(\), got coroutine"):
        TurnResponse(unawaited, [])
    unawaited.close()
