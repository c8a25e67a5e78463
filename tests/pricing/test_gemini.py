from typing import Any

import pytest
from google.genai import interactions, types

from redislimits.pricing import Pricer, Usage
from tests.pricing.helpers import billed, both_forms, in_form, metered, streamed

MODEL = "gemini-2.5-flash"
TEXT = types.Part(text="x" * 40)
CALL = types.Part.from_function_call(name="find", args={})
STOP = types.FinishReason.STOP


def response(
    *parts: types.Part, finish: types.FinishReason | None = None, response_id: str = "r1", **usage: Any
) -> types.GenerateContentResponse:
    return types.GenerateContentResponse(
        response_id=response_id,
        model_version=MODEL,
        candidates=[types.Candidate(content=types.Content(parts=list(parts)), finish_reason=finish)],
        usage_metadata=types.GenerateContentResponseUsageMetadata(**usage),
    )


@both_forms
def test_response(form: str) -> None:
    reply = response(
        TEXT,
        CALL,
        prompt_token_count=1000,
        cached_content_token_count=400,
        tool_use_prompt_token_count=30,
        candidates_token_count=100,
        thoughts_token_count=60,
        total_token_count=1190,
    )
    usage = Usage.from_response(in_form(reply, form))
    assert (usage, usage.model, usage.tool_calls) == (Usage(1030, 160, 400), MODEL, 1)
    assert reply.usage_metadata is not None
    assert Usage.from_response(in_form(reply.usage_metadata, form)) == usage


@pytest.mark.parametrize(
    ("model", "detail"),
    [
        ("gemini-4-neon", {"traffic_type": types.TrafficType.ON_DEMAND_FLEX}),
        ("gemini-4-neon", {"service_tier": types.ServiceTier.PRIORITY}),
        (MODEL, {"prompt_tokens_details": [{"modality": types.MediaModality.AUDIO, "token_count": 600}]}),
    ],
)
def test_enums_are_priced_like_their_text(model: str, detail: dict[str, Any]) -> None:
    pricer = Pricer(None, "reject", lambda: 1_796_000_000)
    reply = response(prompt_token_count=1000, **detail)
    usages = [Usage.from_response(reply), Usage.from_response(in_form(reply, "dict")), Usage(1000)]
    sdk, wire, plain = (pricer.price(usage, model, None) for usage in usages)
    assert sdk == wire != plain


@both_forms
def test_running_usage_is_an_estimate_until_the_finish_reason(form: str) -> None:
    meter = metered([in_form(response(TEXT, prompt_token_count=9, total_token_count=9), form)])
    assert meter.result(False) == meter.result(True) == (Usage(9, 10), True)
    counts: dict[str, Any] = {"prompt_token_count": 9, "thoughts_token_count": 60}
    meter.feed(in_form(response(TEXT, candidates_token_count=18, **counts), form))
    assert (meter.result(False), meter.result(True)) == ((Usage(9, 78), True), (Usage(9, 78), False))
    meter.feed(in_form(response(CALL, finish=STOP, candidates_token_count=25, **counts), form))
    usage, estimated = meter.result(False)
    assert (usage, estimated, usage.model, usage.tool_calls) == (Usage(9, 85), False, MODEL, 1)


@both_forms
def test_vertex_sends_no_counts_before_the_end(form: str) -> None:
    early = response(TEXT, traffic_type=types.TrafficType.ON_DEMAND)
    assert metered([in_form(early, form)] * 2).result(False) == (Usage(50, 20), True)


@both_forms
def test_a_blocked_prompt_is_exact(form: str) -> None:
    blocked = types.GenerateContentResponse.model_validate(
        {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 9}}
    )
    assert metered([in_form(blocked, form)]).result(True) == (Usage(9), False)


def test_responses_joined_by_automatic_function_calling_are_all_charged(pricer: Pricer) -> None:
    meter = metered([response(CALL, finish=STOP, prompt_token_count=100, candidates_token_count=5)])
    meter.feed(response(TEXT, response_id="r2", prompt_token_count=120))
    assert meter.result(False) == (Usage(220, 15), True)
    meter.feed(response(response_id="r2", finish=STOP, prompt_token_count=120, candidates_token_count=8))
    usage, estimated = meter.result(True)
    assert (usage, estimated, usage.tool_calls) == (Usage(220, 13), False, 1)
    assert pricer.price(usage, None, None) == pricer.price(Usage(220, 13), MODEL, None)


INTERACTION_USAGE = {
    "total_input_tokens": 10_000,
    "total_cached_tokens": 4000,
    "total_output_tokens": 100,
    "total_thought_tokens": 8000,
    "total_tokens": 18_100,
}


@both_forms
def test_interactions(form):
    call = {"type": "function_call", "id": "1", "name": "f", "arguments": {}}
    head = {"id": "i1", "model": "gemini-2.5-pro", "status": "completed"}
    whole = interactions.Interaction.model_validate({**head, "steps": [call], "usage": INTERACTION_USAGE})
    assert (billed(in_form(whole, form)), Usage.from_response(in_form(whole, form)).tool_calls) == (
        "0.089",
        1,
    )
    events = [
        interactions.InteractionCreatedEvent(interaction=head),
        interactions.StepDelta(index=0, delta={"type": "text", "text": "x" * 40}),
        interactions.StepDelta(index=0, delta={"type": "thought_signature", "signature": "QUJD" * 100}),
        interactions.StepStart(index=1, step=call),
        interactions.InteractionCompletedEvent(interaction={**head, "usage": INTERACTION_USAGE}),
    ]
    events = [in_form(event, form) for event in events]
    usage, estimated = metered(events[:-1]).result(False)
    assert (usage, estimated, usage.tool_calls) == (Usage(50, 10), True, 1)
    assert streamed(events * 2, finished=False) == "0.178"


def test_a_prompt_that_is_counted_for_each_hop_is_not_a_long_one():
    usage = {"total_input_tokens": 300_000, "initial_input_tokens": 100_000}
    assert billed(usage, "gemini-2.5-pro") == "0.375"
    continued = response(TEXT, prompt_token_count=300_000, candidates_token_count=1000)
    continued.usage_metadata._initial_prompt_token_count = 100_000
    assert billed(continued.model_copy(update={"model_version": "gemini-2.5-pro"})) == "0.385"


def test_an_inlined_result_of_a_batch():
    result = types.InlinedResponse(response=response(prompt_token_count=1000))
    assert billed(result) == "0.00015"
