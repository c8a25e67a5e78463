import re

from tests.docs.pages import ROOT, read


def test_every_file_that_the_page_names_is_there():
    named = re.findall(r"`([\w/]+\.(?:py|lua))`", read("docs/architecture.md") + read("docs/keys.md"))
    assert len(named) > 30
    assert [
        name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "redislimits"))
    ] == []
