"""A streaming chat that keeps each visitor inside their budget."""

import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from openai import AsyncOpenAI
from pydantic import BaseModel

from examples.chat import scripted
from redislimits import AsyncLimiter, AsyncTurn
from redislimits.web import TurnResponse, install

STATIC = Path(__file__).with_name("static")
LONGEST_PROMPT = 20_000  # characters
YEAR = 365 * 86_400

log = logging.getLogger(__name__)


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str


def prompt_of(messages: list[Message]) -> list[Any]:
    """The end of the conversation. All of it would cost more each turn, until none could be paid for."""
    if len(messages[-1].content) > LONGEST_PROMPT:
        raise HTTPException(413, f"A message can have at most {LONGEST_PROMPT:,} characters.")
    prompt, room = [], LONGEST_PROMPT
    for message in reversed(messages):
        if room > 0:
            prompt.append({"role": message.role, "content": message.content[-room:]})
            room -= len(message.content)
    return prompt[::-1]


def visitor(request: Request) -> uuid.UUID:
    """Stands in for a login: clearing the cookie makes a new user."""
    try:
        return uuid.UUID(request.cookies.get("visitor", ""))
    except ValueError:
        raise HTTPException(401, "Reload the page to start a session.") from None


def create_app(limiter: AsyncLimiter, openai: AsyncOpenAI, model: str) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with openai:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.mount("/static", StaticFiles(directory=STATIC))
    install(app, limiter, who=visitor)

    async def reply(turn: AsyncTurn, prompt: list[Any]) -> AsyncIterator[str]:
        began = False
        try:
            chunks = await openai.chat.completions.create(
                model=model, messages=prompt, stream=True, stream_options={"include_usage": True}
            )
            async for chunk in turn.stream(chunks):
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    began = True
                    yield text
        except Exception as error:
            if began:
                raise
            log.error("The model did not answer: %r", error)  # not for the browser: it may quote a balance
        if not began:
            await turn.cancel()  # the visitor gets their message back
            raise HTTPException(502, "The model did not answer.")

    @app.post("/chat")
    async def chat(request: Request, messages: Annotated[list[Message], Body(min_length=1)]) -> Response:
        prompt = prompt_of(messages)
        turn = limiter.turn(visitor(request), model=model, prompt=prompt)
        return TurnResponse(turn, reply(turn, prompt))

    @app.get("/model")
    async def about() -> dict[str, object]:
        return {"name": model, "scripted": model == scripted.MODEL}

    @app.get("/")
    async def page(request: Request) -> Response:
        response = FileResponse(STATIC / "index.html", headers={"Cache-Control": "no-store"})
        try:
            visitor(request)
        except HTTPException:
            # A strict cookie is not sent with a link from another site, which would make a new visitor.
            response.set_cookie("visitor", str(uuid.uuid4()), max_age=YEAR, httponly=True, samesite="lax")
        return response

    return app
