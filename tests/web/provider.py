"""A model provider that streams in OpenAI's and Anthropic's formats, and can stall in mid-answer."""

import asyncio
import json
import uuid
from dataclasses import dataclass, field

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

DIGITS_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")
WORDS = ["Nine ", "tall ", "ships ", "sail ", "west."]
TEXT = "".join(WORDS)
# Far from any estimate, so that a test can tell which was charged.
INPUT, CACHED, OUTPUT = 1200, 200, 345


@dataclass
class Answer:
    """One answer, found by its prompt. It waits before word `stall_at` until that is changed."""

    stall_at: int | None = None
    repeat: bool = False  # go on with the words for ever
    status: int = 200
    # 32 letters, estimated as 8 tokens
    prompt: str = field(default_factory=lambda: uuid.uuid4().hex.translate(DIGITS_TO_LETTERS))
    requests: int = 0
    stalled: bool = False
    hung_up: bool = False

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]

    async def words(self):
        try:
            for number, word in enumerate(WORDS):
                while self.stall_at == number:
                    self.stalled = True
                    await asyncio.sleep(0.01)
                yield word
            while self.repeat:
                await asyncio.sleep(0.01)
                yield "On. "
        except (asyncio.CancelledError, GeneratorExit):
            self.hung_up = True
            raise


async def openai_chat(request, words):
    head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": request["model"]}
    async for word in words:
        yield head | {"choices": [{"index": 0, "delta": {"content": word}}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    if request.get("stream_options", {}).get("include_usage"):
        usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
        yield head | {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": CACHED}}}


async def openai_responses(request, words):
    response = {"id": "r1", "object": "response", "created_at": 1, "model": request["model"], "output": []}
    yield {"type": "response.created", "response": response}
    async for word in words:
        yield {"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": word}
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    usage["input_tokens_details"] = {"cached_tokens": CACHED}
    yield {"type": "response.completed", "response": response | {"usage": usage}}


async def anthropic_messages(request, words):
    message = {"id": "m1", "type": "message", "role": "assistant", "model": request["model"], "content": []}
    usage = {"input_tokens": INPUT - CACHED, "cache_read_input_tokens": CACHED, "output_tokens": 1}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    async for word in words:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": OUTPUT}}
    yield {"type": "message_stop"}


FORMATS = {
    "/v1/chat/completions": openai_chat,
    "/v1/responses": openai_responses,
    "/v1/messages": anthropic_messages,
}


async def server_sent(events):
    async for event in events:
        name = f"event: {event['type']}\n" if "type" in event else ""
        yield f"{name}data: {json.dumps(event)}\n\n"


class Provider:
    url = None

    def __init__(self):
        self.app = Starlette(routes=[Route(path, self._stream, methods=["POST"]) for path in FORMATS])
        self._answers = {}

    def answer(self, **script):
        answer = Answer(**script)
        self._answers[answer.prompt] = answer
        return answer

    async def _stream(self, request):
        body = await request.json()
        answer = self._answers[(body.get("messages") or body["input"])[-1]["content"]]
        answer.requests += 1
        if answer.status != 200:
            return JSONResponse({"error": {"message": "Your balance is $0.00."}}, answer.status)
        events = FORMATS[request.url.path](body, answer.words())
        return StreamingResponse(server_sent(events), media_type="text/event-stream")
