"""Bedrock's Converse API. Amazon's Nova models answer InvokeModel in the same shape."""

from redislimits.pricing.counting import reconcile, unknown_fields, variant_of
from redislimits.pricing.fields import Fields, each, field_names, has, tokens, view
from redislimits.pricing.replies import Replies
from redislimits.pricing.report import Report
from redislimits.pricing.shapes.shape import Shape
from redislimits.pricing.tools import is_client_call

_READS = ("cacheReadInputTokens", "cacheReadInputTokenCount")
_WRITES = ("cacheWriteInputTokens", "cacheWriteInputTokenCount")
_KNOWN = field_names(" ".join(["inputTokens outputTokens totalTokens cacheDetails", *_READS, *_WRITES]))


def _usage(usage: Fields, response: Fields) -> Report | None:
    if not (has(usage, "inputTokens") and has(usage, "outputTokens")):
        return None
    writes = each(usage.get("cacheDetails"))
    report = reconcile(
        tokens(usage, "inputTokens"),
        tokens(usage, "outputTokens"),
        total=tokens(usage, "totalTokens"),
        read=tokens(usage, *_READS),
        written=tokens(usage, *_WRITES),
        written_1h=sum(tokens(write, "inputTokens") for write in writes if write.get("ttl") == "1h"),
        cache_inside=False,
    )
    if any(write.get("ttl") not in ("5m", "30m", "1h") and tokens(write, "inputTokens") for write in writes):
        report = report.doubting("cache writes with an unknown 'ttl'")
    tier = view(response, "serviceTier").get("type")
    return report._replace(variant=variant_of(tier)).doubting(*unknown_fields(usage, _KNOWN))


def _event(event: Fields, kind: str, replies: Replies) -> bool:
    if has(event, "contentBlockDelta"):
        replies.latest.write(view(event, "contentBlockDelta", "delta"))
    elif has(event, "contentBlockStart"):
        if is_client_call(view(event, "contentBlockStart", "start")):
            replies.latest.call_tool()
    elif has(event, "messageStart"):
        replies.begin()
    elif has(view(event, "metadata"), "usage"):
        replies.finish(replies.read(event["metadata"]))
    else:
        return False
    return True


SHAPE = Shape(usage=_usage, event=_event)
