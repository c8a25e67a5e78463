"""The examples on the web pages of the manual."""

import re

from tests.web.serving import ROOT

GUIDE, REFERENCE = ROOT / "docs" / "web.md", ROOT / "docs" / "web-reference.md"


def blocks(language, page=GUIDE):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
