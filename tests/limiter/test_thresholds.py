import threading
from decimal import Decimal

from redislimits import Calendar, Rolling, ThresholdEvent, Total, Usage
from tests.limiter.common import at, spend


def test_a_threshold_fires_once_per_period_across_replicas(make, clock):
    events = []
    replicas = [make(Calendar("day", usd=10), on_threshold=events.append) for _ in range(2)]
    for _ in range(2):
        for number in range(12):
            replicas[number % 2].charge(usd=1, user="anna", chat="c1")
        clock.advance("1d")
    for replica in replicas:
        replica.close()
    assert sorted((event.start.day, event.threshold, event.used) for event in events) == [
        (day, share, share * 10) for day in (1, 2) for share in (0.8, 1)
    ]
    assert min(events, key=lambda event: (event.start, event.threshold)) == ThresholdEvent(
        "day", "user", "day", None, "usd", 0.8, 0.8, Decimal(8), Decimal(10), Decimal(2),
        at("2026-01-01T00:00Z"), at("2026-01-02T00:00Z"), "anna", "c1", {},
    )  # fmt: skip


def test_each_unit_has_its_own_and_a_reset_rearms_them(make):
    events = []
    limiter = make(Total(tokens=10, messages=1), thresholds=[1], on_threshold=events.append)
    for _ in range(2):
        spend(limiter, tokens=10)
        limiter.reset_window("total", user="anna")
    limiter.close()
    assert sorted(event.unit for event in events) == ["messages"] * 2 + ["tokens"] * 2


def test_a_rolling_window_fires_at_most_once_per_duration(make, clock):
    events = []
    limiter = make(Rolling("1h", tokens=10, enforce=False), thresholds=[0.5], on_threshold=events.append)
    for _ in range(7):
        limiter.charge(Usage(5), user="anna")
        clock.advance("20m")
    limiter.close()
    assert len(events) == 3


def test_the_turn_does_not_wait_for_the_callback_but_close_does(build, caplog):
    released = threading.Event()

    def slow(event):
        assert released.wait(20)
        raise RuntimeError("the mail server is down")

    limiter = build("memory://", Total(usd=1), thresholds=[1], on_threshold=slow)
    assert spend(limiter, usd=1).state == "exhausted"
    released.set()
    limiter.close()
    assert "the mail server is down" in caplog.text


def test_an_event_of_a_custom_scope_says_whose_it_is(make):
    events = []
    limiter = make(Total(usd=1, scope="org"), thresholds=[1], on_threshold=events.append)
    limiter.charge(usd=1, user="anna", scopes={"org": "acme"})
    limiter.close()
    assert [(event.scope, event.user, event.scopes) for event in events] == [("org", "anna", {"org": "acme"})]
