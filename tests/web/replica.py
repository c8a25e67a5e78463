"""A chat server for uvicorn, with a route for each way of handing a turn to a response."""

import asyncio
import os
from pathlib import Path

from fastapi import FastAPI, Request
from openai import AsyncOpenAI, OpenAI

from redislimits import AsyncLimiter, FirstUse, Limiter, Price, TurnRules
from redislimits.web import TurnResponse, install

REQUEST = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}


def limiter_of(kind, redis, clock_file):
    """The time is a file's, so that a test decides when every process's leases lapse."""
    return kind(
        redis,
        [FirstUse("5h", usd=10), FirstUse("5h", usd=10, scope="service")],
        turn=TurnRules(lease="600ms"),
        prices={"m": Price(input=1, output=1)},
        namespace="web-replicas",
        clock=lambda: Path(clock_file).stat().st_mtime,
        timeout=10,
    )


def create_app():
    settings = os.environ["REDIS_URL"], os.environ["CLOCK_FILE"]
    limiter, blocking = limiter_of(AsyncLimiter, *settings), limiter_of(Limiter, *settings)
    create, create_blocking = AsyncOpenAI().chat.completions.create, OpenAI().chat.completions.create
    app = FastAPI()
    install(app)

    def terms(messages):
        return {"user": messages[0]["content"], "model": "m", "prompt": messages, "reserve_usd": "0.01"}

    async def texts(turn, messages, chunks=None):
        async for chunk in turn.stream(chunks or await create(messages=messages, **REQUEST)):
            yield "".join(choice.delta.content or "" for choice in chunk.choices)

    @app.post("/async")
    async def asynchronous(messages: list[dict]):
        turn = limiter.turn(**terms(messages))
        return TurnResponse(turn, texts(turn, messages))

    @app.post("/begun")
    async def begun(request: Request, messages: list[dict], outwait: bool = False):
        turn = await limiter.begin(**terms(messages))
        chunks = await create(messages=messages, **REQUEST)
        while outwait and not await request.is_disconnected():
            await asyncio.sleep(0.01)
        return TurnResponse(turn, texts(turn, messages, chunks))

    @app.post("/sync")
    def synchronous(messages: list[dict]):
        def reply():
            for chunk in turn.stream(create_blocking(messages=messages, **REQUEST)):
                yield "".join(choice.delta.content or "" for choice in chunk.choices)

        turn = blocking.turn(**terms(messages))
        return TurnResponse(turn, reply())

    return app
