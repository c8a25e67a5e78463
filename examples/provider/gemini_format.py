"""Gemini's generate and embed."""

from collections.abc import Iterator
from typing import Any

from examples.provider.answer import Answer

Json = dict[str, Any]


def _response(answer: Answer, text: str, finished: bool) -> Json:
    parts: list[Json] = [{"text": text}]
    candidate: Json = {"index": 0, "content": {"role": "model", "parts": parts}}
    usage = {"promptTokenCount": answer.input_tokens, "totalTokenCount": answer.input_tokens}
    if finished:
        if answer.tool:
            parts.append({"functionCall": {"name": answer.tool, "args": answer.arguments}})
        candidate["finishReason"] = answer.finish_reason(stop="STOP", cut="MAX_TOKENS", tool="STOP")
        usage["candidatesTokenCount"] = answer.output_tokens
        usage["cachedContentTokenCount"] = answer.cached_tokens
        usage["totalTokenCount"] += answer.output_tokens
    names = {"modelVersion": answer.model, "responseId": answer.id}
    return {"candidates": [candidate], "usageMetadata": usage, **names}


def generate(answer: Answer) -> Json:
    return _response(answer, answer.text, finished=True)


def generate_events(answer: Answer) -> Iterator[Json]:
    *words, last = answer.words or [""]
    for word in words:
        yield _response(answer, word, finished=False)
    yield _response(answer, last, finished=True)


def embed(answer: Answer) -> Json:
    """The reply has no token counts."""
    vector, requests = {"values": [0.6, 0.8]}, answer.request.body.get("requests")
    return {"embeddings": [vector] * len(requests)} if requests else {"embedding": vector}
