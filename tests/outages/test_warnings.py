"""Nothing goes wrong in silence."""

import logging
from decimal import Decimal

import pytest

from redislimits import LedgerUnavailable, Total, TurnRules
from tests.outages.common import WINDOWS, Standing, standing
from tests.servers import wait_until


def test_a_live_turn_that_loses_its_hold_says_so_once_and_holds_again(own_server, build, clock, caplog):
    limiter = build(own_server.url, Total(usd=9), turn=TurnRules(lease="1h"))
    lapsed = limiter.begin("anna", reserve_usd=1)
    clock.advance("1h")
    assert limiter.spending("anna")["total"].held_usd == 0
    lapsed.settle()
    lost = limiter.begin("anna", reserve_usd=2)
    for _ in range(2):
        own_server.client.flushall()  # as a failover may
        lost.checkpoint()
        assert limiter.spending("anna")["total"].held_usd == 2
    warned = [record.args[0] for record in caplog.records if "lost its hold" in record.getMessage()]
    assert warned == [lapsed.id, lost.id]


@pytest.mark.parametrize("longest", ["2h", None])
def test_a_turn_that_outlasts_max_duration_says_so(build, server, clock, caplog, longest):
    limiter = build(server.url, Total(usd=9), turn=TurnRules(lease="30ms", max_duration=longest))
    turn = limiter.begin("anna", reserve_usd=1)
    clock.advance("2h")
    if longest:
        wait_until(lambda: "outlasted max_duration" in caplog.text)
    else:
        wait_until(lambda: limiter.spending("anna")["total"].held_usd == 1)
    turn.cancel()
    assert caplog.text.count("max_duration,") == bool(longest)


def lines(caplog):
    return [
        (record.levelname, record.getMessage()) for record in caplog.records if record.name == "redislimits"
    ]


@pytest.mark.parametrize("on_outage", ["refuse", "admit"])
@pytest.mark.parametrize("cause", ["maxmemory", "password"])
def test_an_outage_is_logged_as_it_starts_lasts_and_ends(own_server, build, clock, caplog, cause, on_outage):
    caplog.set_level(logging.INFO, "redislimits")
    own_server.client.execute_command(
        "ACL SETUSER app on ~* +@all", ">wrong" if cause == "password" else ">secret"
    )
    own_server.client.config_set("maxmemory", int(cause == "maxmemory"))
    limiter = build(own_server.url.replace("//", "//app:secret@"), Total(usd=9), on_outage=on_outage)
    for _ in range(25):
        try:
            assert limiter.begin("anna").degraded
        except LedgerUnavailable:
            assert on_outage == "refuse"
        clock.advance("1s")
    assert [level for level, _ in lines(caplog)] == ["WARNING"] * 3
    for _, line in lines(caplog):
        assert (
            cause in line
            and "secret" not in line
            and ("No ceiling is enforced" in line) == (on_outage == "admit")
        )
    own_server.client.execute_command("ACL SETUSER app >secret")
    own_server.client.config_set("maxmemory", 0)
    limiter.begin("anna").cancel()
    assert [(level, line[:13]) for level, line in lines(caplog)[3:]] == [("INFO", "Redis is back")]


@pytest.mark.parametrize("functions", ["+@all", "-fcall"])
@pytest.mark.parametrize("error", ["READONLY", "MISCONF", "NOREPLICAS"])
def test_spending_answers_where_redis_takes_no_writes(own_server, proxy, build, error, functions):
    client = own_server.client
    client.execute_command("ACL SETUSER default", functions)
    build(own_server.url, *WINDOWS).charge(usd="1.5", user="anna")
    if error == "READONLY":
        proxy.mode = "refuse"
        client.replicaof("127.0.0.1", proxy.port)
    elif error == "NOREPLICAS":
        client.config_set("min-replicas-to-write", 1)
    else:
        (own_server.directory / "dump.rdb").mkdir()
        client.config_set("save", "3600 1")
        client.bgsave()
        wait_until(lambda: client.info("persistence")["rdb_last_bgsave_status"] == "err")
    limiter = build(own_server.url, *WINDOWS)
    with pytest.raises(LedgerUnavailable, match=f"(?i){error}"):
        limiter.begin("anna")
    assert standing(limiter) == Standing(usd=Decimal("1.5"))


def test_a_charge_id_that_is_used_again_for_another_amount_is_logged(make, caplog):
    limiter = make(*WINDOWS)
    for usd in 1, 1, 2:
        limiter.charge(usd=usd, user="anna", id="job")
    assert standing(limiter) == Standing(usd=1)
    ((level, line),) = lines(caplog)
    assert level == "WARNING" and "'job'" in line and "$1.00" in line and "$2.00" in line


def test_a_reply_that_is_lost_gives_one_event(proxied, proxy):
    limiter = proxied(feed_for="1h")
    limiter.charge(usd=0, user="first")
    limiter.events("books").ack()
    with limiter.turn("anna") as turn:
        turn.record(usd=1)
        proxy.lose_replies()
    proxy.lose_replies()
    assert ([event.data["usd"] for event in limiter.events("books")], proxy.replies_lost) == ([1], 2)
