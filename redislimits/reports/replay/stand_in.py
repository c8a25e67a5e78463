"""Stands in for Redis behind a limiter: it runs the ledger's own Lua in this process, on lua/stand_in.

fakeredis would do, but it starts Lua afresh for each call, which is far too slow for a long log.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import msgpack
from lupa import lua51  # type: ignore[import-untyped]

from redislimits.ledger.scripts import library, read_source


class StandIn:
    """`now()` gives epoch milliseconds."""

    def __init__(self, now: Callable[[], int]) -> None:
        self._now, self._lua = now, lua51.LuaRuntime()
        self._plan = lru_cache(500)(self._unpacked)
        self._keys = lru_cache(1000)(self._table)
        self.keyspace = self._load("keyspace", self._load("sequence"))
        self._fcall = self._load("server", self.keyspace, self._load("json"), self._decoded)
        self._lua.execute(b"--" + library().source)  # its first line is for Redis

    def _load(self, module: str, *needs: object) -> Any:
        return self._lua.execute(read_source(f"stand_in/{module}.lua"), *needs)

    def _table(self, value: Any) -> Any:
        return self._lua.table_from(value, recursive=True)

    def _unpacked(self, packed: bytes) -> Any:
        return self._table(msgpack.unpackb(packed))

    def _decoded(self, text: str) -> Any:
        return self._table(json.loads(text))

    def fcall(self, name: bytes, key_count: int, words: Sequence[Any]) -> Any:
        keys, (requests, *plans) = self._keys(tuple(words[:key_count])), words[key_count:]
        reply = self._fcall(self._now(), name, keys, self._unpacked(requests), *map(self._plan, plans))
        return json.loads(reply)
