"""Books a write now, or hands it to the backlog if Redis does not answer."""

import threading
from collections import deque
from typing import NamedTuple

from redislimits.errors import LedgerError, LedgerUnavailable
from redislimits.ledger.plans import Partition
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps, afresh_after_fork
from redislimits.ledger.submissions import TRY_LIFE, Expired
from redislimits.limiter.backlog import Backlog
from redislimits.limiter.engine import Engine
from redislimits.limiter.writes import Write

_FORGET_AT_ONCE = 32
_MOST_SHARED = 1000  # subjects whose receipts are tracked; those of others last for dedupe_for


class _Receipt(NamedTuple):
    needed_until: int
    names: tuple[str, ...]


class _SpentReceipts:
    """Where a shared subject has a hash slot to itself, its receipts would grow with all its users' turns.

    A write that was answered at once is never sent again, so its receipt is needed only while a delayed try
    could be accepted. After that, a later write has it deleted.
    """

    def __init__(self, engine: Engine) -> None:
        self._now = engine.ledger.now
        self._needed_for = 2 * TRY_LIFE + round(2000 * engine.ledger.wire.timeout)
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._by_subject: dict[str, deque[_Receipt]] = {}
        self._lock = threading.Lock()

    def add(self, partition: Partition, *names: str) -> None:
        with self._lock:
            receipts = self._by_subject.pop(partition.keys.owner, None) or deque()
            receipts.append(_Receipt(self._now() + self._needed_for, names))
            self._by_subject[partition.keys.owner] = receipts  # last, as the most recently used
            if len(self._by_subject) > _MOST_SHARED:
                del self._by_subject[next(iter(self._by_subject))]

    def take(self, partition: Partition) -> list[str]:
        with self._lock:
            receipts = self._by_subject.get(partition.keys.owner)
            if not receipts or len(receipts) < _FORGET_AT_ONCE:
                return []
            if receipts[_FORGET_AT_ONCE - 1].needed_until > self._now():
                return []
            return [name for _ in range(_FORGET_AT_ONCE) for name in receipts.popleft().names]


class Booker:
    def __init__(self, engine: Engine, backlog: Backlog) -> None:
        self._engine, self._backlog, self._spent = engine, backlog, _SpentReceipts(engine)

    def book(self, write: Write) -> Steps[bool]:
        """False if the write has to wait."""
        self._observe(write)
        try:
            while write.partitions:
                yield from self._send(write, write.partitions[0])
        except LedgerError as error:
            write.drop(str(error))
            raise
        except BaseException as error:
            self._backlog.defer(write)
            if not isinstance(error, LedgerUnavailable):
                raise
            return False
        return True

    def book_later(self, write: Write) -> None:
        """For a caller that can do no I/O."""
        self._observe(write)
        self._backlog.defer(write)

    def _observe(self, write: Write) -> None:
        if self._engine.observer and write.books_spend:
            self._engine.observer.charged(write.request["spend"])

    def _send(self, write: Write, partition: Partition) -> Steps[None]:
        request = write.request
        is_tracked = "user" not in partition.subjects and "receipt" not in request
        if is_tracked and (forget := self._spent.take(partition)):
            request = {**request, "forget": forget}
        try:
            reply = yield from self._engine.ledger.run(write.operation, partition, request)
        except Regroup:
            return write.regroup(partition)
        except Expired:
            return write.expire(partition)
        write.accept(partition, reply)
        if is_tracked:
            notes = [f"{request['id']} /{reply.split['usd']} {reply.split['credit']}"] if reply.split else []
            self._spent.add(partition, request["id"], *notes)
