"""Each provider's usage fields, read into a `Report`."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from redislimits.policy.amounts import EXACT, count, dollars
from redislimits.policy.who import LONGEST_ID
from redislimits.pricing.fields import Fields, each, either_case, label, view
from redislimits.pricing.report import Counts, Extras, Report, Variant, checked
from redislimits.pricing.tools import billed_searches, client_calls

_MODALITIES = ("audio", "image", "video")
_GEMINI_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}
# Anthropic's top-level counts already hold its other kinds of iteration.
_SIDE_CALLS = ("advisor_message", "compaction")


def read_response(obj: object) -> Report:
    """Read a whole response or a bare usage object. Every fault is a `ValueError`."""
    response = view(obj)
    usage = response.get("usage") or either_case(response, "usage_metadata") or response.get("meta")
    try:
        report = _read_usage(view(usage) if usage else response, response)
    except TypeError as error:
        raise ValueError(f"The response's usage cannot be read: {error}") from None
    if report is None:
        raise ValueError(
            f"No token counts were found in this {type(obj).__name__}. Pass a Usage, or a response of "
            "OpenAI, Anthropic, Gemini, Bedrock Converse, Cohere or OpenRouter that has its usage"
        )
    return report._replace(
        model=model_of(response),
        tool_calls=client_calls(response) if usage else 0,
        response_id=id_of(response),
    )


def id_of(response: Fields) -> str | None:
    return label(response.get("id") or either_case(response, "response_id"))


def model_of(response: Fields) -> str | None:
    """The name comes from outside and goes into the journal, so it is made short and valid text."""
    name = label(response.get("model") or either_case(response, "model_version"))
    return name and name[:LONGEST_ID].encode(errors="replace").decode()


def _read_usage(usage: Fields, response: Fields) -> Report | None:
    def has(name: str) -> bool:
        return usage.get(name) is not None

    if has("prompt_tokens") and (has("completion_tokens") or has("total_tokens")):
        return _openai(usage, response, "prompt_tokens", "completion_tokens")
    if has("input_tokens") and has("output_tokens"):
        # OpenAI Responses and Anthropic share these names, but only OpenAI's input includes the cache.
        split = has("cache_read_input_tokens") or has("cache_creation_input_tokens")
        if has("input_tokens_details") or (has("total_tokens") and not split):
            return _openai(usage, response, "input_tokens", "output_tokens")
        return _anthropic(usage)
    if has("inputTokens") and has("outputTokens"):
        return _bedrock(usage, response)
    if either_case(usage, "prompt_token_count") is not None:
        return _gemini(usage)
    if has("billed_units"):
        return _cohere(view(usage, "billed_units"))
    return None


def _openai(usage: Fields, response: Fields, input_name: str, output_name: str) -> Report:
    inputs, outputs = view(usage, f"{input_name}_details"), view(usage, f"{output_name}_details")
    tokens_in = _tokens(usage, input_name)
    # Some compatible servers show hidden reasoning only in the total.
    tokens_out = max(_tokens(usage, output_name), _tokens(usage, "total_tokens") - tokens_in)
    read = (
        _tokens(inputs, "cached_tokens")
        or _tokens(usage, "prompt_cache_hit_tokens")  # DeepSeek
        or _tokens(usage, "num_cached_tokens")  # Mistral
        or _tokens(usage, "cached_tokens")
    )
    # A gateway may report the tokens that it has just cached as both written and read.
    written = min(_tokens(inputs, "cache_write_tokens"), max(tokens_in - read, 0))
    counts = checked(tokens_in, tokens_out, read, written, 0)
    return Report(
        counts,
        cost=_reported_cost(usage),
        variant=_variant(response.get("service_tier")),
        special_tokens=_special_tokens(
            counts,
            inputs={kind: _tokens(inputs, f"{kind}_tokens") for kind in _MODALITIES},
            cached={},
            outputs={kind: _tokens(outputs, f"{kind}_tokens") for kind in (*_MODALITIES, "reasoning")},
        ),
        searches=billed_searches(each(response.get("output"))),
    )


def _anthropic(usage: Fields) -> Report:
    variant = _variant(usage.get("service_tier"), usage.get("speed"))
    searches = _tokens(view(usage, "server_tool_use"), "web_search_requests")
    return Report(
        _anthropic_counts(usage),
        cost=_reported_cost(usage),
        variant=variant,
        searches=(("web_searches", searches),) if searches else (),
        side_calls=tuple(
            Report(_anthropic_counts(iteration), model_of(iteration), variant=variant)
            for iteration in each(usage.get("iterations"))
            if iteration.get("type") in _SIDE_CALLS
        ),
    )


def _anthropic_counts(usage: Fields) -> Counts:
    by_lifetime = view(usage, "cache_creation")
    written_1h = _tokens(by_lifetime, "ephemeral_1h_input_tokens")
    written = _tokens(usage, "cache_creation_input_tokens") or (
        _tokens(by_lifetime, "ephemeral_5m_input_tokens") + written_1h
    )
    read = _tokens(usage, "cache_read_input_tokens")
    tokens_in = _tokens(usage, "input_tokens") + read + written
    return checked(tokens_in, _tokens(usage, "output_tokens"), read, written, written_1h)


def _bedrock(usage: Fields, response: Fields) -> Report:
    read, written = _tokens(usage, "cacheReadInputTokens"), _tokens(usage, "cacheWriteInputTokens")
    writes = each(usage.get("cacheDetails"))
    written_1h = sum(_tokens(write, "inputTokens") for write in writes if write.get("ttl") == "1h")
    tokens_in = _tokens(usage, "inputTokens") + read + written
    return Report(
        checked(tokens_in, _tokens(usage, "outputTokens"), read, written, written_1h),
        variant=_variant(view(response, "serviceTier").get("type")),
    )


def _gemini(usage: Fields) -> Report:
    def tokens(name: str) -> int:
        return _whole(either_case(usage, name), name)

    def by_modality(*names: str) -> dict[str, int]:
        found = dict.fromkeys(_MODALITIES, 0)
        for name in names:
            for part in each(either_case(usage, name)):
                if (kind := (label(part.get("modality")) or "").lower()) in found:
                    found[kind] += _whole(either_case(part, "token_count"), name)
        return found

    tokens_in = tokens("prompt_token_count") + tokens("tool_use_prompt_token_count")
    thoughts = tokens("thoughts_token_count")
    tokens_out = max(tokens("candidates_token_count") + thoughts, tokens("total_token_count") - tokens_in)
    counts = checked(tokens_in, tokens_out, tokens("cached_content_token_count"), 0, 0)
    vertex_tier = _GEMINI_TIERS.get(label(either_case(usage, "traffic_type")) or "")
    return Report(
        counts,
        variant=_variant(vertex_tier or either_case(usage, "service_tier")),
        special_tokens=_special_tokens(
            counts,
            inputs=by_modality("prompt_tokens_details", "tool_use_prompt_tokens_details"),
            cached=by_modality("cache_tokens_details"),
            outputs={**by_modality("candidates_tokens_details"), "reasoning": thoughts},
        ),
    )


def _cohere(billed: Fields) -> Report | None:
    images = _tokens(billed, "image_tokens")
    counts = checked(_tokens(billed, "input_tokens") + images, _tokens(billed, "output_tokens"), 0, 0, 0)
    other_units = any(billed.get(unit) for unit in ("search_units", "classifications", "images", "pages"))
    if not any(counts) and (other_units or billed.get("input_tokens") is None):
        return None  # such as a rerank, which has no tokens but is not free
    return Report(counts, special_tokens=(("input_image", images),) if images else ())


def _whole(value: Any, name: str) -> int:
    return 0 if value is None else count(value, name)


def _tokens(fields: Fields, name: str) -> int:
    return _whole(fields.get(name), name)


def _reported_cost(usage: Fields) -> Decimal | None:
    cost = usage.get("cost")
    if isinstance(cost, Mapping):  # Perplexity itemises it
        cost = cost.get("total_cost")
    if cost is None:
        return None
    if not usage.get("is_byok"):
        return dollars(cost, "cost")
    # With the caller's own key, OpenRouter's cost is only its fee.
    upstream = view(usage, "cost_details").get("upstream_inference_cost")
    if upstream is None:
        return None
    return EXACT.add(dollars(cost, "cost"), dollars(upstream, "upstream_inference_cost"))


def _variant(tier: object, speed: object = None) -> Variant:
    """How the call was served, in the price table's words."""
    variant: Variant = (("speed", "fast"),) if speed == "fast" else ()
    if (name := label(tier)) is None:
        return variant
    name = name.lower()
    return (*variant, ("processing" if name == "batch" else "service_tier", name))


def _special_tokens(
    counts: Counts, inputs: Mapping[str, int], cached: Mapping[str, int], outputs: Mapping[str, int]
) -> Extras:
    """Split a breakdown into parts that do not overlap and that fit inside `counts`.

    `inputs` includes what was cached. Where the provider does not say which tokens those were, they
    are taken to be text as far as possible.
    """
    tokens_in, output_left, read_left, written, _ = counts
    fresh_left = tokens_in - read_left - written
    parts = {}
    for kind, tokens in inputs.items():
        if tokens:
            parts[f"input_{kind}"] = fresh = min(max(tokens - cached.get(kind, 0), 0), fresh_left)
            parts[f"cache_{kind}_read"] = read = min(tokens - fresh, read_left)
            fresh_left -= fresh
            read_left -= read
    for kind, tokens in outputs.items():
        if tokens:
            parts[f"output_{kind}"] = made = min(tokens, output_left)
            output_left -= made
    return tuple(part for part in parts.items() if part[1])
