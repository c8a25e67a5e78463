"""A write that has to reach the ledger sooner or later, on each hash slot that it touches."""

import json
import logging
import threading
from collections.abc import Collection

from redislimits.errors import iso
from redislimits.ledger import calls
from redislimits.ledger.calls import Book, Booked, Operation
from redislimits.ledger.plans import Partition
from redislimits.limiter.callers import Caller
from redislimits.limiter.engine import Engine, answer_of
from redislimits.policy.amounts import from_micro
from redislimits.policy.calendar import to_datetime
from redislimits.policy.readings import Answer

log = logging.getLogger("redislimits")

_UNKNOWN_SPLIT = calls.Split(usd=-1, credit=0)  # it matches no amount


class Write:
    def __init__(
        self,
        engine: Engine,
        caller: Caller,
        operation: Operation[Book, Booked],
        request: Book,
        for_models: Collection[str] = (),
        partitions: list[Partition] | None = None,
    ) -> None:
        self.engine, self.caller, self.operation, self.request = engine, caller, operation, request
        self._for_models = for_models
        # Those that have yet to take it. Shared scopes go first: their ceilings protect everyone.
        self.partitions = (partitions or engine.partitions(caller, for_models))[::-1]
        self.answers: list[Answer] = []
        self.was_lost = False  # the turn's hold had lapsed or gone
        self._lock = threading.Lock()  # flush() and the background may both send it

    @property
    def books_spend(self) -> bool:
        return self.operation not in (calls.ABORT, calls.ABORT_RESUME)

    def ready(self) -> list[Partition]:
        """The user's journal says what credits paid, so it waits for the hash slot that has them."""
        partitions = list(self.partitions)  # a slice can crash Python 3.11 if another thread strikes one
        if any(each.plan.tells_split for each in partitions):
            return [each for each in partitions if "user" not in each.subjects]
        return partitions

    def regroup(self, partition: Partition) -> None:
        with self._lock:
            if partition in self.partitions:
                self.partitions = self.engine.partitions(self.caller, self._for_models)[::-1]

    def accept(self, partition: Partition, reply: Booked) -> None:
        if not self._strike(partition, reply.split):
            return
        self.was_lost |= reply.was_lost
        if reply.readings:
            self.answers.insert(0, answer_of(partition, reply.readings))
        if reply.amount and reply.amount != self.request.get("amount") and "user" in partition.subjects:
            log.warning(
                "The charge id %r of user %r was used before, for %s. This one, for %s, was not booked.",
                self.request.get("label"), self.caller.user, reply.amount, self.request.get("amount"),
            )  # fmt: skip
        self.engine.announce(self.caller, partition, reply.crossings)

    def expire(self, partition: Partition) -> None:
        if self._strike(partition, _UNKNOWN_SPLIT):
            self._log([partition], "it may or may not have landed, and is now older than dedupe_for")

    def drop(self, why: str, on_their_way: Collection[Partition] = ()) -> None:
        with self._lock:
            partitions, self.partitions = self.partitions, []
        if partitions:
            self._log(partitions, why, on_their_way)

    def _strike(self, partition: Partition, split: calls.Split | None) -> bool:
        with self._lock:
            if partition not in self.partitions:
                return False
            if split and partition.plan.tells_split:
                self.request["split"] = split
            self.partitions.remove(partition)
        return True

    def _log(self, partitions: list[Partition], why: str, on_their_way: Collection[Partition] = ()) -> None:
        request, caller = self.request, self.caller
        if not self.books_spend:
            log.error("Dropped the abort of turn %s of user %r (%s).", request["id"], caller.user, why)
            return
        whole = {
            "id": request.get("label", request["id"]),
            "user": caller.user,
            "chat": caller.chat,
            "scopes": caller.scopes,
            **({"tags": caller.tags} if caller.tags else {}),
            "began": iso(to_datetime(request.get("at") or request.get("began") or self.engine.ledger.now())),
            "unbooked_scopes": [
                name for each in partitions for name in each.subjects if name in caller.subjects
            ],
            "may_have_landed": any(each.in_doubt or each in on_their_way for each in partitions),
            "takes_message": bool(request.get("message")),
            "returns_message": self.operation is calls.CANCEL,
            "entries": [{**entry, "usd": from_micro(entry["usd"])} for entry in request["spend"]],
        }
        log.error("Dropped a write (%s). Book it by hand: %s", why, json.dumps(whole, default=str))
