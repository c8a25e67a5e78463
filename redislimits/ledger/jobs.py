"""The keys and plan that a script is run on."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgpack

from redislimits.ledger import keys


class Plan(Protocol):
    """What a script is told besides its request. It seldom changes, so Redis keeps it decoded."""

    per_batch: int  # how many such calls one script may be given

    def packed(self, now: int) -> bytes: ...


def frame(*words: bytes) -> bytes:
    """Words as they go over the socket: redis-py takes longer over that than we do over a turn."""
    return b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])


class Keys:
    __slots__ = ("count", "framed", "mixed", "names", "owner")

    def __init__(self, names: Sequence[str], mixed: bool) -> None:
        self.names, self.framed = names, frame(*map(str.encode, names))
        self.count = len(names)
        self.owner = keys.owner(names[0])
        self.mixed = mixed  # they may be in several hash slots


class Job:
    """One write or read on some keys. It keeps its deadline over every try that might have landed."""

    __slots__ = ("deadline", "in_doubt", "keys", "plan")

    def __init__(self, plan: Plan, keys: Keys) -> None:
        self.plan, self.keys = plan, keys
        self.deadline = 0
        self.in_doubt = False


class _FixedPlan:
    per_batch = 16

    def __init__(self, fields: dict[str, Any]) -> None:
        self._data: bytes = msgpack.packb(fields)

    def packed(self, now: int) -> bytes:
        return self._data


def job_on(named: Mapping[str, str], mixed: bool = False, **fields: Any) -> Job:
    """For a script that needs no policy. Its plan has these fields, and each key's position by name."""
    positions = {name: position for position, name in enumerate(named, 1)}
    return Job(_FixedPlan({**fields, **positions, "keys": len(named)}), Keys(list(named.values()), mixed))
