"""Where the limits and the Redis come from, and what happens when they cannot be used."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from redislimits import Limiter, Rolling, Usage
from tests.cli.conftest import LIMITS, NO_ORG
from tests.servers import Server, free_port

WRITES = [
    ["block", "anna"],
    ["unblock", "anna"],
    ["limit", "anna", "5h", "2"],
    ["reset", "5h", "--user", "anna"],
]
READS = [["status", "anna"], ["top", "5h"], ["history", "anna"], ["keys", "anna"]]


def test_the_option_outranks_the_variable_which_outranks_the_file(cli, configure, server, monkeypatch):
    for database in (3, 2, 1):
        configure(f"{server.url}/{database}").charge(usd=database, user="anna", scopes=NO_ORG)
    assert cli.json("history", "anna")[0]["usd"] == "1.00"
    monkeypatch.setenv("REDIS_URL", f"{server.url}/2")
    assert cli.json("history", "anna")[0]["usd"] == "2.00"
    assert cli.json("history", "anna", "--redis", f"{server.url}/3")[0]["usd"] == "3.00"
    assert f"{server.port}/2" in cli("status", "anna")


def test_suggested_commands_reach_the_same_ledger(cli, configure, server, tmp_path):
    limiter = configure(server.url)
    limiter.charge(usd=1, user="anna", scopes=NO_ORG)
    configure("memory://")
    (tmp_path / "limits.toml").rename(tmp_path / "my limits.toml")
    cli.follow(cli("status", "anna", "--config", "my limits.toml", "--redis", server.url), "reset")
    assert limiter.spending("anna")["5h"].spent_usd == 0


@pytest.mark.parametrize(
    ("where", "build"),
    [
        ("server", "Limiter(URL"),
        ("server", "Limiter(redis.Redis.from_url(URL, decode_responses=True)"),
        ("server", "AsyncLimiter(redis.asyncio.Redis.from_url(URL)"),
        ("cluster", "AsyncLimiter(URL"),
        ("cluster", "Limiter(redis.RedisCluster.from_url(URL)"),
        ("cluster", "AsyncLimiter(redis.asyncio.RedisCluster.from_url(URL)"),
    ],
)
def test_limits_defined_in_code(cli, module, request, namespace, where, build):
    url = request.getfixturevalue(where).url
    with Limiter(url, [Rolling("5h", usd=1)], namespace=namespace, timeout=10) as limiter:
        limiter.charge(usd=2, user="anna")

    def run(*words):
        app = module(
            f"URL = {url!r}\nprint('starting')\n"
            f"{'async ' * build.startswith('Async')}def plan(who): return 3\n"
            f"limiter = {build}, [Rolling('5h', usd=plan)], namespace={namespace!r})"
        )
        return *words, "--app", app

    assert cli.json(*run("status", "anna"))["windows"][0]["remaining_usd"] == "1.00"
    assert cli.json(*run("top", "5h"))[0]["user"] == "anna"
    assert "-h 127.0.0.1" in cli.json(*run("keys", "anna"))[0]["command"]
    assert cli.json(*run("doctor"))[-1]["state"] == "ok"
    assert cli.json(*run("check"))["windows"][0]["usd"] == "function"
    assert "Refused (blocked)" in cli(*run("block", "anna"))


def test_the_option_outranks_an_applications_redis(cli, module, server, namespace):
    app = module(f"limiter = AsyncLimiter('memory://', budget={{'user': 5}}, namespace={namespace!r})")
    cli("block", "anna", "--app", app, "--redis", server.url)
    assert cli.json("status", "anna", "--app", app, "--redis", server.url)["blocked"]
    assert "in memory" in cli.fails("block", "anna", "--app", app)
    assert not cli.json("status", "anna", "--app", app)["blocked"]


def test_reading_leaves_thresholds_to_the_application(cli, module, server, namespace, clock):
    events = []
    limits = {"windows": [Rolling("5h", tokens=10)], "namespace": namespace, "clock": clock, "timeout": 10}
    with Limiter(server.url, **limits) as dying:
        dying.begin("anna", prompt="word " * 100)
    clock.advance("2m")
    app = module(
        f"limiter = Limiter({server.url!r}, [Rolling('5h', tokens=10)], namespace={namespace!r},"
        f" clock=lambda: {clock()}, on_threshold=print)"
    )
    assert cli.json("status", "anna", "--app", app)["state"] == "exhausted"  # it booked the lapsed turn
    with Limiter(server.url, **limits, on_threshold=events.append) as application:
        application.charge(Usage(1), user="anna")
    assert [event.threshold for event in events] == [0.8, 1]


def test_a_failing_function_is_one_line_and_stops_no_write(cli, module, server, namespace):
    app = module(
        "windows = [Total(usd=lambda who: {}[who.user]), Total(usd=1, scope='service')]\n"
        f"limiter = Limiter({server.url!r}, windows, namespace={namespace!r},"
        " exempt=lambda who: who.user[0] == '_')"
    )
    ran = subprocess.run(
        [sys.executable, "-m", "redislimits", "status", "anna", "--app", app], capture_output=True
    )
    assert (ran.returncode, ran.stderr.count(b"\n")) == (1, 1)
    assert b"raised KeyError('anna') in <lambda> (" in ran.stderr
    assert "Blocked" in cli("block", "anna", "--app", app)
    assert "service-total" in cli("status", "--app", app)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("limiter = 5", "not a Limiter"),
        ("", "no attribute 'limiter'"),
        ("import absent_package", "No module named 'absent_package'"),
        ("raise SystemExit('set API_KEY')", "set API_KEY"),
        ("limiter = Limiter('memory://', [Total()])", "needs a ceiling"),
    ],
)
def test_an_application_that_does_not_load(cli, module, source, said):
    assert said in cli.fails("check", "--app", module(source))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["status", "anna"], "no limits.toml here"),
        (["check", "--config", "absent.toml"], "absent.toml: cannot be read"),
        (["check", "--app", "app.py"], "module:name"),
        (["check", "--app", "a:b", "--config", "c"], "not both"),
        (["block", "anna", "--redis", ""], "--redis is empty"),
        (["top", "5h", "--limit", "0"], "--limit"),
        (["reset"], "WINDOW"),
        (["stats"], "No such command"),
    ],
)
def test_mistakes_on_the_command_line(cli, words, said):
    assert said in cli.fails(*words)


@pytest.mark.parametrize("words", [*WRITES, *READS, ["doctor"]], ids=lambda words: words[0])
def test_with_no_real_ledger_nothing_pretends(cli, tmp_path, words):
    (tmp_path / "limits.toml").write_text(LIMITS)
    assert "no Redis is named" in cli.fails(*words)
    assert "unavailable" in cli.fails(*words, "--redis", f"redis://127.0.0.1:{free_port()}")
    ran = cli.run(*words, "--redis", "memory://")
    assert "in memory" in ran.err and ran.status == (0 if words in READS else 1)


def test_no_password_is_printed(cli, configure, needs_server, tmp_path):
    with Server(tmp_path / "server", requirepass="hunter2 x") as server:
        at = f"127.0.0.1:{server.port}"
        configure(f"redis://:hunter2 x@{at}").charge(usd=1, user="anna", scopes=NO_ORG)
        right = [f"redis://:hunter2 x@{at}", f"redis://{at}?password=hunter2%20x"]
        wrong = [f"redis://:hunter2@{at}", f"redis://:hunter2/x@{at}", f":hunter2@{at}"]
        for url in right + wrong:
            for words in [*READS, ["block", "anna"], ["doctor"]]:
                ran = cli.run(*words, "--redis", url)
                assert (ran.status == 0) == (url in right) and "hunter2" not in ran.out + ran.err
        for words in (["doctor", right[0]], ["check", "--config", right[0]], ["demo", "--redis", wrong[0]]):
            assert "hunter2" not in cli.fails(*words)


def test_version_and_help(cli):
    assert cli("--version") == f"redislimits {version('redislimits')}\n"
    assert cli() == cli("--help")


def test_the_library_loads_nothing_of_the_command_line():
    heavy = {"genai_prices", "fakeredis", "typer", "rich"}
    code = "import sys, redislimits, redislimits.limiter.config; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
