"""The demo's figures must be the ledger's."""

import re
import shutil
import subprocess
import sys

import pytest

from redislimits.cli.demo import race
from tests.servers import free_port


def check_story(out):
    assert 0.95 < float(re.search(r"team .* \$(\S+) of \$1.00", out)[1]) <= 1
    assert len(re.findall(r"team-1h \((?:reserve|exhausted)\)", out)) == 6
    paid = re.findall(r"a turn costs \$0.10 +\$(\S+) +\$(\S+) .* \$(\S+)", out)
    assert paid == [
        ("0.10", "0.00", "0.00"),
        ("0.10", "0.00", "0.00"),
        ("0.05", "0.05", "0.25"),
        ("0.00", "0.10", "0.15"),
        ("0.00", "0.10", "0.05"),
    ]
    spent, booked = re.search(r"spent (\S+), and the ledger booked (\S+)\.", out).groups()
    assert spent == booked != "$0.00"
    assert "Ceilings passed: 0 of 10" in out
    for user, window in (("anna", "5h"), ("ben", "day"), ("cleo", "7d")):
        assert re.search(rf"{user} .* \d+ by {window}\n", out)
    assert "HTTP/1.1 429" in out and "Retry-After: " in out and '"windowId": "5h"' in out


def test_in_memory_on_a_terminal(cli, monkeypatch):
    monkeypatch.setenv("REDIS_URL", f"redis://127.0.0.1:{free_port()}")  # the demo never writes there
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    out = re.sub(r"\x1b\[[\d;?]*\w", "", cli("demo"))
    check_story(out)
    assert "(threads)" in out and "redis-cli HGETALL" in out


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not installed")
def test_processes_on_a_server(own_server):
    client = own_server.client
    client.set("rl:{user:anna}", "not the demo's")
    out = subprocess.check_output(
        [sys.executable, "-m", "redislimits", "demo", "--redis", own_server.url], text=True
    )
    check_story(out)
    assert "(processes)" in out

    namespace = re.search(r"starts with (\S+):", out)[1]
    assert client.get("rl:{user:anna}") == "not the demo's"
    assert all(key.startswith(namespace) and client.ttl(key) > 0 for key in client.keys("[^r]*"))
    with race.build_limiter(own_server.url, namespace) as limiter:
        for user in race.USERS:
            assert re.search(rf"{user} +5h .* \${limiter.spending(user)['5h'].spent_usd} ", out)
    commands = re.findall(r"redis-cli .*", out)
    assert len(commands) > 2
    for command in commands:
        assert re.search(r"\d{4}", subprocess.check_output(command, shell=True, text=True))


def test_a_server_that_is_down(cli):
    assert "unavailable" in cli.fails("demo", "--redis", f"redis://127.0.0.1:{free_port()}")


def test_a_replica_that_fails_ends_the_demo(cli, monkeypatch):
    monkeypatch.setattr(race, "_chat", lambda *request: 1 / 0)
    assert "ZeroDivisionError" in cli.fails("demo")
