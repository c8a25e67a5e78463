"""Books spend that has happened, now if Redis answers and otherwise as soon as it does."""

import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from redislimits.errors import LedgerError, LedgerUnavailable, iso
from redislimits.ledger.plans import Part
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps, afresh_after_fork
from redislimits.limiter.callers import Caller
from redislimits.limiter.desk import Desk
from redislimits.policy.amounts import from_micro
from redislimits.policy.calendar import to_datetime
from redislimits.policy.readings import Answer, Spending

log = logging.getLogger("redislimits")

MOST_WAITING = 10_000
_MOST_STUCK = 4  # subjects that a node may turn down in one drain, before it is left alone


class Write:
    """A request for lua/settle.lua, and the parts that have yet to take it."""

    __slots__ = ("answers", "blocked", "caller", "parts", "request")

    def __init__(self, caller: Caller, parts: list[Part], request: dict[str, Any]) -> None:
        self.caller, self.request = caller, request
        self.parts = parts[::-1]  # shared scopes first: their ceilings protect everyone
        self.answers: list[Answer] = []
        self.blocked = False


class Backlog:
    def __init__(self, desk: Desk, wake: Callable[[], None]) -> None:
        self._desk, self._wake = desk, wake
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self.waiting: dict[Write, None] = {}  # in order of arrival
        self._on_their_way: list[Part] = []
        self._lock = threading.Lock()

    def book(self, caller: Caller, request: dict[str, Any]) -> Steps[Spending | None]:
        if self._desk.observer:
            self._desk.observer.charged(request["spend"])
        return self.land(Write(caller, self._desk.parts(caller), request))

    def land(self, write: Write) -> Steps[Spending | None]:
        """None if the write has to wait."""
        try:
            while write.parts:
                yield from self._send(write, write.parts[0], force=False)
        except LedgerUnavailable as error:
            self.defer(write, error)
            return None
        except LedgerError as error:
            self._drop(write, str(error))
            raise
        except BaseException as error:
            self.defer(write, error)
            raise
        return Spending(self._desk.policy, write.answers, write.blocked) if write.answers else None

    def defer(self, write: Write, cause: BaseException) -> None:
        if len(self.waiting) >= MOST_WAITING:
            return self._drop(write, f"the backlog is full, at {MOST_WAITING} writes")
        if not self.waiting and isinstance(cause, LedgerUnavailable):
            log.warning("%s. Writes wait in this process until it is back.", cause)
        if "began" not in write.request:
            write.request["began"] = self._desk.ledger.now()
        self.waiting[write] = None
        return self._wake()

    def drain(self) -> Steps[bool]:
        """Try everything that waits, but each silent node only once. True if nothing is left."""
        wire, on_their_way = self._desk.ledger.wire, self._on_their_way
        silent: set[str] = set()
        stuck: set[str] = set()  # such as a slot that is moving, which must not hold up its neighbours

        def worth_trying(part: Part) -> bool:
            return part.keys[0] not in stuck and wire.node_for(part.keys[0]) not in silent

        for write in list(self.waiting):
            while part := next(filter(worth_trying, write.parts[:]), None):
                on_their_way.append(part)
                try:
                    yield from self._send(write, part, force=True)
                except LedgerUnavailable:
                    stuck.add(part.keys[0])
                    node = wire.node_for(part.keys[0])
                    if node in wire.health.failing or len(stuck) >= _MOST_STUCK:
                        silent.add(node)
                except LedgerError as error:
                    self._drop(write, str(error))
                finally:
                    on_their_way.remove(part)
            if not write.parts:
                self.waiting.pop(write, None)
        return not self.waiting

    def abandon(self, why: str) -> None:
        for write in list(self.waiting):
            self._drop(write, why)

    def _send(self, write: Write, part: Part, force: bool) -> Steps[None]:
        try:
            reply = yield from self._desk.ledger.run("settle", part, write.request, force)
        except Regroup:
            with self._lock:
                if part in write.parts:
                    write.parts = self._desk.parts(write.caller)[::-1]
            return
        with self._lock:  # flush() and the background may both have sent it
            if part not in write.parts:
                return
            write.parts.remove(part)
        if reply[0] == "expired":
            why = "it may or may not have landed, and is now older than dedupe_for"
            self._log(write, [part], why)
        else:
            write.answers.append(Answer(part.plan.windows, reply[3], reply[1]))
            write.blocked |= reply[4] == 1
            self._desk.announce(write.caller, part, reply)

    def _drop(self, write: Write, why: str) -> None:
        with self._lock:
            parts, write.parts = write.parts, []
        self.waiting.pop(write, None)
        if parts:
            self._log(write, parts, why)

    def _log(self, write: Write, parts: list[Part], why: str) -> None:
        request, caller = write.request, write.caller
        if request.get("abort"):
            log.error("Dropped the abort of turn %s of user %r (%s).", request["id"], caller.user, why)
            return
        whole = {
            "id": request.get("label", request["id"]),
            "user": caller.user,
            "chat": caller.chat,
            "scopes": caller.scopes,
            "began": iso(to_datetime(request.get("began") or self._desk.ledger.now())),
            "unbooked_scopes": [scope for part in parts for scope in part.subjects],
            "may_have_landed": any(part.in_doubt or part in self._on_their_way for part in parts),
            "takes_message": bool(request.get("message")),
            "returns_message": bool(request.get("cancel")),
            "entries": [entry | {"usd": from_micro(entry["usd"])} for entry in request["spend"]],
        }
        log.error("Dropped a write (%s). Book it by hand: %s", why, json.dumps(whole, default=str))
