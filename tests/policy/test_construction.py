import socket

import pytest
import redis.asyncio

import redislimits
from redislimits import Calendar, ConfigError, FirstUse, Limiter, Rolling, Total, TurnRules, UnpricedModel

DAY = Calendar("day", usd=1)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Rolling("1h"), r"Rolling\('1h'\): needs a ceiling"),
        (lambda: Rolling("1h", token=5), "did you mean 'tokens'"),
        (lambda: Rolling("1h", tokens=1.5), "whole number"),
        (lambda: Rolling("1h", usd=1, carry_overrun=True), "FirstUse or Calendar"),
        (lambda: Total(usd=1, carry_overrun=True), "FirstUse or Calendar"),
        (lambda: Total(usd=1, scope="a:b"), "scope must be"),
        (lambda: Calendar("decade", usd=1), "unit: .*'month'"),
        (lambda: Calendar("day", "Berlin", usd=1), "IANA"),
        (lambda: Calendar("week", week_starts_on=0, usd=1), "week_starts_on"),
    ],
)
def test_faulty_windows(declare, message):
    with pytest.raises(ConfigError, match=message) as caught:
        declare()
    assert caught.value.code == "config.usage_window_invalid"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": [DAY, DAY]}, "two windows have the id 'day'"),
        ({"windows": [Rolling("5h", usd=1), FirstUse("5 hours", usd=2)]}, "its own id="),
        ({"windows": DAY}, "must be a list"),
        ({"windows": [DAY], "budget": {"user": 1}}, "one or the other"),
        ({"budget": {"usr": 1}}, "did you mean 'user'"),
        ({"budget": {"user": 1}, "period": "year"}, "period 'year'"),
        ({"period": "week"}, "only applies to budget"),
        ({"time_zone": "../etc"}, "IANA"),
        ({"time_zone": "localtime"}, "between replicas"),
        ({"warn_at": 80}, "warn_at"),
        ({"thresholds": [0]}, "thresholds"),
        ({"on_outage": "allow"}, "'refuse' or 'admit'"),
        ({"timeout": 0}, "timeout"),
        ({"namespace": "{app}"}, "namespace"),
        ({"journal_max": 0}, "journal_max"),
        ({"prices": {"m": 5}}, r"prices\['m'\]"),
        ({"clock": 5}, "clock"),
    ],
)
def test_faulty_limiters(options, message):
    with pytest.raises(ConfigError, match=message):
        Limiter("memory://", **options)


@pytest.mark.parametrize("target", ["localhost:6379", "http://localhost", "", None, redis.asyncio.Redis()])
def test_faulty_targets(target):
    with pytest.raises(ConfigError, match="redis"):
        Limiter(target, [DAY])


@pytest.mark.parametrize("rules", [{"max_concurrent": 0}, {"lease": 60}, {"overrun": "x"}, {"max_cost": 1}])
def test_faulty_turn_rules(rules):
    with pytest.raises(ConfigError, match=f"TurnRules: .*{next(iter(rules))}"):
        TurnRules(**rules)


def test_every_unpriced_model_is_listed_at_construction():
    with pytest.raises(UnpricedModel, match=r"'first'.*'second' of provider 'openai'"):
        Limiter("memory://", [DAY], models=["first", "gpt-4o", ("openai", "second")])


def test_construction_opens_no_socket(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(socket, "getaddrinfo", None)
    assert "day" in repr(Limiter("redis://127.0.0.1:1", [DAY], models=["gpt-4o"]))


def test_each_memory_ledger_is_private():
    Limiter("memory://", [DAY]).charge(usd=1)
    assert Limiter("memory://", [DAY]).spending().state == "ok"


def test_every_error_has_a_code_of_its_own():
    public = [getattr(redislimits, name) for name in redislimits.__all__]
    errors = [each for each in public if issubclass(each, Exception)]
    assert all(issubclass(error, redislimits.RedisLimitsError) for error in errors)
    assert len({error.code for error in errors}) == len(errors)
