"""A turn that is detached in one process and resumed in another."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import uuid4

import pytest

from redislimits import LimitExceeded, Total, TurnClosed, TurnRules
from tests.limiter.common import chunk, refusal

WINDOWS = Total(usd=1, messages=9), Total(usd=1, scope="service")


def standing(limiter, user="anna"):
    first, second = [(str(each.spent_usd), str(each.held_usd)) for each in limiter.spending(user)]
    assert first == second
    return first


def test_of_two_resumes_one_wins_and_the_turn_is_booked_once(make):
    web, workers = make(*WINDOWS), [make(*WINDOWS), make(*WINDOWS)]
    with web.turn("anna", reserve_usd="0.4") as turn:
        turn.record(usd="0.1")
        ticket = turn.detach()
    assert standing(web) == ("0.00", "0.40")
    for call in turn.settle, turn.detach, lambda: turn.record(usd=1):
        with pytest.raises(TurnClosed, match="detached"):
            call()

    def resume(worker):
        try:
            return worker.resume(ticket)
        except TurnClosed:
            return None

    with ThreadPoolExecutor(2) as threads:
        (resumed,) = filter(None, threads.map(resume, workers))
    assert (resumed.id, resumed.cost_usd, standing(web)) == (turn.id, Decimal("0.1"), ("0.00", "0.40"))
    resumed.record(usd="0.2")
    assert resumed.settle()["total"].spent_messages == 1
    assert (standing(web), resume(web)) == (("0.30", "0.00"), None)


def test_a_turn_can_be_handed_on_and_only_its_latest_ticket_works(make):
    limiter, user = make(*WINDOWS), uuid4()
    first = limiter.begin(user, 7, model="m", max_output_tokens=500).detach()
    second = limiter.resume(first).detach()
    with pytest.raises(TurnClosed):
        limiter.resume(first)
    turn = limiter.resume(second)
    assert (turn.model, turn.max_output_tokens) == ("m", 500)
    turn.settle()
    assert [(entry.chat, entry.tokens) for entry in limiter.history(user)] == [("7", 500)]


def test_time_in_the_queue_bills_only_recorded_steps(make, clock):
    limiter = make(*WINDOWS)
    idle = limiter.begin("anna", model="m", prompt="word " * 80, reserve_usd="0.2").detach()
    turn = limiter.begin("anna", reserve_usd="0.4")
    turn.record(usd="0.1")
    ticket = turn.detach("20m")
    clock.advance("19m")
    assert standing(limiter) == ("0.00", "0.40")
    clock.advance("1d")
    assert standing(limiter) == ("0.10", "0.00")
    turn = limiter.resume(ticket)
    assert standing(limiter) == ("0.10", "0.30")
    assert turn.settle()["total"].spent_messages == 2
    assert standing(limiter) == ("0.10", "0.00")
    clock.advance("6d")
    with pytest.raises(TurnClosed):
        limiter.resume(idle)


def test_a_lapsed_turn_that_does_not_fit_can_be_resumed_later(make, clock):
    limiter = make(*WINDOWS)
    ticket = limiter.begin("anna", reserve_usd="0.4").detach()
    clock.advance("1h")
    other = limiter.begin("ben", reserve_usd="0.7")
    with pytest.raises(LimitExceeded) as caught:
        limiter.resume(ticket)
    assert caught.value.window_id == "service-total"
    assert limiter.spending("anna")["total"].held_usd == 0
    other.cancel()
    turn = limiter.resume(ticket)
    assert standing(limiter) == ("0.00", "0.40")
    turn.cancel()


def test_a_detached_turn_still_counts_as_running(make):
    limiter = make(*WINDOWS, turn=TurnRules(max_concurrent=1))
    ticket = limiter.begin("anna").detach()
    assert refusal(limiter).reason == "concurrency"
    limiter.resume(ticket).cancel()


def test_what_cannot_be_handed_over(build):
    limiter = build("memory://", *WINDOWS)
    turn = limiter.begin("anna")
    stream = turn.stream([chunk("word")])
    with pytest.raises(ValueError, match="still running"):
        turn.detach()
    list(stream)
    ticket = turn.detach()
    flipped = ticket[:40] + ("A" if ticket[40] != "A" else "B") + ticket[41:]
    for damaged in "", "hello", ticket[:-4], ticket[5:], flipped, ticket + "AAAA":
        with pytest.raises(ValueError, match="damaged"):
            limiter.resume(damaged)
    with pytest.raises(ValueError, match="namespace"):
        build("memory://", *WINDOWS, namespace="another").resume(ticket)
    limiter.resume(f" {ticket}\n").settle()


def test_an_unchecked_turn_is_resumed_though_its_ceiling_cannot_be_looked_up(build):
    limiter = build("memory://", Total(usd=lambda who: 1 / 0))
    limiter.resume(limiter.begin("anna", check=False).detach()).cancel()


def test_a_resumed_turn_knows_that_its_window_is_a_lower_bound(build):
    limiter = build("memory://", *WINDOWS)
    limiter.begin("anna").settle()  # with nothing to go by
    turn = limiter.begin("anna")
    assert turn.cost_unknown and limiter.resume(turn.detach()).cost_unknown
