"""What holds for every stream. Each provider's own events are tested in its file."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from redislimits.pricing import StreamMeter, Usage
from tests.pricing.helpers import metered


def test_before_any_chunk_only_the_prompt_counts() -> None:
    meter = StreamMeter(50)
    assert (meter.seen, meter.result(False)) == (False, (Usage(50), True))


def test_a_reply_that_has_begun_is_never_zero() -> None:
    meter = metered([{"choices": [{"delta": {"role": "assistant"}}]}], prompt_tokens=0)
    assert (meter.seen, meter.result(False)) == (True, (Usage(0, 1), True))


def test_plain_chunks_are_text_and_are_rounded_once() -> None:
    chunks = ["a", "é", b"abc", {"text": "ab"}, SimpleNamespace(content="abcd")]
    assert metered(chunks).result(True) == (Usage(50, 3), True)


class Broken:
    def __getattr__(self, name: str) -> object:
        raise RuntimeError(name)


@pytest.mark.parametrize(
    "chunk",
    [
        None,
        7,
        Broken(),
        {"choices": "none"},
        {"type": ["response."]},
        {"type": "message_start", "message": None},
        {"type": "response.failed", "response": {"usage": None}},
        {"choices": [], "usage": {"prompt_tokens": -1, "completion_tokens": "many"}},
    ],
    ids=range(8),
)
def test_an_unreadable_chunk_leaves_an_estimate(chunk: object) -> None:
    assert metered(["x" * 40, chunk]).result(True) == (Usage(50, 10), True)


def test_a_reported_zero_is_zero() -> None:
    last = {"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    assert metered(["text", last]).result(True) == (Usage(), False)


def test_no_text_is_kept() -> None:
    search = {"type": "web_search_call", "action": {"type": "search", "query": "secret"}}
    done = {"output": [{"content": "secret"}], "usage": {"input_tokens": 1, "output_tokens": 1}}
    meter = metered(
        [
            "secret",
            {"choices": [{"delta": {"tool_calls": [{"id": "1", "function": {"arguments": "secret"}}]}}]},
            {"type": "message_start", "message": {"content": "secret", "usage": done["usage"]}},
            {"type": "response.output_item.done", "item": search},
            {"type": "response.completed", "response": done},
        ]
    )
    assert "secret" not in repr(vars(meter))


def test_checkpoints_from_another_thread_only_grow() -> None:
    meter = StreamMeter(50)
    with ThreadPoolExecutor(1) as pool:
        checkpoints = pool.submit(lambda: [meter.result(False)[0].output_tokens for _ in range(3000)])
        for _ in range(20_000):
            meter.feed("word")
    assert checkpoints.result() == sorted(checkpoints.result())
    assert meter.result(True) == meter.result(True) == (Usage(50, 20_000), True)
