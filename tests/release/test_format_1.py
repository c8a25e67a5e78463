"""format-1.json is a ledger as the first release wrote it. Every later release must read it whole.

It has every kind of key. At NOW, with `windows()`:

- anna ran a $0.95 turn at 04:00, which left her in debt, and at 09:00 a $0.05 charge with the id
  "job-1". She has a personal limit, and has cancelled a turn.
- ben has a running turn and a lapsed one that was billed $0.02. His 7d window was reset before them.
- "a}{b" is blocked, and the anonymous user has 7 tokens of unknown cost.
"""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from redislimits import Calendar, FirstUse, Rolling, Total
from redislimits.store import RedisStore

NOW = "2026-10-07T09:01:30Z"
ACME = {"org": "acme"}


def windows():
    return [
        FirstUse("5h", usd="0.30", carry_overrun=True),
        Rolling("7d", tokens=1000, messages=50),
        Calendar("week", "Europe/Berlin", usd=5),
        Total(usd=2, scope="chat"),
        Calendar("day", usd=20, scope="service"),
        Calendar("month", usd=100, scope="org"),
    ]


@pytest.fixture
def events():
    return []


@pytest.fixture
def limiter(make, backend, clock, events):
    for name, entry in json.loads(Path(__file__).with_name("format-1.json").read_text("utf-8")).items():
        key, value = backend.key(name.removeprefix("rl:")), entry["value"]
        if entry["type"] == "hash":
            backend.client.hset(key, mapping=value)
        elif entry["type"] == "zset":
            backend.client.zadd(key, value)
        else:
            backend.client.rpush(key, *value)
        if entry["ttl"] > 0:
            backend.client.expire(key, entry["ttl"])
    clock.set(NOW)
    return make(*windows(), on_threshold=events.append)


def dollars(spending):
    return [str(reading.spent_usd) for reading in spending.windows]


def test_counters_debt_and_the_log(limiter):
    spending = limiter.spending("anna", "c1", scopes=ACME)
    assert dollars(spending) == ["0.70", "1.00", "1.00", "0.95", "1.42", "1.00"]
    assert (spending["5h"].carried_usd, spending["5h"].state) == (Decimal("0.65"), "exhausted")
    assert (spending["7d"].spent_tokens, spending["7d"].spent_messages) == (300, 1)
    anonymous = limiter.spending()["week"]
    assert (anonymous.spent_tokens, anonymous.cost_unknown) == (7, True)


def test_settings_and_the_journal(limiter):
    assert limiter.spending("anna")["week"].limit_usd == 9
    assert limiter.get_user_settings("a}{b").blocked
    entries = [(each.at.hour, each.chat, each.kind, each.model, each.usd) for each in limiter.history("anna")]
    assert entries == [(9, None, "image", None, Decimal("0.05")), (4, "c1", "reply", "m", Decimal("0.95"))]


def test_receipts_and_fired_thresholds_still_count(limiter, events):
    assert limiter.charge(usd="0.05", user="anna", scopes={"org": None}, id="job-1")["week"].spent_usd == 1
    limiter.close()
    assert events == []


def test_holds_lapse_and_resets_stand(limiter, clock):
    spending = limiter.spending("ben")
    assert (dollars(spending)[:3], spending["5h"].held_usd) == (["0.02", "0.02", "0.42"], Decimal("0.10"))
    clock.advance("1m")
    spending = limiter.spending("ben")
    assert (dollars(spending)[:3], spending["5h"].held_usd) == (["0.05", "0.05", "0.45"], 0)


def test_the_store(limiter, backend):
    with RedisStore(backend.target("sync"), backend.namespace) as store:
        readings = store.read("anna", [Rolling("1h", usd=1), FirstUse("5h", tokens=9)], 3_000_000)
    assert [(each.tokens, each.cost_micro_usd) for each in readings] == [(12, 34), (12, None)]
