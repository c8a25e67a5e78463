"""Replicas that disagree about the windows, and keys that are not what a release expects."""

import pytest

from redislimits import Calendar, FirstUse, LedgerError, Rolling, Total
from tests.limiter.common import spend


def test_changing_a_ceiling_keeps_the_spend_and_reshaping_starts_empty(make):
    spend(make(FirstUse("5h", usd=5, id="plan")), usd=3)
    assert make(FirstUse("300m", usd=9, tokens=9, id="plan")).spending("anna")["plan"].spent_usd == 3
    for reshaped in (
        FirstUse("6h", usd=5, id="plan"),
        Calendar("day", usd=5, id="plan"),
        Total(usd=5, id="plan"),
    ):
        assert make(reshaped).spending("anna")["plan"].spent_usd == 0


def test_replicas_never_erase_or_shorten_each_others_data(make, clock, backend):
    new, old = make(Rolling("7d", usd=99), Calendar("month", usd=99)), make(Rolling("1m", usd=99))
    spend(new, usd=5)
    for _ in range(3):
        clock.advance("1h")
        spend(old, usd=1)
    assert [each.spent_usd for each in new.spending("anna").windows] == [8, 5]
    assert backend.client.pttl(backend.key("{user:anna}")) > 30 * 86_400_000
    assert backend.client.pttl(backend.key("{user:anna}:log")) > 7 * 86_400_000


def test_a_lapse_is_booked_to_the_windows_that_admitted_it_by_any_replica(make, clock):
    new = make(FirstUse("90m", usd=9), Calendar("week", usd=9), Total(usd=9), Rolling("1h", usd=9))
    turn = new.begin("anna")
    turn.record(usd=2)
    turn.checkpoint()
    clock.advance("1m")
    assert make(Calendar("day", usd=9)).spending("anna")["day"].spent_usd == 0
    assert [each.spent_usd for each in new.spending("anna").windows] == [2] * 4
    turn.settle()


SIBLINGS = ["", ":holds", ":log", ":receipts", ":journal", ":settings"]


@pytest.mark.lasting_keys
@pytest.mark.parametrize("sibling", SIBLINGS)
def test_a_key_of_the_wrong_type_is_named_and_nothing_is_written(make, backend, sibling):
    limiter = make(Rolling("1h", usd=9, messages=9), Calendar("day", usd=9), Total(usd=9, scope="chat"))
    spend(limiter, usd=1, chat="c1")
    turn = limiter.begin("anna", "c1", reserve_usd=1)
    turn.record(usd=1)
    backend.client.set(backend.key("{user:anna}" + sibling), "oops")
    before = backend.dump()
    calls = [lambda: limiter.charge(usd=1, user="anna", chat="c1"), turn.settle]
    for call in calls + [lambda: limiter.begin("anna", "c1")] * (sibling != ":journal"):
        with pytest.raises(LedgerError, match=f"anna}}{sibling} cannot be read"):
            call()
    assert backend.dump() == before


@pytest.mark.lasting_keys
def test_leases_of_the_wrong_type_stop_the_second_turn_that_needs_them(make, backend):
    limiter = make(Total(usd=9))
    turn = limiter.begin("anna")
    backend.client.set(backend.key("{user:anna}:leases"), "oops")
    before = backend.dump()
    with pytest.raises(LedgerError, match="leases cannot be read"):
        limiter.begin("anna")
    assert backend.dump() == before
    turn.cancel()


def test_a_newer_format_is_refused_and_not_rewritten(make, backend):
    limiter = make(Calendar("day", usd=9))
    spend(limiter, usd=1)
    backend.client.hset(backend.key("{user:anna}"), "format", 2)
    before = backend.dump()
    for call in (
        lambda: limiter.begin("anna"),
        lambda: limiter.charge(usd=1, user="anna"),
        lambda: limiter.spending("anna"),
        lambda: limiter.history("anna"),
        lambda: limiter.reset_window("day", user="anna"),
        lambda: limiter.set_user_settings("anna", blocked=True),
    ):
        with pytest.raises(LedgerError, match="format 2, but this release reads format 1"):
            call()
    assert backend.dump() == before
