"""A page with the manual's notice on it, whose clock and server belong to the test."""

from email.utils import formatdate
from importlib.resources import files
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from redislimits import Limiter, LimitExceeded
from tests.servers import wait_until
from tests.web.manual import blocks

SCRIPT = files("redislimits.web").joinpath("spending-notice.js").read_text(encoding="utf-8")
HOUR, DAY = 3600, 86_400


class Site:
    """Answers the page's requests from the test, so that the `Date` header can follow the test's clock."""

    def __init__(self, page, clock):
        self.page, self.clock = page, clock
        self.notice, self.input = page.get_by_role("status"), page.get_by_role("textbox")
        self.meters = page.locator("#meters label")
        self.reads, self.dated = 0, True
        self.asks = {}  # the arguments of `spending`
        self.failure = None  # the status and body to answer with, in place of a reading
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
        self.until(lambda: self.page.evaluate("changes") or (self.failure and self.reads))

    def _answer(self, route):
        path = urlsplit(route.request.url).path
        if path == "/spending":
            self.reads += 1
            headers = {"Date": formatdate(self.clock(), usegmt=True)} if self.dated else {}
            status, body = self.failure or (200, self.limiter.spending(**self.asks).public())
            route.fulfill(status=status, json=body, headers=headers)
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

    def refresh(self):
        self.notice.evaluate("notice => notice.refresh()")

    def show(self, error):
        """Waits for the reading that follows a refusal."""
        before = self.page.evaluate("changes")
        self.notice.evaluate("(notice, body) => notice.show(body)", error.response().body)
        self.until(lambda: self.page.evaluate("changes") > before + 1)

    def refuse(self, **terms):
        with pytest.raises(LimitExceeded) as refusal:
            self.limiter.begin(**terms)
        self.show(refusal.value)

    def draws(self, *meters):
        """Each meter is its name, figure and note."""
        expect(self.meters).to_have_text(["".join(meter) for meter in meters])

    def shows(self, text, *, locked):
        expect(self.notice).to_have_text(text)
        expect(self.input).to_be_enabled(enabled=not locked)
