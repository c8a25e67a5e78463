"""OpenAI's chat, completions, responses and embeddings."""

import json
from collections.abc import Iterator
from typing import Any

from examples.provider.answer import Answer

Json = dict[str, Any]


def _usage(answer: Answer, input_name: str = "prompt", output_name: str = "completion") -> Json:
    usage = {
        f"{input_name}_tokens": answer.input_tokens,
        f"{output_name}_tokens": answer.output_tokens,
        "total_tokens": answer.input_tokens + answer.output_tokens,
        f"{input_name}_tokens_details": {"cached_tokens": answer.cached_tokens},
        f"{output_name}_tokens_details": {"reasoning_tokens": 0},
    }
    return {"usage": usage} if answer.reports_usage else {}


def _completion(answer: Answer, kind: str, choice: Json, finished: bool = False) -> Json:
    reason = answer.finish_reason(stop="stop", cut="length", tool="tool_calls") if finished else None
    choices = [{"index": n, **choice, "finish_reason": reason} for n in range(answer.request.choices)]
    return {
        "id": f"cmpl-{answer.id}",
        "object": kind,
        "created": 1,
        "model": answer.model,
        "choices": choices,
    }


def _tool_call(answer: Answer) -> Json:
    function = {"name": answer.tool, "arguments": json.dumps(answer.arguments)}
    return {"id": f"call_{answer.id}", "type": "function", "function": function}


def _usage_chunk(answer: Answer, kind: str) -> Iterator[Json]:
    if answer.reports_usage and (answer.request.body.get("stream_options") or {}).get("include_usage"):
        yield _completion(answer, kind, {}) | {"choices": []} | _usage(answer)


def chat(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if answer.tool:
        message["tool_calls"] = [_tool_call(answer)]
    return _completion(answer, "chat.completion", {"message": message}, finished=True) | _usage(answer)


def chat_events(answer: Answer) -> Iterator[Json]:
    kind = "chat.completion.chunk"
    yield _completion(answer, kind, {"delta": {"role": "assistant", "content": ""}})
    for word in answer.words:
        yield _completion(answer, kind, {"delta": {"content": word}})
    if answer.tool:
        yield _completion(answer, kind, {"delta": {"tool_calls": [{"index": 0, **_tool_call(answer)}]}})
    yield _completion(answer, kind, {"delta": {}}, finished=True)
    yield from _usage_chunk(answer, kind)


def completions(answer: Answer) -> Json:
    return _completion(answer, "text_completion", {"text": answer.text}, finished=True) | _usage(answer)


def completions_events(answer: Answer) -> Iterator[Json]:
    for word in answer.words:
        yield _completion(answer, "text_completion", {"text": word})
    yield _completion(answer, "text_completion", {"text": ""}, finished=True)
    yield from _usage_chunk(answer, "text_completion")


def responses(answer: Answer) -> Json:
    text = {"type": "output_text", "text": answer.text, "annotations": []}
    output: list[Json] = [
        {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "content": [text]}
    ]
    if answer.tool:
        ids = {"id": f"fc_{answer.id}", "call_id": f"call_{answer.id}"}
        output.append({**ids, "type": "function_call", **_tool_call(answer)["function"]})
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": 1,
        "model": answer.model,
        "status": "incomplete" if answer.cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut else None,
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    } | _usage(answer, "input", "output")


def responses_events(answer: Answer) -> Iterator[Json]:
    for number, (kind, fields) in enumerate(_response_events(answer)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _response_events(answer: Answer) -> Iterator[tuple[str, Json]]:
    whole = responses(answer)
    yield "created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            (part,), place = item["content"], place | {"content_index": 0}
            yield "output_item.added", {"output_index": index, "item": item | {"content": []}}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            for word in answer.words:
                yield "output_text.delta", place | {"delta": word, "logprobs": []}
            yield "output_text.done", place | {"text": answer.text, "logprobs": []}
            yield "content_part.done", place | {"part": part}
        else:
            yield "output_item.added", {"output_index": index, "item": item | {"arguments": ""}}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def embeddings(answer: Answer) -> Json:
    given = answer.request.body.get("input")
    many = isinstance(given, list) and given and not isinstance(given[0], int)
    indexes = range(len(given) if many else 1)
    data = [{"object": "embedding", "index": index, "embedding": [0.6, 0.8]} for index in indexes]
    usage = {"prompt_tokens": answer.input_tokens, "total_tokens": answer.input_tokens}
    return {"object": "list", "model": answer.model, "data": data, "usage": usage}
