"""No error, and no log line, repeats a huge name or value whole."""

import contextlib
import inspect
import logging

import pytest
from starlette.applications import Starlette

from redislimits import Calendar, FirstUse, Limiter, Price, Rolling, Total, TurnRules, Usage, store, web
from redislimits.errors import quoted
from redislimits.testing import ManualClock

HUGE = "x" * 1_000_000
SHAPES = [
    HUGE,
    f"{HUGE}\ud800",
    [HUGE],
    [(HUGE, HUGE)],
    {HUGE: 1},
    {"org": HUGE},
    {"week": HUGE},
    {"week": {HUGE: 1}},
]
LONGEST = 1500
ACME = {"scopes": {"org": "acme"}}
WINDOWS = [Calendar("week", usd=5, tokens=10**6, credits=True), Total(usd=9, scope="org")]
KEYWORDS = ["usd", "tokens", "messages", "scope", "id", "carry_overrun", "enforce", "models", "credits"]

# What each call needs in order to get as far as the argument that is being tried.
ARGUMENTS = {
    Limiter: {"redis": "memory://", "windows": WINDOWS},
    Rolling: {"duration": "1h", "usd": 1},
    FirstUse: {"duration": "1h", "usd": 1},
    Calendar: {"unit": "day", "usd": 1},
    Total: {"usd": 1},
    TurnRules: {},
    Price: {"input": 1, "output": 1},
    Usage: {},
    ManualClock: {},
}
METHODS = {
    "begin": ACME,
    "turn": ACME,
    "charge": {"usage": Usage(1), "model": "gpt-4o", **ACME},
    "record": {"usage": Usage(1)},
    "stream": {"chunks": []},
    "price": {"usage": Usage(1), "model": "gpt-4o"},
    "grant": {"usd": 1},
    "reset_window": {"window_id": "week"},
    "set_scope_settings": {"scope": "org", "id": "acme"},
    "get_scope_settings": {"scope": "org", "id": "acme"},
    "set_user_settings": {"blocked": False},
}


@pytest.fixture
def complaints(caplog):
    """`complaints(call, arguments)` tries huge values in each argument, and gives the errors' lengths."""
    caplog.set_level(logging.DEBUG, "redislimits")

    def complaints(call, arguments, more=()):
        parameters = inspect.signature(call).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        required = {each.name: "a" for each in named if each.default is each.empty}
        extra = [HUGE] if len(named) < len(parameters) and call not in (Limiter.from_file,) else []
        found = {}
        for name in [*(each.name for each in named), *more, *extra]:
            for number, value in enumerate(SHAPES):
                caplog.clear()
                said = ""
                try:
                    call(**required | arguments | {name: value})
                except Exception as error:
                    said = str(error)
                if said or caplog.text:
                    found[call.__name__, name[:20], number] = max(len(said), *map(len, caplog.messages), 0)
        return found

    return complaints


def too_long(found):
    assert found
    return {where[:2] for where, length in found.items() if length > LONGEST}


def test_a_long_value_is_cut_and_a_short_one_is_whole():
    assert quoted("5 hours") == "'5 hours'"
    assert quoted(HUGE) == f"'{'x' * 39}[... 999,922 more characters ...]{'x' * 39}'"


@pytest.mark.parametrize("cls", ARGUMENTS, ids=lambda cls: cls.__name__)
def test_constructors(complaints, cls):
    more = KEYWORDS if cls in (Rolling, FirstUse, Calendar, Total) else ()
    assert not too_long(complaints(cls, ARGUMENTS[cls], more))


def test_every_method_of_a_limiter_and_a_turn(complaints):
    found = {}
    with Limiter("memory://", WINDOWS, feed_for="1d") as limiter:
        for name in [name for name in dir(Limiter) if name[0] != "_" and "http_client" not in name]:
            found |= complaints(getattr(limiter, name), METHODS.get(name, {}))
        turn = limiter.begin("anna", model="gpt-4o", **ACME)
        for name, method in inspect.getmembers(turn, inspect.ismethod):
            if name[0] != "_":
                found |= complaints(method, METHODS.get(name, {}))
        found |= complaints(limiter.spending("anna").__getitem__, {})
    assert len({where[0] for where in found}) > 18
    assert not too_long(found)


def test_the_other_entry_points(complaints):
    limiter = Limiter("memory://", WINDOWS)
    found = complaints(limiter.http_client, {"client_class": int})
    found |= complaints(web.install, {"app": Starlette()})
    for name in store.__all__:
        if name.endswith("Store") and name.startswith("Redis"):
            found |= complaints(getattr(store, name), {"redis": "memory://"})
    for url in (
        f"redis://{HUGE}:x",
        f"{HUGE}://a",
        f"redis://a?{HUGE}=1",
        f"redis://a?db={HUGE}",
        f"redis://a/{HUGE}",
    ):
        with contextlib.suppress(KeyError):
            found[url[:12], "", 0] = complaints(lambda unused=0, url=url: Limiter(url), {})[
                "<lambda>", "unused", 0
            ]
    assert not too_long(found)


def test_what_a_provider_or_a_function_answers(complaints):
    def record(model):
        with Limiter("memory://", [Total(usd=1)]).turn("anna", model="gpt-4o") as turn:
            turn.record({"model": model, "service_tier": model, "usage": {"prompt_tokens": 1, HUGE: 1}})

    def answer(ceiling=1, anchor=None):
        Limiter("memory://", [Calendar("day", usd=lambda who: ceiling, anchor=lambda who: anchor)]).spending()

    def budget(given):
        Limiter("memory://", budget=lambda who: given).spending()

    for call in record, answer, budget:
        assert {where for where, length in complaints(call, {}).items() if length > LONGEST} == set()


@pytest.mark.parametrize(
    "text",
    [
        "{0} = 1",
        'namespace = "{0}"',
        "[{0}]\n[{0}]",
        "[prices.{0}]\ninput = -1",
        "[prices.{0}.a]\ninput = 1",
        '[[windows]]\nkind = "{0}"',
        '[[windows]]\nkind = "total"\nusd = 1\nid = "{0}"',
    ],
)
def test_a_config_file(tmp_path, text):
    (path := tmp_path / "limits.toml").write_text(text.format(HUGE[:400_000]))
    with pytest.raises(Exception, match=r"limits\.toml") as caught:
        Limiter.from_file(path, redis="memory://")
    assert len(str(caught.value)) < LONGEST
