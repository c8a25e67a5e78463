import random
import socket
from collections import Counter
from decimal import Decimal

import pytest

from redislimits import Calendar, FirstUse, Limiter, LimitExceeded, Rolling, Total, TurnRules, Usage
from redislimits.policy.amounts import from_micro, to_micro
from redislimits.policy.calendar import to_datetime
from redislimits.reports.records import Charge
from redislimits.reports.replay.outcome import distribution
from redislimits.reports.replay.running import replay
from redislimits.reports.replay.stand_in import StandIn
from tests.reports.common import change, charge, store
from tests.shared_data import shared_file

LIMITS = """
[[windows]]
kind = "calendar"
unit = "day"
usd = 1

[[windows]]
kind = "total"
scope = "org"
usd = 3
"""
LOG = """at,user,org,usd
2026-10-08 09:00,anna,acme,2.00
2026-10-07 09:00,anna,acme,0.60
2026-10-07 10:00,anna,acme,0.60
2026-10-07 11:00,anna,acme,0.10
2026-10-08 10:00,ben,acme,0.25
2026-10-08 11:00,cleo,,0.50
"""


@pytest.mark.full_size
def test_the_trace_gives_its_known_totals(cli, write):
    window = '{ kind = "rolling", duration = "60s", tokens = 400000 }'
    write("limits.toml", f"windows = [{window}]\n[prices.m]\ninput = 2.5\noutput = 10")
    names = ["at=TIMESTAMP", "input_tokens=ContextTokens", "output_tokens=GeneratedTokens"]
    columns = [word for name in names for word in ("--column", name)]
    found = cli.json("replay", shared_file("azure-llm-conv-2023.csv"), *columns, "--model", "m")
    assert found["turns"] == 19_366
    assert found["admitted"] == {"turns": 16_063, "tokens": 21_464_600, "usd": "80.112575", "users": 1}


def test_refusals_and_peaks_by_window_with_no_connection(cli, write, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *given: pytest.fail("replay connected"))
    write("limits.toml", f'redis = "redis://127.0.0.1:1"\nfeed_for = "1d"\n{LIMITS}')
    found = cli.json("replay", write("log.csv", LOG))
    assert found["admitted"] == {"turns": 4, "usd": "3.70", "tokens": 0, "users": 2}
    day, org = found["windows"]
    assert day["refused"] == {"turns": 1, "usd": "0.10", "tokens": 0, "users": 1}
    assert org["refused"] == {"turns": 1, "usd": "0.25", "tokens": 0, "users": 1}
    peaks = day["peaks"]["usd"]
    assert [peaks[name] for name in ("subjects", "p50", "p90", "p99", "max")] == [
        2,
        "0.50",
        "2.00",
        "2.00",
        "2.00",
    ]
    assert [(bar["above"], bar["up_to"]) for bar in peaks["histogram"] if bar["subjects"]] == [
        ("0.40", "0.60"),
        ("1.80", "2.00"),
    ]
    assert org["peaks"]["usd"]["max"] == "3.20"
    page = cli("replay", "log.csv")
    assert "Replayed 6 turns" in page and "p50 $0.50   p90 $2.00" in page


def test_an_applications_async_functions_are_asked(cli, write, module):
    app = module(
        "async def ceiling(who):\n    return 5 if who.user == 'anna' else 0\n"
        "limiter = AsyncLimiter('memory://', [Total(usd=ceiling)])"
    )
    found = cli.json("replay", write("log.csv", LOG), "--app", app)
    assert (found["admitted"]["turns"], found["refused"]["users"]) == (4, 2)


def test_an_erased_users_rows_meet_shared_windows_only(cli, write):
    write("limits.toml", LIMITS)
    rows = [charge(f"10-07T09:0{n}", "anna", 1_000_000, scopes={"org": "acme"}) for n in range(4)]
    store("books.db", *rows, change("erase", "10-08T00:00", "anna"))
    found = cli.json("replay", "books.db")
    assert [window["refused"]["turns"] for window in found["windows"]] == [0, 1]
    assert found["admitted"]["users"] == 0 and found["windows"][0]["peaks"] == {}


def test_rows_are_priced_as_on_their_day(cli, write):
    write("limits.toml", '[[windows]]\nkind = "total"\nusd = 1000')
    log = "at,model,input_tokens,output_tokens\n2025-06-01,o3,100000,0\n2025-07-01,o3,100000,0"
    assert cli.json("replay", write("log.csv", log))["admitted"]["usd"] == "1.20"  # $10 a million, then $2


def test_what_the_log_lacks_is_flagged(cli, write):
    write(
        "limits.toml",
        '[[windows]]\nkind = "total"\nscope = "org"\ntokens = 5\n[[windows]]\nkind = "total"\ntokens = 5',
    )
    log = "at,customer,usd,input_tokens,output_tokens\n2026-10-07,anna,1,,\n2026-10-07,anna,,1,1"
    notes = cli.run("replay", write("log.csv", log)).err
    for doubt in (
        "not used: customer",
        "name no user",
        "no row names its org",
        "no tokens",
        "no known price",
    ):
        assert doubt in notes
    assert "has no usage in it" in cli.fails("replay", write("log.csv", "at,usd\n"))


SETUPS = [
    {
        "windows": [
            Rolling("2h", usd="0.02", messages=9),
            Rolling("1d", tokens=60_000),
            Total(usd="0.05", scope="chat"),
        ]
    },
    {
        "windows": [
            FirstUse("5h", usd="0.01", carry_overrun=True),
            Calendar("day", "Europe/Berlin", usd="0.05", scope="org", carry_overrun=True),
            Rolling("1h", messages=6, scope="service"),
            Calendar("week", usd="0.001", enforce=False),
        ],
        "turn": TurnRules(min_remaining_usd="0.001", max_concurrent=1),
    },
    {
        "windows": [
            Calendar("day", usd=lambda who: "0.01" if who.user == "anna" else "0.03", credits=True),
            Rolling("6h", tokens=9000, models=["big*"], id="big", scope="org"),
        ],
        "exempt": lambda who: who.user == "łucja",
    },
]


@pytest.mark.parametrize("setup", SETUPS)
def test_it_decides_as_a_real_server_does(setup, server, namespace, clock):
    draw, now, rows = random.Random(15), 1_792_700_000_000, []
    for number in range(600):
        now += draw.choice([0, 1, 60_000, 600_000, 1_800_000]) + (draw.random() < 0.01) * 4 * 86_400_000
        user, org = draw.choice(["anna", "ben", "łucja", "a:{b}", None]), draw.choice(["acme", "zed", None])
        when = to_datetime(now)
        rows.append(
            Charge(
                str(number), when, when, user, draw.choice([None, f"c{number // 200}"]),
                {"org": org} if org else {}, model=draw.choice(["big-1", "small"]),
                usd_micro=draw.randrange(8000), input_tokens=draw.randrange(5000),
            )
        )  # fmt: skip
    verdicts, highest = [], Counter()
    with Limiter(
        server.url, **setup, namespace=namespace, clock=clock, unpriced="ignore", timeout=10
    ) as live:
        policy = live._engine.policy
        for row in rows:
            clock.set(row.at)
            scopes = {scope: row.scopes.get(scope) for scope in policy.custom_scopes}
            try:
                turn = live.begin(row.user_id, row.chat_id, scopes=scopes, model=row.model)
            except LimitExceeded as refusal:
                verdicts.append(refusal.window_id)
                continue
            verdicts.append("admitted")
            turn.record(Usage(row.input_tokens), usd=from_micro(row.usd_micro))
            for reading in turn.settle().windows:
                spent = {"usd": to_micro(reading.spent_usd), "tokens": reading.spent_tokens}
                for unit, amount in (spent | {"messages": reading.spent_messages}).items():
                    highest[reading.id, unit] = max(highest[reading.id, unit], amount)

    outcome = replay(policy, rows)
    for verdict in ["admitted", *(window.id for window in policy.windows if window.enforce)]:
        turns = outcome.admitted if verdict == "admitted" else outcome.windows[verdict].refused
        theirs = [row for row, each in zip(rows, verdicts, strict=True) if each == verdict]
        assert len(theirs) > 1
        assert (turns.turns, turns.usd_micro) == (len(theirs), sum(row.usd_micro for row in theirs))
    for name, window in outcome.windows.items():
        assert all(max(peaks.values()) == highest[name, unit] for unit, peaks in window.peaks.items())


def test_the_stand_ins_commands_answer_as_a_servers_do(server, namespace):
    draw, keyspace = random.Random(3), StandIn(lambda: 0).keyspace

    def word(kind):
        choices = {
            "m": ["a", "b", "c", "d", "e"],
            "s": ["-inf", "1", "2", "3", "1791363600000"],
            "b": ["-inf", "+inf", "1", "(1", "2", "(3", "1791363600000"],
            "r": ["0", "1", "-1", "-2", "7", "-9"],
            "t": ["100000000", "900000000"],
        }
        return draw.choice(choices.get(kind, [kind]))

    commands = {
        "h": "HSET m m m m,HGET m,HMGET m m,HDEL m m,HLEN",
        "l": "LPUSH m m,LPUSH m m m,LINDEX r,LINDEX r,LTRIM r r,RPOP",
        "z": "ZADD s m s m,ZADD s m,ZSCORE m,ZCARD,ZCOUNT b b,ZRANGE r r,ZRANGE r r WITHSCORES,ZREM m m,"
        "ZRANGEBYSCORE b b,ZRANGEBYSCORE b b WITHSCORES LIMIT 0 2,ZREVRANGEBYSCORE b b LIMIT 0 1,"
        "ZREMRANGEBYRANK r r,ZREMRANGEBYSCORE b b",
    }
    run = server.client.register_script("return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))")
    for _ in range(2000):
        kind = draw.choice("hlzz")
        name, *kinds = draw.choice(f"{commands[kind]},EXISTS,PERSIST,PEXPIRE t NX".split(",")).split()
        key, words = f"{namespace}:{kind}", [word(each) for each in kinds]
        ours, theirs = keyspace.call(name, key, *words), run([key], [name, *words])
        if isinstance(theirs, list):
            assert [each or None for each in ours.values()] == theirs, (name, words)
        else:
            assert (None if ours is False else ours) == theirs, (name, words)


def test_the_stand_in_forgets_keys_that_have_expired():
    keyspace = StandIn(lambda: 0).keyspace
    for keyspace.now in range(5000):
        keyspace.call("HSET", f"k{keyspace.now}", "a", "b")
        keyspace.call("PEXPIRE", f"k{keyspace.now}", "10")
        keyspace.sweep()
    kept = [keyspace.call("EXISTS", f"k{number}") for number in range(5000)]
    assert sum(kept) < 1100 and all(kept[-10:])


@pytest.mark.parametrize(
    "peaks", [[1], [7, 7], list(range(1, 1001)), [1] * 90 + [10**9] * 10, [3**n for n in range(30)]]
)
def test_a_histogram_has_every_peak_once(peaks):
    found = distribution(peaks)
    assert len(found.bars) <= 10 and sum(bar.subjects for bar in found.bars) == len(peaks)
    assert all(sum(bar.above < peak <= bar.up_to for peak in peaks) == bar.subjects for bar in found.bars)
    for share, value in found.percentiles.items():
        assert sum(peak < value for peak in peaks) < len(peaks) * Decimal(share) / 100
        assert sum(peak <= value for peak in peaks) >= len(peaks) * Decimal(share) / 100
