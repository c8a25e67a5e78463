"""Draws docs/images/replay.svg: `python -m tests.reports.picture`."""

import contextlib
import io
import random
import re
import tempfile
from pathlib import Path
from unittest import mock

from rich._export_format import CONSOLE_SVG_FORMAT
from rich.console import Console

from redislimits.cli import output
from redislimits.cli.commands import run
from tests.docs.pages import ROOT, blocks

PICTURE = ROOT / "docs/images/replay.svg"


def made_up_week():
    """Most users spend a little, and a few a lot."""
    draw, lines = random.Random(7), ["at,user,org,usd"]
    for user in range(120):
        size = draw.lognormvariate(-3, 0.9)
        for _ in range(draw.randint(4, 26)):
            when = f"2026-09-{draw.randint(21, 27)} {draw.randint(8, 19):02}:{draw.randrange(60):02}"
            lines.append(
                f"{when},user{user},org{int(24 * (user / 120) ** 3)},{draw.expovariate(1 / size):.2f}"
            )
    return "\n".join(lines)


def replayed():
    """The manual's command, on a console that has kept its output."""
    screen = Console(record=True, width=84, force_terminal=True, file=io.StringIO(), soft_wrap=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("limits.toml").write_text(blocks("docs/reports.md", "toml")[0])
        Path("week.csv").write_text(made_up_week())
        with mock.patch.object(output, "console", lambda stderr=False: screen):
            assert run(["replay", "week.csv", "--config", "limits.toml"]) == 0
    return screen


if __name__ == "__main__":
    layout = re.sub(
        r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL
    )  # it would fetch fonts
    replayed().save_svg(
        str(PICTURE), title="redislimits replay week.csv", code_format=layout, unique_id="replay"
    )
