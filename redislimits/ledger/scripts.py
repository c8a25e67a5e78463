"""Links an entry script in `lua/` with the modules that it requires."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

_REQUIRE = re.compile(r'require\("lib\.(\w+)"\)')


@dataclass(frozen=True)
class Script:
    source: bytes
    sha: bytes
    origins: tuple[str, ...]  # "file:line" for each line of the source

    def locate(self, error: str) -> str:
        """Rewrite the line numbers in an error of this script as files and lines."""
        return re.sub(r"user_script:(\d+)", lambda match: self.origins[int(match[1]) - 1], error)


def read_source(path: str) -> str:
    return (files("redislimits") / "lua" / path).read_text("utf-8")


@cache
def link(name: str, embedded: bool) -> Script:
    """`embedded` links for fakeredis, which has neither cmsgpack nor shebangs."""
    lines: list[tuple[str, str]] = []
    linked: set[str] = set()

    def add(path: str, opening: str = "", closing: str = "") -> None:
        text = read_source(path)
        for module in _REQUIRE.findall(text):
            if module not in linked:
                linked.add(module)
                file = "msgpack_plain" if embedded and module == "msgpack" else module
                add(f"lib/{file}.lua", f"local lib_{module} = (function()", "end)()")
        body = _REQUIRE.sub(r"lib_\1", text).splitlines()
        lines.extend((line, f"lua/{path}:{n}") for n, line in enumerate([opening, *body, closing]))

    add(f"{name}.lua")
    shebang = next(line for line in lines if line[0].startswith("#!"))
    lines.remove(shebang)
    if not embedded:
        lines.insert(0, shebang)
    source = "\n".join(line for line, _ in lines).encode()
    sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    return Script(source, sha, tuple(origin for _, origin in lines))
