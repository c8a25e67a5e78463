import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from redislimits import LedgerUnavailable, Usage
from redislimits.cli.session import Session
from redislimits.limiter import charges
from redislimits.reports import export, targets
from redislimits.reports.database import Database
from redislimits.reports.records import Charge
from tests.reports.common import HOSTILE, at, stored
from tests.servers import wait_until

LIMITS = """
feed_for = "3d"
windows = [{ kind = "total", usd = 10 }, { kind = "total", usd = 100, scope = "org" }]
[prices.m]
input = 1
output = 1
"""
ACME = {"org": "acme"}


def spend(limiter, count=1, user="anna", usd="0.01", **keywords):
    for _ in range(count):
        limiter.charge(usd=usd, user=user, scopes=ACME, **keywords)


def test_every_kind_of_event_lands(cli, configure, server, target, clock):
    limiter = configure(server.url, LIMITS)
    tags = {str(number): text for number, text in enumerate(HOSTILE)}
    with limiter.turn("anna", 7, scopes=ACME, model="m", provider="p", tags=tags) as turn:
        turn.record(Usage(8_000_000, 200, 300, 400), usd="8.000001")
        clock.advance("1s")
    limiter.reset_window("total", user="anna")
    limiter.set_user_settings("anna", limits={"total": "2.50"})
    assert "Exported 4 events" in cli("export", target)
    charge, threshold, reset, settings = stored(target)
    assert charge == Charge(
        charge.id, at("10-20T12:00:01"), at("10-20T12:00"), "anna", "7", ACME, False, turn.id,
        "reply", "m", "p", 8_000_001, 0, 8_000_000, 200, 300, 400, False, False, tags,
    )  # fmt: skip
    assert (threshold.type, threshold.user_id, threshold.data["used"]) == ("threshold", "anna", "8.000001")
    assert (reset.type, reset.data["window_id"], settings.type) == ("reset", "total", "settings")
    assert "Exported 0 events" in cli("export", target)

    clock.advance("1s")
    limiter.erase_user("anna")
    cli("export", target)
    assert len(stored(target)) == 5 and "anna" not in repr(stored(target))


@pytest.mark.parametrize("killed_in", [(Session, "ack"), (Database, "_insert")])
def test_a_killed_export_leaves_each_row_once(cli, configure, server, target, monkeypatch, killed_in):
    spend(configure(server.url, LIMITS), 5)
    monkeypatch.setattr(export, "_BATCH", 2)
    with monkeypatch.context() as patch:
        patch.setattr(*killed_in, lambda *given: sys.exit(9))
        with pytest.raises(SystemExit):
            cli("export", target)
    assert len(stored(target)) == (2 if killed_in[1] == "ack" else 0)
    cli("export", target)
    assert len({row.id for row in stored(target)}) == len(stored(target)) == 5


def test_a_write_that_two_primaries_split_differently_is_kept_once_with_a_note(
    cli, configure, server, namespace, target, monkeypatch, write
):
    def retry_after(spent):
        server.client.delete("none", *server.client.scan_iter(f"{namespace}:*"))  # as on another primary
        limiter.grant(5, id="pack", user="anna")
        limiter.charge(usd=spent, user="anna")
        with monkeypatch.context() as patch:
            patch.setattr(charges, "new_id", lambda: "retried")
            limiter.charge(usd=2, user="anna")
        return cli("export", "-"), " ".join(cli.run("export", target).err.split())

    limiter = configure(
        server.url, 'feed_for = "3d"\nwindows = [{ kind = "total", usd = 3, credits = true }]'
    )
    (first, _), (_, if_same), (other, if_different) = retry_after(1), retry_after(1), retry_after(2.5)
    note = "kept $2.00 with $0.00 from credits, and left out $2.00 with $1.50 from credits"
    assert "came again" not in if_same and note in if_different
    assert [row.credit_usd_micro for row in stored(target) if row.id == "retried.1"] == [0]
    for command in "report", "replay":
        assert note in " ".join(cli.run(command, write("books.jsonl", first + other)).err.split())


def test_each_target_gets_every_event(cli, configure, server):
    limiter = configure(server.url, LIMITS)
    spend(limiter, 2)
    cli("export", "one.db")
    spend(limiter)
    assert "Exported 1 event " in cli("export", f"sqlite:///{Path('one.db').resolve()}")
    assert "Exported 3 events" in cli("export", "two.db")
    assert "Exported 0 events" in cli("export", "two.db", "--group", "afresh")
    assert [json.loads(line) for line in cli("export", "-").splitlines()] == [
        event.as_dict() for event in limiter.events("mine")
    ]
    assert cli("export", "-") == ""


def test_json_lines_are_an_export_like_any_other(cli, configure, server, write, clock):
    limiter = configure(server.url, LIMITS)
    with limiter.turn("ben", scopes=ACME, tags={"note": "two\nlines\u2028"}) as turn:
        turn.record(usd=1)
        clock.advance("1s")
    spend(limiter)
    clock.advance("1s")
    limiter.erase_user("anna")
    lines = cli("export", "-")
    cli("export", "books.db")
    with targets.open_export(write("books.jsonl", lines + lines)) as database:  # as after a crash
        assert list(database.records()) == stored("books.db")
    assert cli("report", "books.jsonl", "--by", "user") == cli("report", "books.db", "--by", "user")
    for old, new in [('"charge"', '"Charge"'), ('"charge"', "null"), ('"ben"', "7"), ('"1.00"', '"one"')]:
        assert "line 1: the event" in cli.fails("report", write("edited.jsonl", lines.replace(old, new)))


@pytest.mark.parametrize("where", ["books.db", "-"])
def test_a_gap_fails_the_command_and_stays_on_record(cli, configure, server, clock, write, where):
    limiter = configure(server.url, LIMITS)
    spend(limiter)
    earlier = cli("export", where)
    spend(limiter)
    clock.advance("4d")
    spend(limiter)
    ran = cli.run("export", where)
    assert ran.status == 1 and "raise feed_for" in ran.err
    report = cli.run("report", write("books.jsonl", earlier + ran.out) if where == "-" else where, "--json")
    assert json.loads(report.out)[0]["usd"] == "0.02" and "the feed dropped" in report.err


def test_a_busy_feed_does_not_keep_one_export_running(cli, configure, server, clock, monkeypatch):
    limiter, ack = configure(server.url, LIMITS), Session.ack

    def busy(session, batch):
        ack(session, batch)
        assert len(stored("books.db")) < 20
        clock.advance("1s")
        spend(limiter)

    spend(limiter, 3)
    monkeypatch.setattr(Session, "ack", busy)
    cli("export", "books.db")
    assert len(stored("books.db")) >= 3


def test_following_outlasts_outages(cli, configure, server, postgres, monkeypatch):
    limiter, target, events = configure(server.url, LIMITS), postgres.new_schema(), Session.events

    def redis_fails():
        raise LedgerUnavailable("Redis is unavailable (a test)")

    def interrupt():
        raise KeyboardInterrupt

    script = iter([redis_fails, postgres.stop, postgres.start, lambda: None, interrupt])

    def scripted(session, group, **options):
        next(script)()
        spend(limiter)
        return events(session, group, **options)

    monkeypatch.setattr(Session, "events", scripted)
    monkeypatch.setattr(export, "_PAUSE", 0.002)
    ran = cli.run("export", target, "--follow")
    assert (ran.status, ran.err.count("trying again"), len(stored(target))) == (0, 2, 3)


def test_a_following_process_can_be_killed_at_any_time(cli, configure, server, monkeypatch):
    limiter = configure(server.url, LIMITS, clock=None)
    cli("export", "books.db")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    with subprocess.Popen([sys.executable, "-m", "redislimits", "export", "books.db", "--follow"]) as process:
        try:
            spend(limiter, 20)
            wait_until(lambda: len(stored("books.db")) == 20, seconds=120)
            spend(limiter, 300)
        finally:
            process.send_signal(signal.SIGKILL)
    cli("export", "books.db")
    assert cli.json("report", "books.db")[0]["usd"] == "3.20"


def test_an_async_application(cli, module, server, namespace):
    app = module(
        f"limiter = AsyncLimiter({server.url!r}, [Total(usd=9)], feed_for='1d', namespace={namespace!r})"
    )
    cli("block", "anna", "--app", app)
    assert "Exported 1 event " in cli("export", "books.db", "--app", app)
    assert "Exported 0 events" in cli("export", "books.db", "--app", app)


def test_refusals(cli, configure, server, monkeypatch):
    configure(server.url, "")
    assert "the feed is off" in cli.fails("export", "books.db")
    configure(server.url, LIMITS)
    assert "export - >> books.jsonl" in cli.fails("export", "books.jsonl")
    assert "unable to open database file" in cli.fails("export", "no/such/folder.db")
    monkeypatch.setattr(targets, "find_spec", lambda name: None)
    assert "pip install 'redislimits[sql]'" in cli.fails("export", "books.db")
    assert [path.name for path in Path().iterdir()] == ["limits.toml"]
