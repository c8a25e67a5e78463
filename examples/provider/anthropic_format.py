"""Anthropic's messages."""

import json
from collections.abc import Iterator
from typing import Any

from examples.provider.answer import Answer

Json = dict[str, Any]


def messages(answer: Answer) -> Json:
    content: list[Json] = [{"type": "text", "text": answer.text}]
    if answer.tool:
        call = {"id": f"toolu_{answer.id}", "name": answer.tool, "input": answer.arguments}
        content.append({"type": "tool_use", **call})
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": content,
        "stop_reason": answer.finish_reason(stop="end_turn", cut="max_tokens", tool="tool_use"),
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.input_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.output_tokens,
        },
    }


def messages_events(answer: Answer) -> Iterator[Json]:
    whole = messages(answer)
    empty = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": whole | empty}
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            start = block | {"text": ""}
            deltas = ({"type": "text_delta", "text": word} for word in answer.words)
        else:
            start = block | {"input": {}}
            deltas = iter([{"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}])
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": answer.output_tokens}}
    yield {"type": "message_stop"}
