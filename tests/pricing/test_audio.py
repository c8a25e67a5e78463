"""Audio and images: OpenAI Realtime, Gemini Live, and the rates that they need."""

import pytest
from google.genai import types as gemini
from openai.types import ImagesResponse
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from redislimits.pricing import Price, Usage
from tests.pricing.helpers import billed, both_forms, in_form, make_pricer, metered, streamed

BASE64 = "QUJD" * 10_000
USAGE = {
    "input_tokens": 1200,
    "output_tokens": 500,
    "total_tokens": 1700,
    "input_token_details": {"text_tokens": 200, "audio_tokens": 1000, "cached_tokens": 0},
    "output_token_details": {"text_tokens": 100, "audio_tokens": 400},
}
EVENTS = TypeAdapter(RealtimeServerEvent)


def event(kind, **fields):
    return EVENTS.validate_python({"type": kind, "event_id": "e", **fields})


def spoken(id):
    place = {"response_id": id, "item_id": "i", "output_index": 0, "content_index": 0}
    return [
        event("response.created", response={"id": id}),
        event("response.output_audio.delta", delta=BASE64, **place),
        event("response.output_audio_transcript.delta", delta="x" * 40, **place),
        event("response.done", response={"id": id, "usage": USAGE}),
    ]


@both_forms
def test_a_realtime_session(form):
    audio = {"input": {"transcription": {"model": "gpt-4o-transcribe"}}}
    start = event("session.created", session={"type": "realtime", "model": "gpt-realtime", "audio": audio})
    first, second = ([in_form(each, form) for each in spoken(id)] for id in "ab")
    assert billed(first[-1], "gpt-realtime") == "0.06"
    assert streamed([start, *first, *second], finished=False) == "0.12"
    assert streamed([start, *(each for pair in zip(first, second, strict=True) for each in pair)]) == "0.12"
    counts = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    heard = event(
        "conversation.item.input_audio_transcription.completed",
        item_id="i",
        content_index=0,
        transcript="hello",
        usage={"type": "tokens", **counts, "input_token_details": {"audio_tokens": 100}},
    )
    assert streamed([start, heard, *first]) == "0.0607"
    assert streamed([heard, *first], "gpt-realtime") == "0.06 cost_unknown"


def test_audio_that_was_cut_short_is_not_measured_as_text():
    usage, _ = metered(spoken("a")[:-1]).result(False)
    assert (usage, billed(usage, "gpt-realtime")) == (Usage(50, 10), "0.00036 estimated cost_unknown")
    chat = {"choices": [{"delta": {"audio": {"data": BASE64, "transcript": "x" * 40}}}]}
    image = {"type": "image_generation.partial_image", "b64_json": BASE64}
    assert metered([chat, image]).result(False) == (Usage(50, 10), True)


def test_cached_audio_has_its_own_rate():
    inputs = {"audio_tokens": 1000, "cached_tokens": 700, "cached_tokens_details": {"audio_tokens": 600}}
    # 100 at $0.60, 100 at $0.06, 400 at $10, 600 at $0.30; then 100 at $2.40 and 400 at $20
    assert billed({**USAGE, "input_token_details": inputs}, "gpt-realtime-mini") == "0.012486"


def test_audio_needs_a_rate(caplog):
    assert billed(USAGE, "m") == "0.0111 cost_unknown"
    assert "input_audio" in caplog.text
    voice = Price(input=4, output=16, input_audio=32, output_audio=64)
    assert billed(USAGE, "voice", {"voice": voice}) == "0.06"
    assert billed(USAGE, "free", {"free": Price(input=0, output=0)}) == "0"
    assert not make_pricer(unpriced="ignore").assess(Usage.from_response(USAGE), "gpt-4o", None, None).unknown


@pytest.mark.parametrize(
    ("model", "side", "modality", "bill"),
    [
        ("gemini-2.5-pro", "prompt", "AUDIO", "0.01125"),  # one rate for every kind of input
        ("gemini-2.5-flash-tts", "candidates", "AUDIO", "0.0105"),
        ("gemini-2.5-flash-image", "candidates", "IMAGE", "0.0303"),
        ("m", "prompt", "IMAGE", "0.018"),
        ("m", "candidates", "IMAGE", "0.018 cost_unknown"),
    ],
)
def test_where_the_plain_rate_is_the_right_one(model, side, modality, bill):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 1000}
    assert (
        billed({**usage, f"{side}TokensDetails": [{"modality": modality, "tokenCount": 1000}]}, model) == bill
    )


def live_turn(prompt, *, usage_last):
    def audio(tokens):
        return [{"modality": "AUDIO", "token_count": tokens}]

    usage = gemini.UsageMetadata(
        prompt_token_count=prompt,
        response_token_count=500,
        total_token_count=prompt + 500,
        prompt_tokens_details=audio(prompt),
        response_tokens_details=audio(500),
    )
    sound = gemini.Content(parts=[gemini.Part.from_bytes(data=BASE64.encode(), mime_type="audio/pcm")])
    ending = [{"server_content": {"turn_complete": True}}, {"usage_metadata": usage}]
    messages = [{"server_content": {"model_turn": sound}}, *(ending if usage_last else ending[::-1])]
    return [gemini.LiveServerMessage(**message) for message in messages]


@both_forms
@pytest.mark.parametrize("usage_last", [False, True])
def test_each_turn_of_a_live_session_is_billed(form, usage_last):
    turns = (live_turn(prompt, usage_last=usage_last) for prompt in (1000, 1000, 2000))
    messages = [in_form(message, form) for turn in turns for message in turn]
    assert streamed(messages, "gemini-live-2.5-flash", finished=False) == "0.03"
    assert billed(messages[2 if usage_last else 1], "gemini-live-2.5-flash") == "0.009"
    assert metered(messages[:1]).result(False) == (Usage(50, 1), True)


@both_forms
def test_a_generated_image(form):
    inputs = {"text_tokens": 100, "image_tokens": 0}
    usage = {"input_tokens": 100, "output_tokens": 1000, "total_tokens": 1100, "input_tokens_details": inputs}
    image = {"created": 1, "data": [{"b64_json": BASE64}], "usage": usage}
    response = in_form(ImagesResponse.model_validate(image), form)
    assert (billed(response, "gpt-image-1"), billed(response, "gpt-image-1.5")) == ("0.0405", "0.0325")
    svg = {
        "model": "m",
        "input_tokens": 1000,
        "output_tokens": 0,
        "reasoning_tokens": 0,
        "total_tokens": 1000,
    }
    assert billed({**image, "svg_usage": svg}, "gpt-image-1") == "0.0435"
