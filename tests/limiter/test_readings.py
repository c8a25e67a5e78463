import json
import pickle
import re

import pytest

from redislimits import Calendar, FirstUse, Rolling, Total
from tests.limiter.common import at, refusal, spend


def test_a_reading_goes_from_ok_to_warning_to_exhausted(make):
    limiter = make(FirstUse("90m", usd=10, tokens=1000), warn_at=0.5)
    assert [spend(limiter, usd=usd).state for usd in (4, 1, 5)] == ["ok", "warning", "exhausted"]
    reading = limiter.spending("anna")["90m"]
    assert (reading.period, reading.hours, reading.share, reading.reason) == (
        "first_use",
        1.5,
        1,
        "exhausted",
    )
    assert (reading.start, reading.resets_at) == (at("2026-01-01T00:00Z"), at("2026-01-01T01:30Z"))


def test_the_tightest_window_is_the_worst_then_the_slowest_then_the_fullest(make):
    limiter = make(Rolling("1h", usd=2), Calendar("day", usd=3), Total(usd=100, scope="service"))
    assert spend(limiter, usd=1).tightest.id == "1h"
    spending = spend(limiter, usd=2)
    assert spending.tightest.id == "day"
    assert [each.id for each in spending.windows] == ["1h", "day", "service-total"]
    with pytest.raises(KeyError, match="service-total"):
        spending["total"]


@pytest.fixture
def limiter(build, clock):
    clock.set("2026-10-07T09:00Z")
    windows = FirstUse("5h", usd="0.37"), Calendar("day", messages=20)
    return build("memory://", *windows, time_zone="Europe/Berlin")


def test_the_429(limiter, clock):
    spend(limiter, usd="0.37")
    clock.advance(0.25)
    response = refusal(limiter).response()
    assert (response.status, response.headers) == (429, {"Retry-After": "18000", "x-should-retry": "false"})
    assert response.body == {
        "error": {
            "kind": "spending_limit_reached",
            "code": "spending_limit_reached",
            "message": "The spending limit has been reached.",
            "reason": "exhausted",
            "windowId": "5h",
            "scope": "user",
            "unit": "usd",
            "period": "first_use",
            "hours": 5,
            "resetsAt": "2026-10-07T14:00:00Z",
            "timeZone": "Europe/Berlin",
        }
    }


def test_sdks_may_retry_only_a_wait_of_a_minute_or_less(limiter, clock):
    spend(limiter, usd=1)
    clock.set("2026-10-07T13:58:59.999Z")
    assert refusal(limiter).response().headers == {"Retry-After": "61", "x-should-retry": "false"}
    clock.advance(0.001)
    assert refusal(limiter).response().headers == {"Retry-After": "60"}
    assert refusal(limiter, "ben", reserve_usd=1).response().headers == {"x-should-retry": "false"}


def test_a_refusal_survives_a_task_queue(limiter):
    refused = refusal(limiter, reserve_usd=1)
    assert pickle.loads(pickle.dumps(refused)).response() == refused.response()


def test_the_browsers_view_has_no_dollars(limiter):
    view = spend(limiter, usd="0.333").public()
    hours = {
        "state": "warning",
        "reason": None,
        "windowId": "5h",
        "period": "first_use",
        "hours": 5,
        "share": 0.9,
        "resetsAt": "2026-10-07T14:00:00Z",
        "timeZone": "Europe/Berlin",
    }
    day = hours | {"state": "ok", "windowId": "day", "period": "day", "hours": None, "share": 0.05}
    assert view == hours | {"windows": [hours, day | {"resetsAt": "2026-10-07T22:00:00Z", "remaining": 19}]}
    assert not re.search(r"usd|\$|37|333", json.dumps(view))
