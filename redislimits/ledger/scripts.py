"""Links an entry script in `lua/` with the modules that it requires.

Redis runs a script's whole text on every call, and even defining a function takes time. So a module
that is required inside a function runs only when that is reached, and unused functions are left out.
"""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

_REQUIRE = re.compile(r'require\("lib\.(\w+)"\)')
_AT_THE_TOP = re.compile(r"^local \w+ = " + _REQUIRE.pattern, re.MULTILINE)
_EXPORTED = re.compile(r"^function (\w+)\.(\w+)\(.*?^end$", re.MULTILINE | re.DOTALL)
_MEMBER = re.compile(r'\b(\w++)(?:"\))?\.(?=(\w+))')
_COMMENT = re.compile(r"^ *--.*", re.MULTILINE)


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


def _required(texts: dict[str, str], name: str, pattern: re.Pattern[str], found: list[str]) -> list[str]:
    """Adds the modules that `name` needs, each after its own."""
    for module in pattern.findall(texts[name]):
        if module not in found:
            _required(texts, module, pattern, found).append(module)
    return found


def _without_unused(texts: dict[str, str]) -> dict[str, str]:
    mentions = Counter(_MEMBER.findall("\n".join(texts.values())))

    def keep(function: re.Match[str]) -> str:
        return function[0] if mentions[function[1], function[2]] > 1 else "\n" * function[0].count("\n")

    shaken = {name: _EXPORTED.sub(keep, text) for name, text in texts.items()}
    return texts if shaken == texts else _without_unused(shaken)


@cache
def link(name: str, embedded: bool) -> Script:
    """`embedded` links for fakeredis, which has neither cmsgpack nor shebangs."""
    paths, texts = {}, {}

    def read(module: str, path: str) -> None:
        paths[module], texts[module] = path, _COMMENT.sub("", read_source(path))
        for other in _REQUIRE.findall(texts[module]):
            if other not in texts:
                read(other, f"lib/{'msgpack_plain' if embedded and other == 'msgpack' else other}.lua")

    read("", f"{name}.lua")
    texts = _without_unused(texts)
    eager = _required(texts, "", _AT_THE_TOP, [])
    shebang, _, entry = texts[""].partition("\n")
    texts[""] = "\n" + entry
    lines = [("" if embedded else shebang, "")]

    def add(module: str, opening: str, closing: str) -> None:
        body = _REQUIRE.sub(lambda m: f"lib_{m[1]}" if m[1] in eager else f'later("{m[1]}")', texts[module])
        numbered = enumerate([opening, *body.splitlines(), closing])
        lines.extend((line, f"lua/{paths[module]}:{n}") for n, line in numbered if line)

    lines.append((f"local loaded, {', '.join(f'lib_{module}' for module in eager)}", ""))
    lines.append(("local function later(name) loaded = loaded or {} if loaded[name] then", ""))
    for module in _required(texts, "", _REQUIRE, []):
        if module not in eager:
            add(module, f'elseif name == "{module}" then loaded[name] = (function()', "end)()")
    lines.append(("end return loaded[name] end", ""))
    for module in eager:
        texts[module] = re.sub(r"^return ", f"lib_{module} = ", texts[module], flags=re.MULTILINE)
        add(module, "do", "end")
    add("", "", "")
    source = "\n".join(line for line, _ in lines).encode()
    sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    return Script(source, sha, tuple(origin for _, origin in lines))
