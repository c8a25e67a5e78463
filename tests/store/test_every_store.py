"""What `MemoryStore`, `RedisStore` and `AsyncRedisStore` must all do alike."""

from datetime import timedelta

import pytest

from redislimits import Calendar, ConfigError, CostUnanswered, FirstUse, Rolling, Total
from redislimits.store import GLOBAL_KEY, MemoryStore, StoreReading, retry_after_ms

T = 1_767_225_600_000
ROLLING, FIRST_USE = Rolling("60s", tokens=100), FirstUse("60s", tokens=100)

both_shapes = pytest.mark.parametrize("shape", [Rolling, FirstUse])


def tokens(store, windows, now, key="k"):
    return [reading.tokens for reading in store.read(key, windows, now)]


def costs(store, windows, now):
    return [(reading.cost_micro_usd, reading.cost_unknown) for reading in store.read("k", windows, now)]


class Behaviour:
    def test_an_unused_key_reads_as_nothing(self, store):
        priced = Rolling("1h", usd=1)
        assert store.read("k", [FIRST_USE, priced], T) == [
            StoreReading(FIRST_USE, 0, None, False, False, 0),
            StoreReading(priced, 0, 0, False, False, 0),
        ]

    def test_readings_come_in_order_with_the_windows_as_given(self, store):
        windows = [FirstUse("1h", tokens=5), ROLLING, Rolling("1s", tokens=9), ROLLING]
        store.charge("k", 7, T, windows)
        readings = store.read("k", windows, T + 1000)
        assert all(reading.window is window for reading, window in zip(readings, windows, strict=True))
        assert [reading.tokens for reading in readings] == [7, 7, 0, 7]
        assert store.read("k", [], T) == []

    def test_keys_are_separate(self, store):
        keys = [GLOBAL_KEY, "a}{b", "a", "a:log", "service", "Анна"]
        for amount, key in enumerate(keys, 1):
            store.charge(key, amount, T, [ROLLING, FIRST_USE])
        assert [tokens(store, [ROLLING, FIRST_USE], T, key) for key in keys] == [[n, n] for n in range(1, 7)]

    def test_a_rolling_window_holds_a_charge_for_exactly_its_width(self, store):
        store.charge("k", 5, T, [ROLLING])
        assert [tokens(store, [ROLLING], T + later) for later in (0, 59_999, 60_000)] == [[5], [5], [0]]

    def test_a_bucket_lapses_whole_and_the_next_opens_on_the_next_charge(self, store):
        store.charge("k", 5, T, [FIRST_USE])
        store.charge("k", 6, T + 59_999, [FIRST_USE])
        assert [tokens(store, [FIRST_USE], T + later) for later in (59_999, 60_000)] == [[11], [0]]
        store.charge("k", 100, T + 90_000, [FIRST_USE])
        assert store.read("k", [FIRST_USE], T + 90_000) == [
            StoreReading(FIRST_USE, 100, None, False, True, 60_000)
        ]

    def test_a_charge_at_the_lapse_opens_a_new_bucket(self, store):
        store.charge("k", 5, T, [FIRST_USE])
        store.charge("k", 6, T + 60_000, [FIRST_USE])
        assert tokens(store, [FIRST_USE], T + 60_000) == [6]

    def test_a_read_opens_no_bucket(self, store):
        store.read("k", [FIRST_USE], T)
        store.charge("k", 5, T + 59_000, [FIRST_USE])
        assert tokens(store, [FIRST_USE], T + 61_000) == [5]

    @both_shapes
    def test_windows_of_one_width_share_a_row_whatever_their_ids(self, store, shape):
        store.charge("k", 5, T, [shape("60s", tokens=100, id="a"), shape("1m", tokens=5, id="b")])
        readings = store.read("k", [shape("1m", tokens=6, id="b"), shape("60s", tokens=5, id="c")], T)
        assert [(reading.tokens, reading.exhausted) for reading in readings] == [(5, False), (5, True)]

    def test_one_slot_serves_every_rolling_window_but_a_bucket_only_its_width(self, store):
        store.charge("k", 5, T, [ROLLING, FIRST_USE])
        assert tokens(store, [Rolling("1h", tokens=9), FirstUse("1h", tokens=9)], T) == [5, 0]

    def test_equal_charges_in_one_millisecond_all_count(self, store):
        for _ in range(20):
            store.charge("k", 1, T, [ROLLING, FIRST_USE])
        assert tokens(store, [ROLLING, FIRST_USE], T) == [20, 20]

    def test_a_charge_drops_slots_older_than_its_widest_rolling_window(self, store):
        wide = Rolling("1h", tokens=100)
        store.charge("k", 1, T, [wide])
        store.charge("k", 2, T + 1, [wide])
        store.charge("k", 4, T + 60_000, [Rolling("1s", tokens=9), ROLLING])
        assert tokens(store, [wide], T + 60_000) == [6]

    def test_a_charge_with_no_rolling_window_drops_every_slot(self, store):
        store.charge("k", 1, T, [ROLLING])
        store.charge("k", 2, T, [FIRST_USE])
        assert tokens(store, [ROLLING, FIRST_USE], T) == [0, 2]

    def test_a_charge_drops_buckets_of_widths_no_longer_given(self, store):
        hour = FirstUse("1h", tokens=100)
        store.charge("k", 1, T, [FIRST_USE, hour])
        store.charge("k", 2, T, [hour])
        assert tokens(store, [FIRST_USE, hour], T) == [0, 3]

    def test_a_charge_out_of_order_joins_the_open_bucket_and_keeps_its_own_time(self, store):
        windows = [ROLLING, FIRST_USE]
        store.charge("k", 1, T, windows)
        store.charge("k", 2, T - 10_000, windows)
        assert [tokens(store, windows, T + later) for later in (49_999, 50_000, 60_000)] == [
            [3, 3],
            [1, 3],
            [0, 0],
        ]

    def test_a_charge_dated_among_dropped_slots_does_not_bring_them_back(self, store):
        for amount, at in (1, T), (2, T + 100_000), (4, T - 5):
            store.charge("k", amount, at, [ROLLING])
        assert tokens(store, [Rolling("1h", tokens=9)], T + 100_000) == [6]

    def test_a_read_leaves_out_later_slots(self, store):
        store.charge("k", 1, T, [ROLLING])
        store.charge("k", 2, T + 10, [ROLLING])
        assert [tokens(store, [ROLLING], T + later) for later in (-1, 9, 10)] == [[0], [1], [3]]

    def test_one_dollar_window_puts_the_cost_on_every_row(self, store):
        store.charge("k", 1, T, [ROLLING, FIRST_USE, FirstUse("1h", usd=1)], 250)
        assert costs(store, [Rolling("60s", usd=1), FirstUse("60s", usd=1)], T) == [(250, False)] * 2

    @both_shapes
    def test_only_a_dollar_window_answers_for_cost(self, store, shape):
        windows = [shape("60s", tokens=9), shape("60s", usd=1)]
        store.charge("k", 1, T, windows, 250)
        store.charge("k", 1, T, windows, None)
        assert costs(store, windows, T) == [(None, False), (250, True)]

    def test_an_unknown_cost_lasts_as_long_as_its_slot_or_bucket(self, store):
        windows = [Rolling("10s", usd=1), FirstUse("60s", usd=1)]
        store.charge("k", 1, T, windows, None)
        store.charge("k", 1, T + 5000, windows, 3)
        assert costs(store, windows, T + 9999) == [(3, True), (3, True)]
        assert costs(store, windows, T + 10_000) == [(3, False), (3, True)]
        store.charge("k", 1, T + 60_000, windows, 0)
        assert costs(store, windows, T + 60_000) == [(0, False), (0, False)]

    def test_an_omitted_cost_is_refused_and_nothing_is_written(self, store):
        store.charge("k", 1, T, [FIRST_USE])
        with pytest.raises(CostUnanswered) as caught:
            store.charge("k", 5, T, [ROLLING, Rolling("1h", usd=1)])
        assert caught.value.code == "usage_window.store_cost_unanswered"
        assert tokens(store, [ROLLING, FIRST_USE], T) == [0, 1]

    @both_shapes
    def test_with_no_dollar_window_the_cost_is_not_stored(self, store, shape):
        for cost in 250, None:
            store.charge("k", 1, T, [shape("60s", tokens=9)], cost)
        assert costs(store, [shape("60s", usd=1)], T) == [(0, False)]

    @both_shapes
    def test_rows_keep_their_cost_while_the_dollar_window_is_away(self, store, shape):
        priced = [shape("60s", usd=1)]
        store.charge("k", 1, T, priced, 250)
        store.charge("k", 1, T, priced, None)
        store.charge("k", 1, T, [shape("60s", tokens=9)], 999)
        store.charge("k", 1, T + 1, priced, 50)
        assert costs(store, priced, T + 1) == [(300, True)]

    @both_shapes
    @pytest.mark.parametrize(
        ("spent", "cost", "exhausted"), [(9, 999, False), (10, 0, True), (0, 1000, True)]
    )
    def test_each_ceiling_binds_on_its_own(self, store, shape, spent, cost, exhausted):
        windows = [shape("60s", tokens=10, usd="0.001")]
        store.charge("k", spent, T, windows, cost)
        (reading,) = store.read("k", windows, T + 1000)
        assert (reading.exhausted, reading.retry_after_ms) == (exhausted, 59_000 if exhausted else 0)

    def test_the_hint_is_when_the_oldest_slot_ages_out(self, store):
        store.charge("k", 10, T, [ROLLING])
        store.charge("k", 100, T + 30_000, [ROLLING])
        assert retry_after_ms(store.read("k", [ROLLING], T + 40_000), [ROLLING]) == 20_000

    @both_shapes
    def test_a_charge_of_no_tokens_is_a_row_all_the_same(self, store, shape):
        windows = [shape("60s", tokens=100)]
        store.charge("k", 0, T, windows)
        store.charge("k", 100, T + 30_000, windows)
        assert retry_after_ms(store.read("k", windows, T + 40_000)) == 20_000

    @both_shapes
    def test_the_hint_of_an_empty_window_is_its_width(self, store, shape):
        windows = [shape(timedelta(milliseconds=1234), tokens=0)]
        assert retry_after_ms(store.read("k", windows, T)) == 1234
        store.charge("k", 1, T, windows)
        assert retry_after_ms(store.read("k", windows, T + 5000)) == 1234

    def test_other_windows_are_refused(self, store):
        for window in Calendar("day", tokens=1), Total(tokens=1), Rolling("1h", messages=1):
            with pytest.raises(ConfigError, match="store"):
                store.charge("k", 1, T, [ROLLING, window])
            with pytest.raises(ConfigError, match="store"):
                store.read("k", [window], T)
        assert tokens(store, [ROLLING], T) == [0]

    def test_bad_arguments_are_refused_and_nothing_is_written(self, store):
        windows = [Rolling("60s", usd=1)]
        good = {"key": "k", "tokens": 1, "at": T, "windows": windows, "cost_micro_usd": 1}
        numbers = [-1, 1.5, float("nan"), float("inf"), True, "1", 2**53]
        bad = {
            "key": ["", None],
            "tokens": [*numbers, None],
            "at": [*numbers, None],
            "cost_micro_usd": numbers,
        }
        for name, values in bad.items():
            for value in values:
                with pytest.raises((TypeError, ValueError), match=name):
                    store.charge(**good | {name: value})
        for now in numbers:
            with pytest.raises((TypeError, ValueError), match="now"):
                store.read("k", windows, now)
        assert store.read("k", windows, T) == [StoreReading(windows[0], 0, 0, False, False, 0)]


class TestMemoryStore(Behaviour):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestRedisStores(Behaviour):
    @pytest.fixture
    def store(self, connect):
        return connect()
