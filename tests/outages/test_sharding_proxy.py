"""Behind a proxy that shards, keys are split by slot as on a cluster, over a plain connection."""

import json

import pytest

from redislimits import LimitExceeded, Total
from redislimits.cli.commands import run
from tests.docs.pages import blocks, stand_in_provider
from tests.outages.common import WINDOWS, standings, use_everything
from tests.sharding import Sharded


@pytest.fixture
def sharded(needs_server, tmp_path):
    with Sharded(tmp_path, appendonly="yes") as started:
        yield started
        assert not started.keyless_scripts


@pytest.mark.parametrize("given", ["url", "client"])
def test_every_call_works(sharded, owned, library, build, given):
    target = sharded.url if given == "url" else owned(library.Redis.from_url(sharded.url, protocol=2))
    use_everything(build(target, *WINDOWS))


def test_a_service_with_no_functions_and_errors_of_its_own_wording(sharded, build):
    sharded.unknown |= {b"FUNCTION", b"FCALL", b"FCALL_RO"}
    sharded.crossslot = b"-ERR CROSSSLOT Keys in request don't hash to the same slot (command='eval')\r\n"
    use_everything(build(sharded.url, *WINDOWS))


def test_a_shared_ceiling_holds_for_users_on_every_shard(sharded, build, at_once):
    limiter = build(sharded.url, Total(usd=100), Total(usd=20, scope="service"))

    def spend(user):
        try:
            with limiter.turn(user, reserve_usd=1) as turn:
                turn.record(usd=1)
        except LimitExceeded:
            return 0
        return 1

    assert sum(at_once(spend, 30)) == 20
    assert standings(limiter, "nobody")[1].usd == 20
    assert all(shard.client.dbsize() for shard in sharded.shards)


def test_the_readmes_example(sharded):
    pytest.importorskip("openai")
    names = {}
    with stand_in_provider():
        for code in blocks("README.md", "python"):
            exec(code.replace("memory://", sharded.url), names)
    with names["limiter"] as limiter:
        assert limiter.flush()
        assert limiter.spending("anna").windows[0].spent_usd > 0
    assert any(shard.client.dbsize() for shard in sharded.shards)


def test_doctor_passes_it(sharded, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(["doctor", "--json", "--redis", sharded.url]) == 0
    assert {each["check"]: each["state"] for each in json.loads(capsys.readouterr().out)}["scripting"] == "ok"
    assert not any(shard.client.dbsize() for shard in sharded.shards)
