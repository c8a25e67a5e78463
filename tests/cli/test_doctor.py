"""What `doctor` says of failovers, Functions and the feed."""

import json
import time

import pytest

from redislimits import Limiter, Total
from tests.servers import Sentinel, wait_until

FENCE = {"min-replicas-to-write": 1, "min-replicas-max-lag": 2}


def found(cli, check, *options):
    findings = json.loads(cli.run("doctor", "--json", *options).out)
    return [(each["state"], each["detail"]) for each in findings if each["check"] == check]


def configure_all(server, settings):
    for name, value in settings.items():
        server.client.config_set(name, value)


@pytest.fixture
def sentinel(needs_server, tmp_path):
    with Sentinel(tmp_path) as started:
        yield started


def test_a_primary_with_a_standby_must_stop_taking_writes_without_it(cli, sentinel):
    def failover():
        (finding,) = found(cli, "failover", "--redis", sentinel.primary.url)
        return finding

    state, detail = failover()
    assert state == "warning" and "min-replicas-to-write 1 and min-replicas-max-lag 2" in detail
    sentinel.primary.client.config_set("min-replicas-to-write", 1)
    wait_until(lambda: "for 10 s" in failover()[1])
    configure_all(sentinel.primary, FENCE)
    wait_until(lambda: failover()[0] == "ok")
    sentinel.standby.stop()
    wait_until(lambda: failover()[0] == "failed")


def test_a_sentinel_client_is_warned_even_while_its_standby_is_away(cli, sentinel, module):
    sentinel.standby.stop()
    wait_until(lambda: not sentinel.primary.client.info("replication")["connected_slaves"])
    client = f"redis.Sentinel([{sentinel.address!r}]).master_for({Sentinel.SERVICE!r})"
    app = module(f"limiter = Limiter({client}, [Total(usd=1)])")
    assert [state for state, _ in found(cli, "failover", "--app", app)] == ["warning"]


def test_with_those_settings_a_primary_that_wakes_after_a_failover_takes_no_write(sentinel):
    old = sentinel.primary
    configure_all(old, FENCE)
    with Limiter(old.url, [Total(usd=10)], timeout=10) as limiter:
        limiter.charge(usd=1, user="anna")
        wait_until(limiter.flush)
        with old.frozen():
            sentinel.standby.client.replicaof("NO", "ONE")
            time.sleep(3)  # Redis measures the lag on its own clock
        wait_until(lambda: not old.client.info("replication")["min_slaves_good_slaves"])
        assert limiter.charge(usd=2, user="anna") is None
        assert not limiter.flush()
