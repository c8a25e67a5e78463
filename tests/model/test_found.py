"""Cases that the state machines found, cut down to plain examples."""

from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import pytest

from redislimits import Calendar, FirstUse, LimitExceeded, Rolling, Total, TurnRules, Usage
from tests.model.calendars import DAY
from tests.model.keyspace import Keyspace

# Background checkpoints run on real time, so a long lease keeps them out of the way.
LEASE = TurnRules(lease="1h")


def prompt(tokens):
    return "word" * tokens


@pytest.fixture
def make(server, build):
    return lambda *windows: build(server.url, *windows, turn=LEASE)


@pytest.fixture
def days_pass(server, namespace, clock):
    """For the keys' expiry too, and not only for the limiter's clock."""

    def days_pass(days):
        clock.advance(f"{days}d")
        Keyspace([server], namespace).age(days * DAY)

    return days_pass


def test_a_dead_replicas_estimate_is_paid_off_by_the_idle_days_since(make, days_pass):
    limiter = make(Calendar("day", tokens=10, carry_overrun=True))
    limiter.begin("anna", prompt=prompt(25))
    days_pass(40)
    assert limiter.spending("anna")["day"].spent_tokens == 0


def test_a_dead_replicas_estimate_adds_to_what_its_window_had_spent(make, days_pass):
    limiter = make(FirstUse("5h", tokens=10, carry_overrun=True))
    limiter.begin("anna", prompt=prompt(8))
    limiter.charge(Usage(9), user="anna")
    days_pass(3)
    assert limiter.spending("anna")["5h"].carried_tokens == 7


def test_a_turn_days_late_is_still_booked_after_a_reset(make, days_pass):
    limiter = make(FirstUse("5h", tokens=10))
    turn = limiter.begin("anna")
    limiter.reset_window("5h", user="anna")
    days_pass(3)
    turn.record(Usage(4))
    assert turn.settle()["5h"].spent_tokens == 4


def test_a_turn_days_late_stays_out_of_a_newer_first_use_window(make, days_pass):
    limiter = make(FirstUse("5h", tokens=10))
    turn = limiter.begin("anna")
    days_pass(3)
    limiter.charge(Usage(1), user="anna")
    turn.record(Usage(45))
    assert turn.settle()["5h"].spent_tokens == 1


def test_late_spend_under_no_ceiling_still_fills_its_window(make, clock):
    limiter = make(FirstUse("5h", tokens=10, carry_overrun=True))
    bound = limiter.begin("anna")
    limiter.set_user_settings("anna", limits={"5h": None})
    unbound = limiter.begin("anna")
    clock.advance("5h")
    limiter.charge(Usage(0), user="anna")
    for turn in unbound, bound:
        turn.record(Usage(8))
        spending = turn.settle()
    assert spending["5h"].carried_tokens == 6


def test_late_debt_counts_what_was_spent_under_no_ceiling_since_a_reset(make, clock):
    limiter = make(FirstUse("5h", tokens=10, carry_overrun=True))
    turn = limiter.begin("anna")
    limiter.reset_window("5h", user="anna")
    limiter.set_user_settings("anna", limits={"5h": None})
    limiter.charge(Usage(9), user="anna")
    clock.advance("5h")
    limiter.charge(Usage(0), user="anna")
    turn.record(Usage(10))
    assert turn.settle()["5h"].carried_tokens == 9


def test_a_refund_takes_back_the_debt_that_the_estimate_handed_on(make, clock):
    limiter = make(Calendar("day", tokens=10, carry_overrun=True))
    turn = limiter.begin("anna", prompt=prompt(14))
    clock.advance("1d")
    assert limiter.charge(Usage(1), user="anna")["day"].carried_tokens == 4
    assert turn.cancel()["day"].carried_tokens == 0


@pytest.mark.parametrize("window", [Total(tokens=99), Calendar("day", tokens=99), FirstUse("5h", tokens=99)])
def test_an_estimate_billed_after_a_reset_is_refunded(make, clock, window):
    limiter = make(window)
    turn = limiter.begin("anna", prompt=prompt(5))
    limiter.reset_window(window.id, user="anna")
    clock.advance("1h")
    assert limiter.spending("anna")[window.id].spent_tokens == 5
    assert turn.cancel()[window.id].spent_tokens == 0


def test_resetting_one_rolling_window_does_not_stop_a_refund_in_another(make, clock):
    limiter = make(Rolling("5h", tokens=99), Rolling("7d", tokens=99))
    turn = limiter.begin("anna", prompt=prompt(5))
    clock.advance("1h")
    limiter.reset_window("5h", user="anna")
    limiter.charge(Usage(2), user="anna")
    assert [reading.spent_tokens for reading in turn.cancel()] == [2, 2]


def test_an_estimate_is_refunded_after_two_lapses(make, clock):
    limiter = make(Rolling("7d", tokens=99))
    turn = limiter.begin("anna", prompt=prompt(5))
    for _ in range(2):
        turn.checkpoint()
        clock.advance("1h")
        assert limiter.spending("anna")["7d"].spent_tokens == 5
    assert turn.cancel()["7d"].spent_tokens == 0


def test_unpriced_tokens_beyond_a_billed_estimate_are_flagged(make, clock):
    limiter = make(Rolling("5h", usd=1))
    turn = limiter.begin("anna")
    turn.record(Usage(5), model="nobody-prices-this")
    turn.record(Usage(5), model="m")
    turn.checkpoint()
    clock.advance("6h")
    assert not limiter.spending("anna")["5h"].cost_unknown
    turn.record(Usage(3), model="nobody-prices-this")
    reading = turn.settle()["5h"]
    assert (reading.spent_tokens, reading.spent_usd, reading.cost_unknown) == (3, Decimal(0), True)


def test_a_refusal_by_another_slot_opens_no_window_while_an_older_turn_runs(cluster, build, clock):
    limiter = build(cluster.url, FirstUse("10m", tokens=99), Total(messages=1, scope="service"), turn=LEASE)
    older = limiter.begin("anna")
    clock.advance("10m")
    with pytest.raises(LimitExceeded):
        limiter.begin("anna")
    assert limiter.spending("anna")["10m"].start is None
    older.cancel()


def test_a_wider_rolling_window_does_not_count_all_that_was_ever_spent(make, clock):
    old, new = make(Rolling("1h", tokens=99)), make(Rolling("1h", tokens=99), Rolling("7d", tokens=99))
    for _ in range(60):
        clock.advance("12h")
        old.charge(Usage(1), user="anna")
    assert 1 <= new.spending("anna")["7d"].spent_tokens <= 14


def test_a_replica_without_the_window_leaves_its_counters_for_an_open_turn(make, days_pass):
    new = make(Rolling("1h", tokens=99), Calendar("day", tokens=10, carry_overrun=True))
    new.begin("anna", prompt=prompt(25))
    make(Rolling("1h", tokens=99)).spending("anna")
    days_pass(40)
    assert new.spending("anna")["day"].spent_tokens == 0


def test_a_settle_leaves_alone_a_leases_key_that_is_not_the_ledgers(make, server, namespace):
    turn = make(Rolling("1h", tokens=99)).begin("anna")
    server.client.set(key := f"{namespace}:{{user:anna}}:leases", "someone else's")
    turn.record(Usage(3))
    assert turn.settle()["1h"].spent_tokens == 3
    assert server.client.get(key) == "someone else's"


def test_a_returned_message_stays_returned_as_it_ages(make, clock):
    limiter = make(Rolling("1m", messages=9))
    limiter.begin("anna").cancel()
    for wait in "59s", "61s":
        clock.advance(wait)
        with limiter.turn("anna") as turn:
            turn.record(Usage(1))
        assert limiter.spending("anna")["1m"].spent_messages == 1


def test_a_turn_whose_hold_was_forgotten_is_still_one_message(make, clock):
    limiter = make(Total(messages=9))
    turn = limiter.begin("anna")
    for wait in "1h", "7d":
        clock.advance(wait)
        limiter.spending("anna")
    turn.record(Usage(1))
    assert turn.settle()["total"].spent_messages == 1


def test_a_turn_days_late_does_not_announce_its_ended_window_again(server, build, days_pass):
    events = []
    limiter = build(
        server.url, FirstUse("5h", tokens=10), turn=LEASE, thresholds=[1], on_threshold=events.append
    )
    turn = limiter.begin("anna")
    limiter.charge(Usage(10), user="anna")
    days_pass(3)
    turn.record(Usage(10))
    turn.settle()
    limiter.close()
    assert len(events) == 1


@pytest.mark.parametrize("window", [Calendar("day", tokens=10), FirstUse("5h", tokens=10)])
def test_a_turn_that_is_admitted_afresh_spends_in_the_period_that_admitted_it(make, clock, window):
    limiter = make(window)
    ticket = limiter.begin("anna").detach()
    clock.advance("3d")
    turn = limiter.resume(ticket)
    turn.record(Usage(10))
    assert turn.settle().state == "exhausted"


def test_a_turn_that_is_admitted_afresh_cannot_spend_credits_that_expired_in_the_queue(make, clock):
    limiter = make(Total(usd=1, credits=True))
    limiter.grant(5, id="trial", user="anna", expires_at=datetime(2026, 1, 2, tzinfo=UTC))
    ticket = limiter.begin("anna").detach()
    clock.advance("3d")
    turn = limiter.resume(ticket)
    turn.record(usd=3)
    spending = turn.settle()
    assert (spending["total"].spent_usd, spending.credit_usd) == (3, 0)


def test_a_turn_that_is_admitted_afresh_is_refunded_in_the_period_that_it_took_from(make, clock):
    limiter = make(Calendar("day", tokens=99, messages=9), Total(tokens=99, messages=9))
    turn = limiter.begin("anna", prompt=prompt(5))
    clock.advance("1h")
    assert limiter.spending("anna")["day"].spent_tokens == 5
    ticket = turn.detach()
    clock.advance("1d")
    with limiter.turn("anna") as other:
        other.record(Usage(7))
    spending = limiter.resume(ticket).cancel()
    assert [(each.spent_tokens, each.spent_messages) for each in spending] == [(7, 1), (7, 1)]


@pytest.mark.parametrize("asks", ["reserve", "resume"])
def test_any_refusal_opens_a_window_that_has_debt_to_pay(make, clock, asks):
    limiter = make(FirstUse("10m", tokens=10, carry_overrun=True))
    turn = limiter.begin("anna")
    ask = turn.reserve if asks == "reserve" else partial(limiter.resume, turn.detach("1m"))
    limiter.charge(Usage(25), user="anna")
    clock.advance("10m")
    with pytest.raises(LimitExceeded) as refusal:
        ask()
    clock.advance(f"{refusal.value.retry_after:.0f}s")
    ask()
    assert limiter.spending("anna")["10m"].carried_tokens == 5


@pytest.mark.parametrize("asks", ["reserve", "resume"])
def test_the_wait_of_a_running_turn_is_true_of_every_slot(cluster, build, clock, asks):
    windows = Calendar("day", tokens=10), Calendar("month", tokens=10, scope="service")
    limiter = build(cluster.url, *windows, turn=LEASE)
    turn = limiter.begin("anna")
    ask = turn.reserve if asks == "reserve" else partial(limiter.resume, turn.detach("1m"))
    limiter.charge(Usage(10), user="anna")
    clock.advance("1m")
    with pytest.raises(LimitExceeded) as refusal:
        ask()
    assert refusal.value.window_id == "service-month"


@pytest.mark.parametrize("window_limit", [{"messages": 3}, {"tokens": 99}])
def test_a_reserve_that_another_slot_refuses_leaves_the_models_window_alone(cluster, build, window_limit):
    windows = FirstUse("5h", id="m", models=["m"], **window_limit), Total(tokens=10, scope="service")
    turn = build(cluster.url, *windows, turn=LEASE).begin("anna")
    with pytest.raises(LimitExceeded):
        turn.reserve(tokens=11, model="m")
    turn.record(Usage(1))
    reading = turn.settle()["m"]
    assert (reading.spent_messages, reading.start) == (0, None)


def test_a_reset_books_lapsed_holds_under_the_anchors_of_the_other_windows(make, clock):
    anchors = {"anna": None}
    month = Calendar("month", usd=1, credits=True, anchor=lambda who: anchors[who.user])
    limiter = make(month, Rolling("5h", usd=9))
    limiter.grant(5, id="pack", user="anna")
    limiter.charge(usd=1, user="anna")
    turn = limiter.begin("anna")
    turn.record(usd=1)
    turn.checkpoint()
    clock.advance("2d")
    anchors["anna"] = date(2026, 1, 2)
    limiter.reset_window("5h", user="anna")
    spending = limiter.spending("anna")
    assert (spending["month"].spent_usd, spending.credit_usd) == (1, 5)


def test_a_cancel_takes_nothing_from_a_period_that_a_new_anchor_began(make, clock):
    anchors = {"anna": None}
    limiter = make(Calendar("month", tokens=99, messages=9, anchor=lambda who: anchors[who.user]))
    clock.advance("9d")
    turn = limiter.begin("anna", prompt=prompt(5))
    clock.advance("1h")
    assert limiter.spending("anna")["month"].spent_tokens == 5
    anchors["anna"] = date(2026, 1, 5)
    with limiter.turn("anna") as other:
        other.record(Usage(7))
    reading = turn.cancel()["month"]
    assert (reading.spent_tokens, reading.spent_messages) == (7, 1)


def test_a_step_of_a_turn_with_no_model_is_priced_as_its_reserve_said_even_after_a_handover(make):
    limiter = make(Total(usd=1, id="m", models=["m"]))
    turn = limiter.begin("anna")
    turn.reserve(model="m", max_output_tokens=100)
    turn = limiter.resume(turn.detach())
    turn.record(Usage(3, 4))
    reading = turn.settle()["m"]
    assert (reading.spent_usd, reading.cost_unknown) == (Decimal("0.000007"), False)


def test_past_spend_stays_out_of_a_narrower_rolling_window_that_has_a_newer_charge(make, clock):
    limiter = make(Rolling("1h", usd=5), Rolling("7d", usd=500))
    limiter.charge(usd=1, user="anna")
    spending = limiter.charge(usd=100, user="anna", at=datetime(2025, 12, 29, tzinfo=UTC))
    assert [reading.spent_usd for reading in spending] == [1, 101]
    clock.advance("30m")
    assert [reading.spent_usd for reading in limiter.charge(usd=2, user="anna")] == [3, 103]
    clock.advance("30m")
    assert [reading.spent_usd for reading in limiter.spending("anna")] == [2, 103]


def test_a_period_that_an_anchor_has_lengthened_keeps_its_spend_past_its_stored_end(make, clock):
    anchors = {"anna": date(2026, 1, 1)}
    limiter = make(Calendar("month", usd=50, anchor=lambda who: anchors[who.user]), Total(usd=500))
    limiter.charge(usd=10, user="anna")
    anchors["anna"] = date(2025, 12, 5)
    limiter.charge(usd=1, user="anna")
    anchors["anna"] = date(2025, 12, 25)
    clock.advance("10d")
    assert [limiter.spending("anna")["month"].spent_usd for _ in range(2)] == [11, 11]


@pytest.mark.parametrize("ending", ["cancel", "settle"])
def test_a_turn_whose_counters_expired_leaves_a_later_period_alone(make, days_pass, clock, ending):
    """Even though an older turn, which ends first, finds no counters either."""
    limiter = make(FirstUse("5h", tokens=100))
    older = limiter.begin("anna")
    clock.advance("6h")
    late = limiter.begin("anna", prompt=prompt(8))
    days_pass(1)
    limiter.spending("anna")
    days_pass(4)
    older.record(Usage(4))
    older.settle()
    limiter.charge(Usage(20), user="anna")
    if ending == "settle":
        late.record(Usage(30))
    assert getattr(late, ending)()["5h"].spent_tokens == 20


@pytest.mark.parametrize(
    "window",
    [FirstUse("5h", tokens=99, id="w"), Calendar("day", tokens=99, id="w"), Rolling("5h", tokens=99, id="w")],
    ids=["first use", "calendar", "rolling"],
)
def test_a_refund_stays_behind_a_reset_though_resets_were_counted_afresh(make, days_pass, window):
    limiter = make(window)
    limiter.reset_window("w", user="anna")
    turn = limiter.begin("anna", prompt=prompt(8))
    days_pass(1)
    limiter.spending("anna")
    days_pass(4)
    limiter.reset_window("w", user="anna")
    limiter.charge(Usage(20), user="anna")
    assert turn.cancel()["w"].spent_tokens == 20


@pytest.mark.parametrize("days", [1, 6])
def test_a_late_turn_starts_no_period_by_an_anchor_that_has_moved(make, days_pass, days):
    anchors = {"anna": datetime(2025, 1, 1, tzinfo=UTC)}
    limiter = make(Calendar("day", tokens=99, anchor=lambda who: anchors[who.user]))
    turn = limiter.begin("anna")
    anchors["anna"] = datetime(2025, 1, 1, 18, tzinfo=UTC)
    days_pass(days)
    turn.record(Usage(4))
    turn.settle()
    assert limiter.spending("anna")["day"].start == datetime(2026, 1, days, 18, tzinfo=UTC)
