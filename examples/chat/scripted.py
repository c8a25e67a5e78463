"""An OpenAI-compatible endpoint with no model behind it: it streams fixed replies in turn."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from redislimits import Price

MODEL = "scripted"
PRICE = Price(input=2, output=20)

REPLIES = [
    "There is no model here: I read from a script, whatever you ask. The rest is real. This reply came "
    "through the OpenAI SDK, and its tokens were priced and charged to you as it ended. Keep talking, and "
    "watch your limits fill.",
    "Every turn is checked against all of your limits before the first word, in one round trip to the "
    "ledger. Press Stop while I am typing and you still pay for what was written, by an estimate, because "
    "the provider's own count never arrives.",
    "The notice above the input warns you as a limit gets close. Your browser is only told shares and "
    "reset times, never prices. A reply that has begun is always allowed to finish, even if it takes you "
    "over the limit.",
    "Once a limit is reached, the server refuses new turns with a 429 and the input is disabled. There is "
    "no need to reload: leave this page open, and it unlocks by itself when the limit resets.",
]

app = FastAPI(openapi_url=None)


@app.post("/chat/completions")
async def completions(request: dict[str, Any]) -> StreamingResponse:
    return StreamingResponse(events(request["messages"]), media_type="text/event-stream")


async def events(messages: list[dict[str, str]]) -> AsyncIterator[str]:
    def event(**fields: object) -> str:
        head = {"id": MODEL, "object": "chat.completion.chunk", "created": int(time.time()), "model": MODEL}
        return f"data: {json.dumps(head | fields)}\n\n"

    reply = REPLIES[sum(message["role"] == "assistant" for message in messages) % len(REPLIES)]
    for word in re.findall(r"\S+\s*", reply):
        await asyncio.sleep(0.02)
        yield event(choices=[{"index": 0, "delta": {"content": word}}])
    yield event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])

    read, written = sum(len(message["content"]) for message in messages) // 4, len(reply) // 4
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    yield event(choices=[], usage=usage)
    yield "data: [DONE]\n\n"
