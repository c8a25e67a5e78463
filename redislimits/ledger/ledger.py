"""Runs scripts: loads them, stamps them with the time and a deadline, and sorts out their failures."""

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgpack
from redis import exceptions as errors

from redislimits.errors import ConfigError, LedgerError, LedgerUnavailable
from redislimits.ledger.scripts import Script, link
from redislimits.ledger.sending import Rejected, send
from redislimits.ledger.steps import Call, Steps
from redislimits.ledger.wire import Wire

Reply = list[Any]  # status, time, and then what the script's header says

_FRAME = b"*%d\r\n$7\r\nEVALSHA\r\n$40\r\n%b\r\n%b$%d\r\n%b\r\n$%d\r\n%b\r\n"
_LATEST = 200_000_000_000  # epoch seconds; a clock in milliseconds is far past this


class Plan(Protocol):
    def packed(self, now: int) -> bytes: ...


class FixedPlan:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._data: bytes = msgpack.packb(fields)

    def packed(self, now: int) -> bytes:
        return self._data


class Keys:
    """A script's keys, also framed for the socket: redis-py takes longer over that than we do over a turn."""

    __slots__ = ("framed", "names")

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        words = [str(len(names)).encode(), *(name.encode() for name in names)]
        self.framed = b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])


class Job:
    """One script call, which keeps its deadline over every try that might have landed."""

    __slots__ = ("deadline", "framed", "in_doubt", "keys", "mixed", "plan")

    def __init__(self, plan: Plan, keys: Keys, mixed: bool = False) -> None:
        self.plan, self.keys, self.framed = plan, keys.names, keys.framed
        self.mixed = mixed  # its keys have several hash tags
        self.deadline = 0
        self.in_doubt = False


def new_id() -> str:
    return os.urandom(10).hex()


def in_time(reply: Reply) -> Reply:
    if reply[0] == "expired":
        raise LedgerUnavailable("Redis is unavailable: a write reached it after its deadline")
    return reply


def text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


class Ledger:
    def __init__(self, wire: Wire, dedupe: int, clock: Callable[[], float] | None = None) -> None:
        self.wire = wire
        self._dedupe = dedupe
        self._clock = clock
        self.on_reply: Callable[[str, float], None] | None = None  # the script, and seconds taken
        self._skew = 0  # Redis's time less ours, as last seen

    def now(self) -> int:
        """The ledger's time in epoch milliseconds: the given clock's, or a close guess at Redis's."""
        if self._clock is None:
            return time.time_ns() // 1_000_000 + self._skew
        seconds = self._clock()
        if not 0 <= seconds < _LATEST:
            raise ConfigError(f"clock must give epoch seconds, got {seconds!r}")
        return math.floor(float(seconds) * 1000 + 0.5)

    def run(self, name: str, job: Job, request: dict[str, Any], force: bool = False) -> Steps[Reply]:
        """The reply's status is text, and never "stale"."""
        script, patience = link(name, self.wire.embedded), self.wire.timeout
        if self.wire.health.failing and self.wire.node_for(job.keys[0]) in self.wire.health.failing:
            # Ask something harmless first: a write that was never sent can wait for any length of time.
            probe = Call(("EXISTS", job.keys[0]), job.keys[0], patience, force)
            yield from self.send(probe)
        for _ in range(3):
            now, started = self.now(), time.monotonic()
            if not job.in_doubt:
                job.deadline = now + self._dedupe
            stamped = request | {"deadline": job.deadline}
            if self._clock:
                stamped["now"] = now
            names, plan, packed = job.keys, job.plan.packed(now), msgpack.packb(stamped)
            call = Call(("EVALSHA", script.sha, len(names), *names, plan, packed), names[0], patience, force)
            call.mixed = job.mixed
            call.frame = _FRAME % (
                len(names) + 5,
                script.sha,
                job.framed,
                len(plan),
                plan,
                len(packed),
                packed,
            )
            try:
                reply: Reply = yield from self.send(call, script)
            finally:
                job.in_doubt |= call.sent > 0
            if self.on_reply:
                self.on_reply(name, time.monotonic() - started)
            status = reply[0] = text(reply[0])
            if not self._clock and reply[1]:
                self._skew = reply[1] - time.time_ns() // 1_000_000
            if status == "expired" and not job.in_doubt:
                # Stamp it again only if our guess at the time had it expired before it left.
                if reply[1] - (time.monotonic() - started) * 1000 < job.deadline:
                    return reply
            elif status != "stale":
                return reply
        raise LedgerUnavailable("Redis is unavailable: its clock keeps jumping")

    def send(self, call: Call, script: Script | None = None) -> Steps[Any]:
        while True:
            try:
                return (yield from send(self.wire, call))
            except Rejected as error:
                if not (script and error.kind is errors.NoScriptError):
                    raise self._failure(error, script) from None
                call.command, call.frame = ("EVAL", script.source, *call.command[2:]), None

    def _failure(self, error: Rejected, script: Script | None) -> Exception:
        message = f"{error.kind.__name__}: {error.reply}"
        if refusal := re.search(r"<<(.*)>>", message):  # see server.refuse in lua/lib
            where = " to this slot" if self.wire.split_by_slot else ""
            return LedgerError(f"Nothing was written{where}: the key {refusal[1]}")
        if "WRONGTYPE" in message or (script and "user_script" in message):
            return LedgerError(script.locate(message) if script else message)
        return error
