"""Responses come from outside. Whatever is in them, the only fault is a `ValueError`."""

import copy
import json
import random
from contextlib import suppress

from redislimits.pricing import Usage
from tests.pricing.helpers import M, make_pricer, metered
from tests.shared_data import shared_file

JUNK = [
    None,
    True,
    -1,
    0,
    7,
    1.5,
    10**30,
    float("nan"),
    "",
    "text",
    b"\xff",
    [],
    [None],
    [[7]],
    {},
    {"a": 7},
    {7: 7},
]
FIELDS = """
    usage type kind id model response result custom_id error body requests cost details steps totalUsage raw
    generations llm_output raw_responses new_messages parts response_metadata usage_metadata iterations chunk
    ResponseMetadata providerMetadata modelOutput service_tier inference_geo event_type event_kind data
    input_token_details request_usage_entries cacheDetails inputTokens grounding_tool_count
""".split()  # noqa: SIM905


def mappings(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from mappings(item)


def damaged(value, chance):
    value = copy.deepcopy(value)
    for fields in chance.choices(list(mappings(value)), k=2):
        name = chance.choice(chance.choice([FIELDS, list(fields) or FIELDS]))
        fields[name] = copy.deepcopy(chance.choice(JUNK))
    return value


def test_damaged_responses_and_streams():
    chance, pricer = random.Random(12), make_pricer({"m": M})
    lines = shared_file("usage-shapes.jsonl").read_text().splitlines()
    lines += shared_file("provider-usage.jsonl").read_text().splitlines()[::50]
    samples = [row.get("stream") or [row.get("record", row)] for row in map(json.loads, lines)]
    priced = 0
    for _ in range(ROUNDS := 3000):
        chunks = damaged(chance.choice(samples), chance)
        meter = metered(chunks)
        for read in (lambda: Usage.from_response(chunks[-1]), lambda: meter.result(True)[0]):  # noqa: B023
            with suppress(ValueError):
                assert pricer.assess(read(), None, None, "m").usd >= 0
                priced += 1
    assert priced > ROUNDS
