"""A mock provider, and a browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.provider import Provider
from tests.web.serving import serve

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def provider():
    provider = Provider()
    with serve(provider.app) as provider.url:
        yield provider


# Not for the session: while Playwright runs, this thread cannot call asyncio.run.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_QUIET)


@pytest.fixture
def time_zone():
    return "Europe/Berlin"


@pytest.fixture
def page(browser, time_zone):
    """Fails the test on any uncaught error in the page."""
    errors = []
    with browser.new_context(timezone_id=time_zone) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
