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
from openai import APIError, AsyncOpenAI
from pydantic import BaseModel, Field

from examples.chat import scripted
from redislimits import AsyncLimiter, AsyncTurn
from redislimits.web import TurnResponse, install

STATIC = Path(__file__).with_name("static")

log = logging.getLogger(__name__)


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str = Field(max_length=20_000)


def visitor(request: Request) -> uuid.UUID:
    """Stands in for a login: clearing the cookie makes a new user."""
    try:
        return uuid.UUID(request.cookies.get("visitor", ""))
    except ValueError:
        raise HTTPException(401, "Reload the page to start a session.") from None


def create_app(limiter: AsyncLimiter, openai: AsyncOpenAI, model: str) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with limiter, openai:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.mount("/static", StaticFiles(directory=STATIC))
    app.mount("/scripted", scripted.app)
    install(app, limiter, who=visitor)

    async def reply(turn: AsyncTurn, prompt: list[Any]) -> AsyncIterator[str]:
        try:
            chunks = await openai.chat.completions.create(
                model=model, messages=prompt, stream=True, stream_options={"include_usage": True}
            )
        except APIError as error:
            await turn.cancel()  # no answer began, so the visitor gets their message back
            log.error("The model did not answer: %s", error)  # not for the browser: it may quote a balance
            raise HTTPException(502, "The model did not answer. Try again.") from error
        async for chunk in turn.stream(chunks):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                yield text

    @app.post("/chat")
    async def chat(request: Request, messages: Annotated[list[Message], Body(min_length=1)]) -> Response:
        prompt = [message.model_dump() for message in messages]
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
            response.set_cookie("visitor", str(uuid.uuid4()), httponly=True, samesite="strict")
        return response

    return app
