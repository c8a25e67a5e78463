from types import SimpleNamespace
from typing import Any

import pytest
from anthropic.types import TextBlock, ThinkingBlock
from google.genai import types as gemini
from openai.types.chat import ChatCompletionMessage

from redislimits.pricing import estimate_tokens

TEXT = "x" * 400
BASE64 = "QUJD" * 100_000
DATA_URL = f"data:image/png;base64,{BASE64}"


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [(None, 0), ("", 0), ([], 0), ("a", 1), ("abcd", 1), ("abcde", 2), ("日本語です", 4), ("\ud83d", 1)],
)
def test_four_bytes_are_a_token(prompt: object, tokens: int) -> None:
    assert estimate_tokens(prompt) == tokens


@pytest.mark.parametrize(
    "message",
    [
        TEXT,
        {"role": "user", "content": TEXT},
        SimpleNamespace(role="user", content=TEXT),
        ChatCompletionMessage(role="assistant", content=TEXT),
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"arguments": TEXT}}]},
        {"type": "function_call_output", "call_id": "1", "output": TEXT},
        {"content": [TextBlock(type="text", text=TEXT)]},
        {"content": [ThinkingBlock(type="thinking", thinking=TEXT, signature=BASE64)]},
        {"content": [{"type": "tool_result", "content": [{"type": "text", "text": TEXT}]}]},
        {"content": [{"type": "document", "source": {"type": "text", "data": TEXT}}]},
        {"content": [{"reasoningContent": {"reasoningText": {"text": TEXT, "signature": BASE64}}}]},
        {"role": "USER", "message": TEXT},
        gemini.Content(role="user", parts=[gemini.Part(text=TEXT, thought_signature=BASE64.encode())]),
    ],
)
def test_the_text_of_any_providers_message_counts(message: object) -> None:
    assert estimate_tokens([message]) == 100
    assert estimate_tokens((message, message)) == 200


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_use", "input": {"data": [TEXT, 1.5, None]}},
        {"toolResult": {"content": [{"json": {"image": TEXT}}]}},
        {"functionCall": {"args": {"query": TEXT}}},
        {"type": "document", "document": {"data": {"snippet": TEXT}}},
        gemini.Part.from_function_response(name="f", response={"result": TEXT}),
    ],
)
def test_tool_arguments_and_results_count_whatever_their_keys(part: object) -> None:
    assert 100 < estimate_tokens([{"content": [part]}]) < 110


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": DATA_URL}},
        {"type": "input_image", "image_url": DATA_URL},
        {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}},
        {"type": "input_file", "file_data": DATA_URL},
        {"type": "reasoning", "encrypted_content": BASE64},
        {"type": "image_generation_call", "result": BASE64},
        {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": DATA_URL}},
        {"type": "image", "source": {"type": "base64", "data": BASE64}},
        {"type": "redacted_thinking", "data": BASE64},
        {"document": {"format": "pdf", "source": {"bytes": BASE64.encode()}}},
        {"inlineData": {"mimeType": "image/png", "data": BASE64}},
        gemini.Part.from_bytes(data=BASE64.encode(), mime_type="image/png"),
    ],
)
def test_binary_parts_are_not_text(part: object) -> None:
    assert estimate_tokens([{"content": [part, {"text": TEXT}]}]) == 100
    assert estimate_tokens([{"content": [part]}]) == 1


@pytest.mark.parametrize("prompt", [7, True, b"bytes", iter(["hi"])])
def test_other_types_are_refused(prompt: object) -> None:
    with pytest.raises(TypeError, match="text or a list of messages"):
        estimate_tokens(prompt)


def test_a_prompt_that_contains_itself_is_refused() -> None:
    prompt: list[Any] = []
    prompt.append({"content": prompt})
    with pytest.raises(ValueError, match="contains itself"):
        estimate_tokens(prompt)
