"""The pages on the web, operations and the config file are run by those features' own tests."""

import inspect
import re
import subprocess
from datetime import datetime
from decimal import Decimal

import pytest

import redislimits
from redislimits import Limiter, LimitExceeded
from tests.docs.pages import ROOT, blocks, read, run_python

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/prices.md", "docs/testing.md"])
def test_examples_that_need_no_server(page):
    run_python(page, "memory://")


@pytest.mark.parametrize("page", ["docs/guarantees.md", "docs/store.md"])
def test_examples_on_a_server(page, own_server):
    run_python(page, own_server.url)


def words(output):
    """Ids are random, and JSON's fields come in any order."""
    return sorted(re.findall(r"[\w./:-]*\w", re.sub(r"\b[0-9a-f]{20}\b", "ID", output).replace('":', " ")))


def test_the_keys_page_shows_what_redis_cli_prints(own_server):
    names = run_python("docs/keys.md", own_server.url)
    for session in "".join(blocks("docs/keys.md", "console")).split("$ ")[1:]:
        command, shown = session.split("\n", 1)
        command = command.replace("redis-cli", f"redis-cli --no-raw -p {own_server.port}")
        assert words(subprocess.check_output(command, shell=True, text=True)) == words(shown) != []
    names["limiter"].close()


def moment(text):
    return datetime.strptime(f"2026 {text} Z", "%Y %b %d %H:%M %z")


TIMELINES = [section for section in read("docs/windows.md").split("\n## ") if "| Time (UTC) |" in section]


@pytest.mark.parametrize("section", TIMELINES, ids=lambda section: section.split("\n")[0])
def test_the_timelines(section, clock):
    window = eval(section.split("`")[1], vars(redislimits).copy())
    limiter = Limiter("memory://", [window], clock=clock)
    rows = re.findall(r"^\| (\w{3} \d.*?) \|(.*?)\| (.*?) \| \$(.*?) \|$", section, re.MULTILINE)
    assert len(rows) >= 3
    for time, cost, answer, spent in rows:
        clock.set(moment(time))
        try:
            with limiter.turn("anna") as turn:
                turn.record(usd=cost)
            got = "admitted"
        except LimitExceeded as refusal:
            got = (
                f"refused until {refusal.resets_at:%b %d %H:%M}" if refusal.resets_at else "refused for good"
            )
        assert (got, limiter.spending("anna")[window.id].spent_usd) == (answer, Decimal(spent))


def test_the_reference_has_every_public_name_and_argument():
    page = read("docs/reference.md")
    names = [*redislimits.__all__, *inspect.signature(Limiter).parameters]
    names += [name for owner in (Limiter, redislimits.Turn) for name in dir(owner) if name[0] != "_"]
    assert [name for name in names if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
