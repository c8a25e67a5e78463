"""Reads and runs the examples on a page of the manual."""

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

from examples.provider import Provider, Reply

ROOT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def stand_in_provider():
    """While this lasts, an SDK's client that is made with no address calls a provider on loopback."""
    with Provider(lambda request: Reply()) as provider:
        addresses = {"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}
        with mock.patch.dict(os.environ, addresses, OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none"):
            yield provider


def blocks(page, language):
    """The code blocks, less those that say which other test runs them."""
    found = re.findall(rf"^(<!-- tested in .*\n)?```{language}\n((?s:.*?))^```", read(page), re.MULTILINE)
    return [code for elsewhere, code in found if not elsewhere]


def read(page):
    return (ROOT / page).read_text("utf-8")


def run_python(page, url):
    """Run the page's Python in order, and the tests that it defines. Returns its names."""
    names, examples = {}, blocks(page, "python")
    assert examples
    for code in examples:
        exec(compile(re.sub(r"redis://localhost:6379(/0)?", url, code), page, "exec"), names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()
    return names
