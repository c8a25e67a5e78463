from typing import Any

import cohere
from pydantic import BaseModel

from redislimits.pricing import Usage
from tests.pricing.helpers import both_forms, in_form, metered

USAGE = {
    "billed_units": {"input_tokens": 33, "output_tokens": 9},
    "tokens": {"input_tokens": 1452, "output_tokens": 42},
    "cached_tokens": 1440,
}
BILLED = Usage(33, 9)
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": ""}}


@both_forms
def test_chat_counts_billed_units(form: str) -> None:
    message = {"role": "assistant", "tool_calls": [CALL]}
    reply = cohere.V2ChatResponse.model_validate(
        {"id": "c1", "finish_reason": "TOOL_CALL", "message": message, "usage": USAGE}
    )
    usage = Usage.from_response(in_form(reply, form))
    assert (usage, usage.tool_calls, type(usage.input_tokens)) == (BILLED, 1, int)
    assert Usage.from_response(in_form(cohere.Usage.model_validate(USAGE), form)) == BILLED


@both_forms
def test_embeddings(form: str) -> None:
    meta = {"billed_units": {"input_tokens": 4, "image_tokens": 100}}
    reply = cohere.EmbedByTypeResponse.model_validate({"id": "e1", "embeddings": {}, "meta": meta})
    assert Usage.from_response(in_form(reply, form)) == Usage(104)


@both_forms
def test_stream(form: str) -> None:
    messages: list[tuple[type[BaseModel], dict[str, Any]]] = [
        (cohere.MessageStartV2ChatStreamResponse, {"role": "assistant"}),
        (cohere.ContentDeltaV2ChatStreamResponse, {"content": {"thinking": "t" * 20}}),
        (cohere.ContentDeltaV2ChatStreamResponse, {"content": {"text": "x" * 40}}),
        (cohere.ToolPlanDeltaV2ChatStreamResponse, {"tool_plan": "p" * 8}),
        (cohere.ToolCallStartV2ChatStreamResponse, {"tool_calls": CALL}),
        (cohere.ToolCallDeltaV2ChatStreamResponse, {"tool_calls": {"function": {"arguments": "a" * 8}}}),
    ]
    meter = metered(in_form(event.model_validate({"delta": {"message": m}}), form) for event, m in messages)
    assert meter.result(False) == (Usage(50, 20), True)
    meter.feed(
        in_form(cohere.MessageEndV2ChatStreamResponse.model_validate({"delta": {"usage": USAGE}}), form)
    )
    usage, estimated = meter.result(False)
    assert (usage, estimated, usage.tool_calls) == (BILLED, False, 1)


@both_forms
def test_v1_stream(form: str) -> None:
    meter = metered([in_form(cohere.TextGenerationStreamedChatResponse(text="x" * 40), form)])
    assert meter.result(False) == (Usage(50, 10), True)
    reply = {"text": "x" * 40, "tool_calls": [{"name": "f", "parameters": {}}], "meta": USAGE}
    end = cohere.StreamEndStreamedChatResponse.model_validate(
        {"finish_reason": "COMPLETE", "response": reply}
    )
    meter.feed(in_form(end, form))
    usage, estimated = meter.result(False)
    assert (usage, estimated, usage.tool_calls) == (BILLED, False, 1)
