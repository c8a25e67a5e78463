"""<spending-notice> in Chromium, on the manual's markup, reading a real limiter."""

from email.utils import formatdate
from importlib.resources import files
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from redislimits import Calendar, FirstUse, Limiter, LimitExceeded, Rolling, Total, TurnRules
from tests.servers import wait_until
from tests.web.manual import blocks

SCRIPT = files("redislimits.web").joinpath("spending-notice.js").read_text(encoding="utf-8")
HOUR, DAY = 3600, 86_400


class Site:
    """Answers the page's requests from the test, so that the `Date` header can follow the test's clock."""

    def __init__(self, page, clock):
        self.page, self.clock = page, clock
        self.notice, self.input = page.get_by_role("status"), page.get_by_label("Message")
        self.reads, self.down, self.dated = 0, False, True
        clock.set("2026-10-07T07:00:00Z")  # 09:00 in Berlin, where the browser is

    def limit(self, *windows, spent=None, **options):
        options = {"time_zone": "Europe/Berlin", **options}
        self.limiter = Limiter("memory://", list(windows), clock=self.clock, **options)
        if spent:
            self.limiter.charge(usd=spent)
        return self.limiter

    def open(self, *, wrong_by=0, before=""):
        """The page's timers run only in `wait`."""
        self._html = f"<!doctype html><meta charset=utf-8><body>{blocks('html')[0]}{before}"
        self.page.clock.install(time=self.clock() + wrong_by - HOUR)
        self.page.clock.pause_at(self.clock() + wrong_by)
        self.page.add_init_script("changes = 0; addEventListener('spending-change', () => changes++)")
        self.page.route("**/*", self._answer)
        self.page.goto("http://localhost/")
        self.until(lambda: self.page.evaluate("changes"))

    def _answer(self, route):
        path = urlsplit(route.request.url).path
        if path == "/spending":
            self.reads += 1
            headers = {"Date": formatdate(self.clock(), usegmt=True)} if self.dated else {}
            view = self.limiter.spending().public()
            route.fulfill(status=503 if self.down else 200, json=view, headers=headers)
        elif path == "/spending-notice.js":
            route.fulfill(body=SCRIPT, content_type="text/javascript")
        else:
            route.fulfill(body=self._html, content_type="text/html")

    def until(self, condition):
        wait_until(lambda: self.page.evaluate("true") and condition())  # routes run only inside a call

    def wait(self, seconds):
        self.clock.advance(seconds)
        self.page.clock.fast_forward(int(seconds * 1000))

    def wait_for_a_reading(self, seconds):
        before = self.page.evaluate("changes")
        self.wait(seconds)
        self.until(lambda: self.page.evaluate("changes") > before)

    def refuse(self, **terms):
        with pytest.raises(LimitExceeded) as refusal:
            self.limiter.begin(**terms)
        self.notice.evaluate("(notice, body) => notice.show(body)", refusal.value.response().body)

    def shows(self, text, *, locked):
        expect(self.notice).to_have_text(text)
        expect(self.input).to_be_enabled(enabled=not locked)


@pytest.fixture
def site(page, clock):
    return Site(page, clock)


def test_what_it_says_about_each_window(site):
    site.limit(FirstUse("5h", usd=1))
    site.open()
    for window, spent, text in [
        (FirstUse("5h", usd=1), "0.79", ""),
        (FirstUse("5h", usd=1), "0.85", "85% of your 5-hour limit used"),
        (Rolling("7d", usd=1), "0.999", "99% of your 7-day limit used"),
        (Rolling("90m", usd=1), "0.8", "80% of your 90-minute limit used"),
        (Calendar("week", usd=1), "0.9", "90% of your weekly limit used"),
        (Calendar("month", usd=1), 1, "Monthly limit reached, resets 1 November"),
        (Calendar("month", "Pacific/Auckland", usd=1), 1, "Monthly limit reached, resets 1 November"),
        (Calendar("day", usd=1, carry_overrun=True), 400, "Daily limit reached, resets 11 November 2027"),
        (FirstUse("5h", usd=1), 1, "5-hour limit reached, resets at 14:00"),
        (FirstUse("90s", usd=1), 1, "90-second limit reached, resets at 09:02"),
        (Rolling("24h", usd=1), 1, "24-hour limit reached, resets 8 October at 09:00"),
        (Total(usd=1), 1, "Limit reached"),
    ]:
        site.limit(window, spent=spent)
        site.notice.evaluate("notice => notice.refresh()")
        site.shows(text, locked="reached" in text)


def test_a_time_in_another_zone_names_the_zone(site):
    site.limit(FirstUse("5h", usd=1), spent=1, time_zone="UTC")
    site.open()
    site.shows("5-hour limit reached, resets at 12:00 UTC", locked=True)


def test_it_counts_down_the_last_messages(site):
    limiter = site.limit(Calendar("day", messages=5), FirstUse("5h", usd=1), spent="0.7")
    site.open()
    for text in (
        "",
        "3 messages left",
        "2 messages left",
        "1 message left",
        "Daily limit reached, resets 8 October",
    ):
        limiter.begin().settle()
        site.notice.evaluate("notice => notice.refresh()")
        site.shows(text, locked="reached" in text)


def test_too_little_for_any_reply_locks_the_input(site):
    site.limit(FirstUse("5h", usd=1), spent="0.95", turn=TurnRules(min_remaining_usd="0.10"))
    site.open()
    site.shows("Not enough left for a new reply", locked=True)


def test_a_refusal_of_one_request_leaves_the_input_open(site):
    limiter = site.limit(FirstUse("5h", usd=1), spent="0.5", turn=TurnRules(max_concurrent=1))
    site.open()
    site.refuse(reserve_usd="0.6")
    site.shows("Not enough left for a new reply", locked=False)
    with limiter.turn():
        site.refuse()
    site.shows("Wait for your other replies to finish", locked=False)
    site.wait(1)
    site.shows("", locked=False)


def test_a_block_holds_until_an_operator_lifts_it(site):
    limiter = site.limit(FirstUse("5h", usd=1))  # unopened, so its reading looks like one in debt
    limiter.set_user_settings(None, blocked=True)
    site.open()
    site.shows("Replies are paused for you", locked=True)
    expect(site.notice).to_have_attribute("state", "exhausted")
    limiter.set_user_settings(None, blocked=False)
    site.wait(60)
    site.shows("", locked=False)


@pytest.mark.parametrize("wrong_by", [0, 3 * DAY, -3 * DAY])
def test_it_unlocks_at_the_reset_whatever_the_browsers_clock_says(site, wrong_by):
    site.limit(FirstUse("5h", usd=1), spent=1)
    site.open(wrong_by=wrong_by)
    site.wait_for_a_reading(5 * HOUR - 20)
    site.wait(19)
    site.shows("5-hour limit reached, resets at 14:00", locked=True)
    assert site.reads == 2
    site.wait(1)
    site.shows("", locked=False)


def test_with_no_date_header_a_fast_clock_does_not_unlock_it_early(site):
    site.limit(FirstUse("5h", usd=1), spent=1)
    site.dated = False
    site.open(wrong_by=DAY)
    for pause in 1, 2, 4:
        site.wait_for_a_reading(pause)
        expect(site.input).to_be_disabled()
    site.wait(5 * HOUR)
    site.shows("", locked=False)


def test_a_reset_beyond_the_longest_timeout_is_waited_for(site):
    site.limit(Rolling("30d", usd=1), spent=1)
    site.open()
    site.wait(59)
    site.shows("30-day limit reached, resets 6 November at 08:00", locked=True)
    assert site.reads == 1
    for _ in range(2):
        site.wait_for_a_reading(15 * DAY)
    site.shows("", locked=False)


def test_an_outage_keeps_the_lock_only_until_the_reset(site):
    site.limit(FirstUse("5h", usd=1), spent=1)
    site.open()
    site.down = True
    with site.page.expect_console_message(lambda message: "could not read" in message.text):
        site.wait(HOUR)
    site.shows("5-hour limit reached, resets at 14:00", locked=True)
    site.wait(4 * HOUR)
    site.shows("", locked=False)


def test_a_lapsed_window_in_debt_lets_the_user_open_the_next(site):
    site.limit(FirstUse("5h", usd=1, carry_overrun=True), spent="2.5")
    site.open()
    expect(site.input).to_be_disabled()
    site.wait(5 * HOUR)
    site.shows("5-hour limit reached, send a message to check again", locked=False)
    site.refuse()
    site.shows("5-hour limit reached, resets at 19:00", locked=True)
    site.wait(5 * HOUR)
    site.shows("", locked=False)


def test_focus_returns_to_the_input_at_the_reset(site):
    limiter = site.limit(FirstUse("5h", usd=1))
    site.open()
    site.input.focus()
    limiter.charge(usd=1)
    site.refuse()
    site.page.mouse.click(500, 500)
    expect(site.input).not_to_be_focused()
    site.wait(5 * HOUR)
    expect(site.input).to_be_focused()


def test_it_enables_only_what_it_disabled(site):
    site.limit(FirstUse("5h", usd=1), spent=1)
    site.open(before="<button id=attach disabled>Attach</button>")
    site.notice.evaluate("notice => notice.setAttribute('for', 'composer attach absent')")
    site.notice.evaluate("notice => notice.remove()")
    expect(site.input).to_be_enabled()
    expect(site.page.locator("#attach")).to_be_disabled()


def test_wording_can_be_replaced_before_the_script_loads(site):
    site.limit(Calendar("month", usd=1), spent=1)
    site.open(before=f"<script>{blocks('js')[0]}</script>")
    site.shows("Monatslimit erreicht, wieder ab 1. November", locked=True)
    site.limit(Total(messages=2))
    site.notice.evaluate("notice => notice.refresh()")
    site.shows("Noch 2 Nachrichten", locked=False)


def test_wording_is_text_and_its_keys_are_checked(site):
    site.limit(FirstUse("5h", usd=1), spent="0.58", warn_at=0.5)
    site.open()
    site.notice.evaluate("notice => { notice.wording = {warning: '<b>{percent}</b>'} }")
    site.shows("<b>58</b>", locked=False)
    with pytest.raises(Exception, match="no wording is called warnings; there are: warning,"):
        site.notice.evaluate("notice => { notice.wording = {warnings: ''} }")
