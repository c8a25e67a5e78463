"""The pure functions, and the checks around them."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from redislimits import Calendar, ConfigError, CostUnanswered, FirstUse, Rolling, Total, UnpricedModel
from redislimits.store import (
    EMPTY_RECORD,
    GLOBAL_KEY,
    MemoryStore,
    Record,
    charge_record,
    governs_cost,
    read_record,
    resolve_windows,
    retry_after_ms,
)

WINDOWS = [Rolling("10s", tokens=5), Rolling("60s", usd=1), FirstUse("30s", tokens=5), FirstUse("30s", usd=1)]


@pytest.fixture
def readings():
    return read_record(charge_record(EMPTY_RECORD, 5, 1000, WINDOWS, 7), WINDOWS, 2000)


def test_a_charge_is_one_slot_and_one_bucket_per_width():
    record = charge_record(EMPTY_RECORD, 5, 1000, [*WINDOWS, FirstUse("1h", tokens=1)], 7)
    assert record.slots == ((1000, 5, 7, False),)
    assert record.buckets == ((30_000, 1000, 5, 7, False), (3_600_000, 1000, 5, 7, False))


def test_with_no_dollar_window_a_row_has_no_cost():
    record = charge_record(EMPTY_RECORD, 5, 1000, WINDOWS[::2], 7)
    assert [row.cost_micro_usd for row in record.slots + record.buckets] == [None, None]


def test_a_record_is_never_changed():
    first = charge_record(EMPTY_RECORD, 5, 1000, WINDOWS, 7)
    before = json.dumps(first)
    charge_record(first, 5, 1000, WINDOWS, None)
    assert json.dumps(first) == before
    assert EMPTY_RECORD.slots == EMPTY_RECORD.buckets == ()
    for target, field in (first, "slots"), (first.slots[0], "tokens"), (first.buckets[0], "tokens"):
        with pytest.raises(AttributeError):
            setattr(target, field, 0)


def test_a_record_goes_through_json_and_back():
    record = charge_record(EMPTY_RECORD, 5, 1000, WINDOWS, None)
    back = Record(*json.loads(json.dumps(record)))
    assert read_record(back, WINDOWS, 2000) == read_record(record, WINDOWS, 2000)
    assert charge_record(back, 1, 1000, WINDOWS, 2) == charge_record(record, 1, 1000, WINDOWS, 2)


def test_cost_is_governed_by_any_dollar_ceiling_even_zero():
    assert governs_cost(WINDOWS) and governs_cost([Rolling("1s", usd=0)])
    assert not governs_cost(WINDOWS[::2]) and not governs_cost([])


def test_valid_windows_come_back_unchanged():
    assert resolve_windows(WINDOWS) is WINDOWS


@pytest.mark.parametrize(
    "windows",
    [
        [Calendar("day", tokens=1)],
        [Total(usd=1)],
        [Rolling("1h", tokens=lambda who: 1)],
        [Rolling("1h", usd=lambda who: 1)],
        [Rolling("1h", tokens=1, messages=1)],
        [Rolling("1h", tokens=1, scope="service")],
        [Rolling("1h", tokens=1, enforce=False)],
        [FirstUse("1h", tokens=1, carry_overrun=True)],
        [{"duration": "1h", "tokens": 1}],
        Rolling("1h", tokens=1),
        None,
    ],
)
def test_anything_else_is_an_invalid_window(windows):
    with pytest.raises(ConfigError) as caught:
        resolve_windows(windows)
    assert caught.value.code == "config.usage_window_invalid"


def test_the_names_that_engines_rely_on():
    assert GLOBAL_KEY == "__usage_global__"
    assert UnpricedModel.code == "config.usage_window_unpriced"


def test_the_wait_is_the_largest_hint(readings):
    assert [reading.retry_after_ms for reading in readings] == [9000, 0, 29_000, 0]
    assert retry_after_ms(readings) == retry_after_ms(readings, WINDOWS) == 29_000


def test_there_is_no_wait_while_nothing_is_exhausted(readings):
    assert retry_after_ms(readings[1::2]) is None
    assert retry_after_ms([], []) is None


def test_a_dollar_window_must_be_answered_with_a_cost(readings):
    readings[1] = replace(readings[1], cost_micro_usd=None)
    with pytest.raises(CostUnanswered, match="no cost"):
        retry_after_ms(readings)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda readings: readings[:-1],
        lambda readings: readings + readings[:1],
        lambda readings: readings[::-1],
        lambda readings: [replace(readings[0], window=Rolling("10s", tokens=6)), *readings[1:]],
        lambda readings: [replace(readings[0], window=Rolling("11s", tokens=5)), *readings[1:]],
        lambda readings: [replace(readings[0], window=FirstUse("10s", tokens=5)), *readings[1:]],
        lambda readings: [*readings[:-1], replace(readings[-1], window=FirstUse("30s", tokens=1))],
    ],
    ids=["missing", "extra", "reordered", "ceiling", "width", "shape", "dollars dropped"],
)
def test_readings_must_answer_the_windows_given(readings, spoil):
    with pytest.raises(CostUnanswered):
        retry_after_ms(spoil(readings), WINDOWS)


def test_a_windows_id_is_no_part_of_that_check(readings):
    assert retry_after_ms(readings[:1], [Rolling("10s", tokens=5, id="other")]) == 9000


def test_threads_lose_no_charge_in_a_memory_store():
    store, interval = MemoryStore(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # or each thread would finish its charge before the next one ran
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: store.charge("k", 1, n % 10, WINDOWS, 2), range(1000)))
    finally:
        sys.setswitchinterval(interval)
    assert [reading.tokens for reading in store.read("k", WINDOWS, 10)] == [1000] * 4
