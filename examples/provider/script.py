"""A request as the provider understands it, and the reply that a script chooses for it."""

import json
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_ROUTES = {
    "chat": r"/chat/completions$",
    "completions": r"/completions$",
    "responses": r"/responses$",
    "embeddings": r"/embeddings$",
    "messages": r"/v1/messages$|:(rawPredict|streamRawPredict)$",
    "gemini": r":(generateContent|streamGenerateContent)$",
    "gemini-embeddings": r":(embedContent|batchEmbedContents)$",
}
_PROMPT_FIELDS = ("system", "instructions", "systemInstruction", "messages", "input", "prompt", "contents")
_TEXT_FIELDS = ("content", "text", "parts", "output")
_TOOL_RESULTS = re.compile(
    r'"role": "tool"|"type": "(?:tool_result|function_call_output)"|"functionResponse"'
)


@dataclass
class Reply:
    """What to answer, and what goes wrong on the way. A word is one token, in and out."""

    text: str = "Nine tall ships sail west."
    tool: str | None = None  # ask for this tool after the text, if the request allows it
    arguments: dict[str, Any] = field(default_factory=dict)
    input_tokens: int | None = None  # in place of the count of words
    output_tokens: int | None = None  # likewise; the request's cap still applies
    cached_tokens: int = 0
    model: str | None = None  # answer as this model

    status: int = 200  # any other is an error, whose message is `text`, and is not billed
    headers: dict[str, str] = field(default_factory=dict)
    raw: bytes | None = None  # send this body in place of the real one
    usage: bool = True  # whether to report it
    gzip: bool = False
    split: int | None = None  # send the body in pieces of this many bytes
    pause: float = 0  # seconds before each event
    drop_after: int | None = None  # hang up after this many events; at 0, before the headers
    stall_after: int | None = None  # wait there until `release` is set
    release: threading.Event = field(default_factory=threading.Event)


class Request:
    """`api` is None for a path that is no model call, and `body` is empty if `content` is not JSON."""

    def __init__(self, target: str, headers: dict[str, str], content: bytes) -> None:
        self.path, _, self.query = target.partition("?")
        self.headers, self.content = headers, content
        self.api = next((api for api, route in _ROUTES.items() if re.search(route, self.path)), None)
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            body = None
        self.body: dict[str, Any] = body if isinstance(body, dict) else {}
        in_path = re.search(r"/(?:models|deployments)/([^/:]+)", self.path)
        self.model: str = in_path[1] if in_path else self.body.get("model", "m")
        self.stream = bool(self.body.get("stream")) or ":stream" in self.path

    @property
    def cap(self) -> int | None:
        fields = self.body | self.body.get("generationConfig", {})
        names = ("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens")
        return next((fields[name] for name in names if isinstance(fields.get(name), int)), None)

    @property
    def choices(self) -> int:
        return self.body.get("n") or 1

    @property
    def prompt(self) -> str:
        """All the text that the model is given."""
        embedded = [self.body.get("content"), self.body.get("requests")]
        return " ".join(_texts([*map(self.body.get, _PROMPT_FIELDS), embedded]))

    @property
    def tools_allowed(self) -> bool:
        choice = self.body.get("tool_choice")
        mode = self.body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode")
        return bool(self.body.get("tools")) and choice not in ("none", {"type": "none"}) and mode != "NONE"

    @property
    def tool_results(self) -> int:
        """How many tools have been run in this conversation."""
        return len(_TOOL_RESULTS.findall(json.dumps(self.body)))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([*map(value.get, _TEXT_FIELDS)])
