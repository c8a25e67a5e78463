"""Bedrock's SDK gives plain dicts, so their keys are checked against its published types."""

from decimal import Decimal
from typing import TYPE_CHECKING

from redislimits.pricing import Pricer, Usage
from tests.pricing.helpers import metered

if TYPE_CHECKING:  # importing them needs botocore
    from types_boto3_bedrock_runtime import type_defs as bedrock

USAGE: "bedrock.TokenUsageTypeDef" = {
    "inputTokens": 100,
    "outputTokens": 500,
    "totalTokens": 3600,
    "cacheReadInputTokens": 2000,
    "cacheWriteInputTokens": 1000,
    "cacheDetails": [{"ttl": "1h", "inputTokens": 600}, {"ttl": "5m", "inputTokens": 400}],
}
EXACT = Usage(3100, 500, 2000, 1000, 600)


def test_converse(pricer: Pricer) -> None:
    output: bedrock.ConverseOutputTypeDef = {
        "message": {
            "role": "assistant",
            "content": [
                {"text": "hello"},
                {"toolUse": {"toolUseId": "1", "name": "f", "input": {}}},
                {"toolUse": {"toolUseId": "2", "name": "g", "input": {}, "type": "server_tool_use"}},
            ],
        }
    }
    usage = Usage.from_response({"output": output, "stopReason": "tool_use", "usage": USAGE})
    assert (usage, usage.model, usage.tool_calls) == (EXACT, None, 1)
    assert Usage.from_response(USAGE) == EXACT
    model = "global.anthropic.claude-sonnet-4-5-20250929-v1:0"
    assert pricer.cost(usage, None, None, model) == (Decimal("0.0135"), False, model)


def test_converse_stream() -> None:
    events: list[bedrock.ConverseStreamOutputTypeDef] = [
        {"messageStart": {"role": "assistant"}},
        {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"reasoningContent": {"text": "r" * 20}}}},
        {
            "contentBlockDelta": {
                "contentBlockIndex": 0,
                "delta": {"reasoningContent": {"signature": "s" * 99}},
            }
        },
        {"contentBlockDelta": {"contentBlockIndex": 1, "delta": {"text": "x" * 40}}},
        {
            "contentBlockStart": {
                "contentBlockIndex": 2,
                "start": {"toolUse": {"toolUseId": "1", "name": "f"}},
            }
        },
        {"contentBlockDelta": {"contentBlockIndex": 2, "delta": {"toolUse": {"input": "a" * 20}}}},
        {"contentBlockStop": {"contentBlockIndex": 2}},
        {"messageStop": {"stopReason": "tool_use"}},
        {"metadata": {"usage": USAGE, "metrics": {"latencyMs": 1}}},
    ]
    assert metered(events[:-1]).result(False) == (Usage(50, 20), True)
    usage, estimated = metered(events).result(False)
    assert (usage, estimated, usage.tool_calls) == (EXACT, False, 1)
