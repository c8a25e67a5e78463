"""Events that are still bytes: server-sent events or lines of JSON, cut anywhere."""

import json
from collections.abc import Iterator

_DATA = b"data:"
_OTHER_LINES = (b"event:", b"id:", b"retry:", b":")
_STARTS = (b"{", _DATA, *_OTHER_LINES)
_LONGEST_LINE = 1 << 25


class Frames:
    """Gives up for good at the first line that is no part of an event: the bytes are then plain text."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._plain = False

    def events(self, chunk: bytes | bytearray) -> Iterator[object]:
        if self._plain:
            return
        # A client's `iter_lines` has taken the line ends away.
        if chunk.startswith((_DATA, b"event:")) and not self._line.startswith((b"{", b"data: {", b"data:{")):
            self._line.clear()
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._line += end
            yield from self._parse(ended=True)
        self._line += rest
        yield from self._parse(ended=False)

    def _parse(self, ended: bool) -> Iterator[object]:
        line = self._line
        head = bytes(line[:8]).strip()
        if len(line) > _LONGEST_LINE or not any(
            start[: len(head)] == head[: len(start)] for start in _STARTS
        ):
            self._plain = True
        elif not self._plain and not line.startswith(_OTHER_LINES) and (ended or line.endswith(b"}")):
            try:
                event = json.loads(line.removeprefix(_DATA))
            except ValueError:  # `[DONE]`, an empty line, or one with more to come
                pass
            else:
                ended = True
                yield event
        if ended or self._plain:
            line.clear()
