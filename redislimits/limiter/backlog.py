"""Keeps the writes that Redis did not take, and books them as soon as it is back."""

import random
from collections.abc import Callable, Iterable
from typing import ClassVar

from redislimits.errors import LedgerError, LedgerUnavailable
from redislimits.ledger.calls import Booked
from redislimits.ledger.plans import Partition
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps, afresh_after_fork
from redislimits.ledger.submissions import Expired, Submission
from redislimits.limiter.background import Job, Worker
from redislimits.limiter.engine import Engine
from redislimits.limiter.writes import Write

MOST_WAITING = 10_000

_FIRST_RETRY, _SLOWEST_RETRY = 0.05, 0.5
_FIRST_BATCH, _LARGEST_BATCH = 16, 1024  # writes: few at first, in case Redis is still away
_MOST_STUCK = 4  # subjects that a node may turn down in one drain, before it is left alone


class _Drain:
    """One pass over the backlog. It tries a silent node only once."""

    def __init__(self, engine: Engine, on_their_way: list[list[Partition]]) -> None:
        self._ledger, self._on_their_way = engine.ledger, on_their_way
        self._silent: set[str] = set()
        self._stuck: set[str] = set()  # such as a hash slot that is moving, which must not hold up the others

    def send(self, writes: Iterable[Write]) -> Steps[None]:
        while pairs := [(write, each) for write in writes for each in write.ready() if self._may_work(each)]:
            partitions = [partition for _, partition in pairs]
            submissions = [
                Submission(write.operation, partition, write.request, force=True)
                for write, partition in pairs
            ]
            self._on_their_way.append(partitions)
            try:
                yield from self._ledger.run_all(submissions)
            finally:
                self._on_their_way.remove(partitions)
            for (write, partition), submission in zip(pairs, submissions, strict=True):
                self._conclude(write, partition, submission)

    def _may_work(self, partition: Partition) -> bool:
        owner = partition.keys.owner
        return owner not in self._stuck and self._ledger.wire.node_for(owner) not in self._silent

    def _conclude(self, write: Write, partition: Partition, submission: Submission[Booked]) -> None:
        if submission.error is None:
            write.accept(partition, submission.reply)
        elif isinstance(submission.error, Regroup):
            write.regroup(partition)
        elif isinstance(submission.error, Expired):
            write.expire(partition)
        elif isinstance(submission.error, LedgerError):
            write.drop(str(submission.error))
        else:
            self._stuck.add(partition.keys.owner)
            node = self._ledger.wire.node_for(partition.keys.owner)
            if node in self._ledger.wire.health.failing or len(self._stuck) >= _MOST_STUCK:
                self._silent.add(node)


class Backlog:
    needs_last_round: ClassVar[bool] = True

    def __init__(self, engine: Engine, worker: Callable[[Job, str], Worker]) -> None:
        self._engine = engine
        self.worker = worker(self, "backlog")
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self.waiting: dict[Write, None] = {}  # in order of arrival
        self._on_their_way: list[list[Partition]] = []
        self._retry = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    def defer(self, write: Write) -> None:
        if len(self.waiting) >= MOST_WAITING:
            return write.drop(f"the backlog is full, at {MOST_WAITING} writes")
        write.request["quiet"] = True
        if "began" not in write.request and "at" not in write.request:
            write.request["began"] = self._engine.ledger.now()
        self.waiting[write] = None
        return self.worker.wake(now=not self._retry)

    def round(self) -> Steps[float]:
        if (yield from self.drain()):
            self._retry = 0
        if not self.waiting:  # looked at after the reset: a write that came before it woke nobody
            return 0
        self._retry = min(max(self._retry * 2, _FIRST_RETRY), _SLOWEST_RETRY)
        return self._retry * random.uniform(0.5, 1)

    def drain(self) -> Steps[bool]:
        """Try everything that waits. True if nothing is left."""
        drain, writes, size = _Drain(self._engine, self._on_their_way), list(self.waiting), _FIRST_BATCH
        while writes:
            batch, writes, size = writes[:size], writes[size:], min(size * 4, _LARGEST_BATCH)
            yield from drain.send(batch)
            for write in batch:
                if not write.partitions:
                    self.waiting.pop(write, None)
        return not self.waiting

    def clear(self, turn_id: str) -> Steps[None]:
        """Books what waits for this turn, or raises `LedgerUnavailable`."""
        writes = [write for write in list(self.waiting) if write.request["id"] == turn_id]
        yield from _Drain(self._engine, self._on_their_way).send(writes)
        if any(write.partitions for write in writes):
            raise LedgerUnavailable("Redis is unavailable: an earlier write of this turn is still waiting")

    def abandon(self, why: str) -> None:
        on_their_way = {partition for batch in list(self._on_their_way) for partition in batch}
        for write in list(self.waiting):
            self.waiting.pop(write, None)
            write.drop(why, on_their_way)
