"""A long rolling log is thinned: it may count a charge a little too long, but never too briefly.

The size at which that starts is lowered here. MODEL_SLOTS=25000 runs at the real one, in some minutes.
"""

import os
import random
from bisect import bisect_right
from datetime import timedelta

import pytest

from redislimits import Limiter, Rolling, Usage
from redislimits.ledger import scripts
from redislimits.store import RedisStore
from tests.model.calendars import MINUTE, instant

EXACT_SLOTS = int(os.environ.get("MODEL_SLOTS", 300))
BURST, BURSTS = EXACT_SLOTS // 10, 90
WIDTHS = NARROW, WIDE = 5 * MINUTE, 30 * MINUTE
START = 1_792_785_600_000


@pytest.fixture(autouse=True)
def short_log(monkeypatch):
    read_source, setting, patched = scripts.read_source, "EXACT_SLOTS = 25000\n", []

    def lowered(path):
        source = read_source(path)
        patched.append(setting in source)
        return source.replace(setting, f"EXACT_SLOTS = {EXACT_SLOTS}\n")

    monkeypatch.setattr(scripts, "read_source", lowered)
    scripts.link.cache_clear(), scripts.library.cache_clear()
    yield
    scripts.link.cache_clear(), scripts.library.cache_clear()
    assert any(patched), f"no script has {setting!r} any more"


class Truth:
    """Every charge's time, once for each token in it."""

    def __init__(self):
        self.times = []

    def add(self, at, tokens):
        place = bisect_right(self.times, at)
        self.times[place:place] = [at] * tokens

    def since(self, cutoff):
        return len(self.times) - bisect_right(self.times, cutoff)


class ThroughLimiter:
    lag = 0

    def __init__(self, url, namespace):
        self.ceiling = None
        windows = [
            Rolling(timedelta(milliseconds=width), tokens=lambda who: self.ceiling) for width in WIDTHS
        ]
        self.client = Limiter(url, windows, namespace=namespace, clock=lambda: self.now / 1000, timeout=60)

    def charge(self, at, tokens):
        self.now = at
        self.client.charge(Usage(tokens), user="anna")

    def read(self, now):
        self.now = now
        return [reading.spent_tokens for reading in self.client.spending("anna")]

    def reset(self, truths):
        self.client.reset_window("30m", user="anna")
        truths[WIDE] = Truth()

    def check_waits(self, now, truths, ceiling):
        self.now, self.ceiling = now, ceiling
        for width, reading in zip(WIDTHS, self.client.spending("anna"), strict=True):
            if truths[width].since(now - width) >= ceiling:
                assert (
                    0 <= instant(reading.resets_at) - (truths[width].times[-ceiling] + width) <= width // 1000
                )


class ThroughTurns(ThroughLimiter):
    def charge(self, at, tokens):
        self.now = at
        with self.client.turn("anna") as turn:
            turn.record(Usage(tokens))


class ThroughStore:
    lag = 20  # its charges may be back-dated by this much

    def __init__(self, url, namespace):
        self.windows = [Rolling(timedelta(milliseconds=width), tokens=1) for width in WIDTHS]
        self.client = RedisStore(url, namespace, timeout=60)

    def charge(self, at, tokens):
        self.client.charge("anna", tokens, at, self.windows)

    def read(self, now):
        return [reading.tokens for reading in self.client.read("anna", self.windows, now)]

    def reset(self, truths):
        """A store's only reset is a charge with no rolling window, which drops every slot."""
        self.client.charge("anna", 0, START, [])
        truths.update({width: Truth() for width in WIDTHS})

    def check_waits(self, now, truths, ceiling):
        for index, reading in enumerate(self.client.read("anna", self.windows, now)):
            if reading.exhausted:
                before, after = (self.read(now + reading.retry_after_ms - early)[index] for early in (1, 0))
                assert reading.tokens == before > after


@pytest.mark.parametrize("through", [ThroughLimiter, ThroughStore])
def test_a_thinned_log_errs_only_toward_refusing_and_by_a_thousandth(server, namespace, through):
    dice, subject = random.Random(os.environ.get("MODEL_SEED", "0")), through(server.url, namespace)
    truths, slots, now = {width: Truth() for width in WIDTHS}, set(), START
    late = exact = peak = 0

    def check():
        """Look ahead, to when some charges leave each window."""
        nonlocal late, exact
        for index, width in enumerate(WIDTHS):
            truth = truths[width]
            inside = truth.times[len(truth.times) - truth.since(now - width) :]
            for at in dice.sample(inside, min(2, len(inside))):
                for then in at + width - 1, at + width, at + width + width // 1000:
                    counted, least = subject.read(then)[index], truth.since(then - width)
                    assert least <= counted <= truth.since(then - width - width // 1000)
                    if len(slots) <= EXACT_SLOTS:
                        assert counted == least
                        exact += 1
                    late += counted > least
        subject.check_waits(now, truths, dice.randint(1, BURST * 10))

    with subject.client:
        for burst in range(BURSTS):
            now += round(50 * 6000 ** dice.random())  # from 50 ms to 5 minutes, evenly over the scales
            for step in range(BURST):
                now += dice.randint(1, 2)
                at, tokens = now - dice.randint(0, subject.lag), dice.randint(1, 3)
                subject.charge(at, tokens)
                for truth in truths.values():
                    truth.add(at, tokens)
                slots.add(at)
                if len(slots) == EXACT_SLOTS:
                    check()
                if (burst, step) == (BURSTS * 2 // 3, BURST // 2):
                    subject.reset(truths)
            check()
            (log,) = server.client.keys(f"{namespace}:*:log")
            peak = max(peak, server.client.zcard(log))

    assert exact and late, "the run must see the log both whole and thinned"
    assert EXACT_SLOTS - BURST < peak <= EXACT_SLOTS + BURST


@pytest.mark.parametrize("through", [ThroughLimiter, ThroughTurns, ThroughStore])
def test_a_steady_stream_is_thinned_behind_its_head_as_it_ages(server, namespace, through):
    """Of evenly spaced slots, the newest 2,000 must stay, and then every second one: 3,000 of 4,000."""
    subject, charges = through(server.url, namespace), max(4000, EXACT_SLOTS * 2)
    with subject.client:
        for number in range(charges):
            subject.charge(START + number * 10, 1)
        assert subject.read(START + charges * 10)[-1] == charges
    (log,) = server.client.keys(f"{namespace}:*:log")
    assert 3000 <= server.client.zcard(log) <= max(3100, EXACT_SLOTS + 100)
