"""The examples on the web page of the manual."""

import re

from tests.web.serving import ROOT


def blocks(language):
    page = (ROOT / "docs" / "web.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
