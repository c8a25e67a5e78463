"""Anthropic's Messages API, whose input leaves out the cache. Gateways borrow these fields."""

from decimal import Decimal

from redislimits.pricing.counting import reconcile, reported_cost, unknown_fields, variant_of
from redislimits.pricing.fields import Fields, each, field_names, has, label, model_name, tokens, view
from redislimits.pricing.replies import Replies
from redislimits.pricing.report import Report
from redislimits.pricing.shapes.shape import Shape
from redislimits.pricing.tools import is_client_call

KNOWN = field_names("""
    input_tokens output_tokens total_tokens cache_read_input_tokens cache_creation_input_tokens
    cache_creation.ephemeral_5m_input_tokens cache_creation.ephemeral_1h_input_tokens
    output_tokens_details.thinking_tokens output_tokens_details.reasoning_tokens iterations
""")
# The top-level counts already hold the other kinds of iteration.
_SIDE_CALLS = ("advisor_message", "compaction")
# The price table has no rates for `inference_geo`.
_SURCHARGES = {"us": Decimal("1.1"), "global": None, "not_available": None}


def names_cache(usage: Fields) -> bool:
    return has(usage, "cache_read_input_tokens", "cache_creation_input_tokens", "cache_creation")


def cache_counts(usage: Fields) -> tuple[int, int, int]:
    """Tokens read, tokens written, and those of them written for an hour."""
    by_lifetime = view(usage, "cache_creation")
    written_1h = tokens(by_lifetime, "ephemeral_1h_input_tokens")
    itemised = tokens(by_lifetime, "ephemeral_5m_input_tokens") + written_1h
    written = tokens(usage, "cache_creation_input_tokens") or itemised
    return tokens(usage, "cache_read_input_tokens"), written, written_1h


def with_extras(report: Report, usage: Fields, *, iterations: bool = True) -> Report:
    """Add what the usage states beside its counts."""
    geo = (label(usage.get("inference_geo")) or "global").lower()
    if geo not in _SURCHARGES:
        report = report.doubting(f"the unknown inference_geo {geo[:20]!r}")
    variant = variant_of(usage.get("service_tier"), usage.get("speed")) or report.variant
    searches = tokens(view(usage, "server_tool_use"), "web_search_requests")
    side_calls = tuple(
        _counted(call)._replace(
            model=model_name(call.get("model")), variant=variant, surcharge=_SURCHARGES.get(geo)
        )
        for call in each(usage.get("iterations"))
        if iterations and call.get("type") in _SIDE_CALLS
    )
    return report._replace(
        cost=reported_cost(usage),
        variant=variant,
        surcharge=_SURCHARGES.get(geo),
        searches=(("web_searches", searches),) if searches else report.searches,
        side_calls=side_calls,
    )


def _counted(usage: Fields) -> Report:
    read, written, written_1h = cache_counts(usage)
    return reconcile(
        tokens(usage, "input_tokens"),
        tokens(usage, "output_tokens"),
        total=tokens(usage, "total_tokens"),
        read=read,
        written=written,
        written_1h=written_1h,
        cache_inside=False,
    )


def _usage(usage: Fields, response: Fields) -> Report | None:
    if not (has(usage, "input_tokens") and has(usage, "output_tokens")):
        return None
    return with_extras(_counted(usage), usage).doubting(*unknown_fields(usage, KNOWN))


def _event(event: Fields, kind: str, replies: Replies) -> bool:
    if not kind.startswith(
        ("message_", "content_block_")
    ):  # the SDK's helper derives other events from these
        return False
    reply = replies.latest
    if kind == "content_block_delta":
        reply.write(event.get("delta"))
    elif kind == "content_block_start":
        block = view(event, "content_block")
        if is_client_call(block):
            reply.call_tool()
        elif block.get("type") == "fallback":  # another model takes over
            reply.model = view(block, "to").get("model") or reply.model
    elif kind == "message_start":
        message = view(event, "message")
        message_id = label(message.get("id"))
        if reply.final or message_id is None or message_id != reply.id:
            reply = replies.begin(message_id)
        reply.model = message.get("model")
        if usage := view(message, "usage"):
            reply.count({**usage, "output_tokens": 0}, final=False)  # its output count is only a placeholder
    elif kind == "message_delta" and has(usage := view(event, "usage"), "output_tokens"):
        reply.count(usage, final=True)
        reply.usage.setdefault("input_tokens", 0)
    return True


SHAPE = Shape(usage=_usage, event=_event)
