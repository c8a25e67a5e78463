from decimal import Decimal
from typing import Any

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import (
    Response,
    ResponseAudioDeltaEvent,
    ResponseCompletedEvent,
    ResponseCreatedEvent,
    ResponseFunctionCallArgumentsDeltaEvent,
    ResponseIncompleteEvent,
    ResponseOutputItemAddedEvent,
    ResponseOutputItemDoneEvent,
    ResponseReasoningSummaryTextDeltaEvent,
    ResponseTextDeltaEvent,
    ResponseTextDoneEvent,
)
from pydantic import BaseModel

from redislimits.pricing import Pricer, Usage
from tests.pricing.helpers import both_forms, in_form, metered

MODEL = "gpt-4o-2024-08-06"
HEAD = {"id": "c1", "created": 1, "model": MODEL}
CHAT_USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "total_tokens": 1100,
    "prompt_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 50},
    "completion_tokens_details": {"reasoning_tokens": 60},
}
RESPONSES_USAGE = {
    "input_tokens": 1000,
    "output_tokens": 100,
    "total_tokens": 1100,
    "input_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 50},
    "output_tokens_details": {"reasoning_tokens": 60},
}
EXACT = Usage(1000, 100, 400, 50)
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
SEARCH = {
    "type": "web_search_call",
    "id": "s",
    "status": "completed",
    "action": {"type": "search", "query": "q"},
}


def completion(**usage: Any) -> ChatCompletion:
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "tool_calls": [call] * 2}}
    return ChatCompletion.model_validate(
        {**HEAD, "object": "chat.completion", "choices": [choice], "usage": {**CHAT_USAGE, **usage}}
    )


def chunk(delta: dict[str, Any] | None, finish: str | None = None, **rest: Any) -> ChatCompletionChunk:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return ChatCompletionChunk.model_validate(
        {**HEAD, "object": "chat.completion.chunk", "choices": choices, **rest}
    )


def chat_stream() -> list[ChatCompletionChunk]:
    first = {"index": 0, "id": "1", "type": "function", "function": {"name": "find", "arguments": ""}}
    return [
        chunk({"role": "assistant", "reasoning_content": "r" * 20}),
        chunk({"content": "x" * 40}),
        chunk({"tool_calls": [first]}),
        chunk({"tool_calls": [{"index": 0, "function": {"arguments": '{"q": "abcdefg"}'}}]}),
        chunk({}, "tool_calls"),
        chunk(None, usage=CHAT_USAGE),
    ]


def response(*output: object, usage: object = RESPONSES_USAGE) -> Response:
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    head = {"id": "r1", "created_at": 1, "object": "response", "model": MODEL}
    return Response.model_validate({**head, **settings, "output": output, "usage": usage})


def responses_stream() -> list[BaseModel]:
    place = {"item_id": "i", "output_index": 0, "content_index": 0, "summary_index": 0, "logprobs": []}
    events: list[tuple[type[BaseModel], str, dict[str, Any]]] = [
        (ResponseCreatedEvent, "created", {"response": response(usage=None)}),
        (ResponseReasoningSummaryTextDeltaEvent, "reasoning_summary_text.delta", {"delta": "r" * 20}),
        (ResponseOutputItemDoneEvent, "output_item.done", {"item": SEARCH}),
        (ResponseTextDeltaEvent, "output_text.delta", {"delta": "x" * 40}),
        (ResponseTextDoneEvent, "output_text.done", {"text": "x" * 40}),
        (ResponseAudioDeltaEvent, "audio.delta", {"delta": "QUJD" * 1000}),
        (ResponseOutputItemAddedEvent, "output_item.added", {"item": CALL}),
        (ResponseFunctionCallArgumentsDeltaEvent, "function_call_arguments.delta", {"delta": "a" * 20}),
        (ResponseOutputItemDoneEvent, "output_item.done", {"item": CALL}),
        (ResponseCompletedEvent, "completed", {"response": response(SEARCH, CALL)}),
    ]
    return [
        event.model_validate({"type": f"response.{kind}", "sequence_number": 0, **place, **fields})
        for event, kind, fields in events
    ]


@both_forms
def test_chat(form: str) -> None:
    reply = completion()
    usage = Usage.from_response(in_form(reply, form))
    assert (usage, usage.model, usage.tool_calls) == (EXACT, MODEL, 2)
    assert reply.usage is not None
    assert Usage.from_response(in_form(reply.usage, form)) == EXACT


@both_forms
def test_openrouter_cost_is_an_extra_field(form: str, pricer: Pricer) -> None:
    byok = {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.036}}
    whole = Usage.from_response(in_form(completion(**byok), form))
    streamed, _ = metered([in_form(chunk({}, "stop", usage={**CHAT_USAGE, **byok}), form)]).result(False)
    assert pricer.price(whole, None, None) == pricer.price(streamed, None, None) == Decimal("0.036")


@both_forms
def test_embeddings(form: str, pricer: Pricer) -> None:
    counts = {"prompt_tokens": 1000, "total_tokens": 1000}
    reply = CreateEmbeddingResponse.model_validate(
        {"object": "list", "model": "text-embedding-3-small", "data": [], "usage": counts}
    )
    usage = Usage.from_response(in_form(reply, form))
    assert (usage, pricer.price(usage, None, None)) == (Usage(1000), Decimal("0.00002"))


@both_forms
def test_responses(form: str, pricer: Pricer) -> None:
    opened = {**SEARCH, "action": {"type": "open_page", "url": "https://example.com"}}
    usage = Usage.from_response(in_form(response(SEARCH, opened, CALL), form))
    assert (usage, usage.model, usage.tool_calls) == (EXACT, MODEL, 1)
    assert pricer.price(usage, "gpt-5", None) - pricer.price(EXACT, "gpt-5", None) == Decimal("0.01")


@both_forms
def test_chat_stream(form: str) -> None:
    *chunks, last = (in_form(piece, form) for piece in chat_stream())
    meter = metered(chunks)
    usage, estimated = meter.result(True)
    assert (usage, estimated, usage.model, usage.tool_calls) == (Usage(50, 20), True, MODEL, 1)
    meter.feed(last)
    usage, estimated = meter.result(False)
    assert (usage, estimated, usage.model, usage.tool_calls) == (EXACT, False, MODEL, 1)


def test_the_chat_helpers_events_count_once() -> None:
    state: ChatCompletionStreamState[Any] = ChatCompletionStreamState()
    events = [event for piece in chat_stream() for event in state.handle_chunk(piece)]
    assert len(events) > len(chat_stream())
    assert metered(events[:-1]).result(False) == (Usage(50, 20), True)
    assert metered(events).result(False) == (EXACT, False)


def test_running_usage_is_final_only_at_the_end() -> None:
    running = chunk({"content": "x" * 40}, usage=CHAT_USAGE)
    assert metered([running]).result(False) == (EXACT, True)
    assert metered([running, chunk({}, "stop")]).result(False) == (EXACT, True)
    assert metered([running]).result(True) == (EXACT, False)
    assert metered([running, chunk({"content": "x" * 760})]).result(True) == (Usage(1000, 200, 400, 50), True)


def test_groq_sends_usage_under_its_own_name() -> None:
    assert metered([chunk({}, "stop", x_groq={"usage": CHAT_USAGE})]).result(False) == (EXACT, False)


@both_forms
def test_responses_stream(form: str, pricer: Pricer) -> None:
    *events, last = (in_form(event, form) for event in responses_stream())
    meter = metered(events)
    for counts, estimate in ((Usage(50, 20), True), (EXACT, False)):
        usage, estimated = meter.result(False)
        assert (usage, estimated, usage.model, usage.tool_calls) == (counts, estimate, MODEL, 1)
        assert pricer.price(usage, "gpt-5", None) - pricer.price(counts, "gpt-5", None) == Decimal("0.01")
        meter.feed(last)


def test_an_incomplete_response_is_still_exact() -> None:
    event = ResponseIncompleteEvent(type="response.incomplete", sequence_number=0, response=response())
    assert metered([event]).result(False) == (EXACT, False)
