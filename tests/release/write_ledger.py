"""Writes ledger-1.1.json. Once that release is out, the file is never written again.

python -m tests.release.write_ledger > tests/release/ledger-1.1.json
"""

import json
import tempfile
from datetime import UTC, date, datetime
from pathlib import Path

from redislimits import Calendar, Limiter, Price, Rolling, Total, Usage
from redislimits.testing import ManualClock
from tests.servers import Server

NOW = "2026-10-07T09:00:00Z"
EXPIRY = datetime(2026, 11, 1, tzinfo=UTC)
ACME, GLOBEX = {"org": "acme"}, {"org": "globex"}


def limiter_on(url, clock):
    windows = [
        Calendar("month", usd=2, anchor=date(2026, 1, 31), credits=True),
        Rolling("7d", usd=3, credits=True),
        Calendar("day", usd=5, messages=3, models=["big*"], id="big"),
        Total(usd=100, scope="org"),
        Calendar("quarter", usd=1000, scope="service"),
    ]
    prices = {"big-1": Price(input=1000, output=2000), "small": Price(input=100, output=100)}
    return Limiter(url, windows, prices=prices, feed_for="3d", thresholds=[1], clock=clock, timeout=10)


def fill(limiter, clock):
    """Runs from 08:00 until NOW. Returns the tickets of the turns that it leaves detached."""
    limiter.grant(10, id="lasting", user="anna")
    limiter.grant(4, id="expiring", user="anna", expires_at=EXPIRY)
    limiter.revoke("refunded", user="anna")
    limiter.events("books").ack()

    with limiter.turn("anna", "c1", scopes=ACME, model="big-1", tags={"feature": "search"}) as turn:
        turn.record(Usage(1000, 1000))  # $3, of which credits pay $1
    limiter.events("books", limit=1)  # taken, and never acknowledged

    limiter.grant(1, id="small", user="ben")
    limiter.charge(usd=5, user="ben", scopes=GLOBEX)  # which overdraws by $2
    limiter.grant(1, id="erased", user="gone")
    limiter.erase_user("gone")

    limiter.set_user_settings("cleo", limits={"month": 20})
    limiter.set_user_settings("cleo", limits={"month": 50}, until="2h")
    limiter.set_scope_settings("org", "acme", limits={"org-total": 200})
    limiter.set_scope_settings("org", "globex", blocked=True, until="1d")
    limiter.set_scope_settings("service", limits={"service-quarter": None})
    limiter.reset_window("7d", user="cleo")

    turn = limiter.begin("dora", scopes=ACME, reserve_usd=1)
    turn.record(usd="0.25")
    tickets = {"lapsed": turn.detach("10m")}
    clock.set(NOW)
    limiter.spending("dora", scopes=ACME)
    turn = limiter.begin("anna", scopes=ACME, model="big-1", max_output_tokens=500, tags={"feature": "job"})
    turn.record(Usage(1000), model="small")  # $0.10
    return tickets | {"held": turn.detach("10m")}


def dump_stream(client, key):
    def group(name, **known):
        pending = client.xpending_range(key, name, "-", "+", 100)
        taken = {each["message_id"]: each["consumer"] for each in pending}
        return {"last": known["last-delivered-id"], "read": known["entries-read"], "pending": taken}

    groups = {each["name"]: group(**each) for each in client.xinfo_groups(key)}
    return {"entries": dict(client.xrange(key)), "groups": groups}


def dump(client, key):
    read = {
        "hash": lambda: dict(sorted(client.hgetall(key).items())),
        "zset": lambda: dict(client.zrange(key, 0, -1, withscores=True, score_cast_func=str)),
        "list": lambda: client.lrange(key, 0, -1),
        "stream": lambda: dump_stream(client, key),
    }
    return {"type": client.type(key), "ttl": client.ttl(key), "value": read[client.type(key)]()}


if __name__ == "__main__":
    clock = ManualClock("2026-10-07T08:00:00Z")
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        with limiter_on(server.url, clock) as limiter:
            tickets = fill(limiter, clock)
        keys = {key: dump(server.client, key) for key in sorted(server.client.scan_iter())}
    print(json.dumps({"tickets": tickets, "keys": keys}, indent=1))
