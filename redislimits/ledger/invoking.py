"""Runs a script as a Redis Function where that can be done, and otherwise through EVALSHA."""

import re
from collections.abc import Sequence
from functools import lru_cache
from time import monotonic
from typing import Any

from redis import exceptions as errors

from redislimits.errors import LedgerError, LedgerUnavailable
from redislimits.ledger.jobs import Keys, frame
from redislimits.ledger.scripts import Program, library, link
from redislimits.ledger.sending import Regroup, Rejected, send, send_all
from redislimits.ledger.steps import Call, Steps
from redislimits.ledger.wire import Wire

_FALLBACK_FOR = 600.0  # seconds, after which the server may have been upgraded or the ACL widened
_OUTAGE_CODE = re.compile(r"[A-Z]{3,} ")  # such as MISCONF, which redis-py leaves in a plain ResponseError
_IN_LUA = re.compile(r"user_(script|function)")


class Invocation:
    """One run of a script. Afterwards `outcome` is its reply, or the exception that it met."""

    __slots__ = ("arguments", "call", "is_function", "keys", "operation", "outcome")

    def __init__(
        self, operation: str, keys: Sequence[Keys], arguments: Sequence[bytes], patience: float, force: bool
    ) -> None:
        first = keys[0]
        mixed = first.mixed or (
            len(keys) > 1 and any(each.mixed or each.owner != first.owner for each in keys)
        )
        self.call = Call((), first.names[0], patience, force, mixed)
        self.operation, self.keys, self.arguments = operation, keys, arguments
        self.is_function = False
        self.outcome: Any = None

    def word(self, verb: str, name: bytes, wire: Wire) -> None:
        """Make this the command `verb name numkeys keys... arguments...`, as its wire will take it."""
        self.is_function = verb == "FCALL"
        if not wire.url:
            names = [name for each in self.keys for name in each.names]
            self.call.command = (verb, name, len(names), *names, *self.arguments)
            return
        count, words = 0, [b""]
        for each in self.keys:
            count += each.count
            words.append(each.framed)
        for argument in self.arguments:
            words.append(b"$%d\r\n%b\r\n" % (len(argument), argument))
        words[0] = _opening(verb, name, count, len(self.arguments))
        self.call.frame = b"".join(words)


@lru_cache(256)
def _opening(verb: str, name: bytes, keys: int, arguments: int) -> bytes:
    return b"*%d\r\n%b" % (3 + keys + arguments, frame(verb.encode(), name, b"%d" % keys))


class Invoker:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._fallback_until = float("inf") if wire.embedded else 0.0

    @property
    def uses_functions(self) -> bool:
        return not self._fallback_until or monotonic() > self._fallback_until

    def program(self, run: Invocation) -> Program:
        return library() if run.is_function else link(run.operation, self._wire.embedded)

    def run(self, runs: Sequence[Invocation]) -> Steps[None]:
        """Sets each run's outcome, loading what the server lacks on the way."""
        for run in runs:
            self._word(run)
        for attempt in range(4):  # at worst: no library, none allowed, and no script
            if len(runs) == 1:
                try:
                    runs[0].outcome = yield from send(self._wire, runs[0].call)
                    return
                except (LedgerUnavailable, Regroup) as error:
                    runs[0].outcome = error.with_traceback(None)
            else:
                outcomes = yield from send_all(self._wire, [run.call for run in runs])
                for run, outcome in zip(runs, outcomes, strict=True):
                    run.outcome = outcome
            rejected = [run for run in runs if isinstance(run.outcome, Rejected)]
            if not (runs := (yield from self._repair(rejected, may_load=attempt == 0))):
                return

    def _word(self, run: Invocation) -> None:
        if self.uses_functions:
            run.word("FCALL", f"{library().name}_{run.operation}".encode(), self._wire)
        else:
            run.word("EVALSHA", link(run.operation, self._wire.embedded).name.encode(), self._wire)

    def _repair(self, rejected: Sequence[Invocation], may_load: bool) -> Steps[list[Invocation]]:
        """Returns the calls that are worth sending again."""
        again, loaded = [], set[tuple[str, str]]()
        for run in rejected:
            error: Rejected = run.outcome
            place = self._wire.node_for(run.call.key), "" if run.is_function else run.operation
            if _IN_LUA.search(error.reply):
                run.outcome = LedgerError(self.program(run).locate(error.reply))
                continue
            if error.kind is errors.NoScriptError:
                if place not in loaded:  # a node runs its calls in order, so one of them will do
                    run.word("EVAL", self.program(run).source, self._wire)
            elif run.is_function and _lacks_function(error):
                is_missing = may_load and "not found" in error.reply.lower()
                if not is_missing or (place not in loaded and not (yield from self._load(run))):
                    self._fallback_until = monotonic() + _FALLBACK_FOR
                self._word(run)
            else:
                continue
            loaded.add(place)
            again.append(run)
        return again

    def _load(self, run: Invocation) -> Steps[bool]:
        """False if the node will not have the library."""
        load = Call(("FUNCTION", "LOAD", library().source), run.call.key, run.call.patience, run.call.force)
        try:
            yield from send(self._wire, load)
        except Rejected as error:
            return "already exists" in error.reply
        except LedgerUnavailable:
            pass  # the call itself will find out more
        return True


def _lacks_function(error: Rejected) -> bool:
    """Whether FCALL is unknown, denied or refused, or has no such function: the words differ."""
    is_plain = error.kind is errors.ResponseError and not _OUTAGE_CODE.match(error.reply.removeprefix("ERR "))
    return is_plain or error.kind is errors.NoPermissionError
