"""Runs operations: stamps them with the time and a deadline, batches them, and reads their answers."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgpack
from redis.exceptions import ResponseError

from redislimits.errors import ConfigError, LedgerError, LedgerUnavailable, quoted
from redislimits.ledger import calls
from redislimits.ledger.batching import Batcher
from redislimits.ledger.calls import Operation, Reply, Request, text
from redislimits.ledger.invoking import Invocation, Invoker
from redislimits.ledger.jobs import Job
from redislimits.ledger.outages import OutageLog
from redislimits.ledger.sending import Regroup, Rejected, send
from redislimits.ledger.steps import Call, Steps, T
from redislimits.ledger.submissions import TRY_LIFE, Expired, Task
from redislimits.ledger.wire import Wire

_LATEST = 200_000_000_000  # epoch seconds; a clock in milliseconds is far past this
_MOST_RESTAMPS = 3
_LAPSES_PER_SCRIPT = 20  # see lua/lib/holds.lua
_MOST_SWEEPS = 50  # at once


def new_id() -> str:
    return os.urandom(10).hex()


class Ledger:
    def __init__(
        self, wire: Wire, dedupe: int, clock: Callable[[], float] | None = None, in_outage: str = ""
    ) -> None:
        """`in_outage` is a sentence for the log, on what happens to calls meanwhile."""
        self.wire, self.invoker = wire, Invoker(wire)
        self._dedupe, self._clock = dedupe, clock
        self._batcher: Batcher[Task[Any]] = Batcher(self._try, wire.timeout)
        self._outages = OutageLog(in_outage)
        self._skew = 0  # Redis's time less ours, as last seen
        self.on_reply: Callable[[str, float], None] | None = None  # the script, and seconds taken
        self.around_call: Callable[[str], AbstractContextManager[None]] | None = None

    def now(self) -> int:
        """The ledger's time in epoch milliseconds: the given clock's, or a close guess at Redis's."""
        if self._clock is None:
            return time.time_ns() // 1_000_000 + self._skew
        seconds = self._clock()
        if not 0 <= seconds < _LATEST:
            raise ConfigError(f"clock must give epoch seconds, got {quoted(seconds)}")
        return math.floor(float(seconds) * 1000 + 0.5)

    def run(self, operation: Operation[Request, Reply], job: Job, request: Request) -> Steps[Reply]:
        """Raises `LedgerUnavailable`, `LedgerError`, or `Regroup` for a job whose keys are mixed."""
        steps = self._run(Task(operation, job, request))
        return steps if self.around_call is None else self._traced(operation.name, steps)

    def _traced(self, name: str, steps: Steps[T]) -> Steps[T]:
        with self.around_call(name) if self.around_call else nullcontext():
            return (yield from steps)

    def _run(self, task: Task[Reply]) -> Steps[Reply]:
        job = task.job
        try:
            while not task.is_done:
                yield from self._batcher.submit(self._lane(task), task, job.plan.per_batch)
                if task.unswept:
                    yield from self._sweep(task)
        except BaseException as error:
            job.in_doubt |= not isinstance(error, Exception)  # cancelled, and another caller may have sent it
            raise
        if task.error:
            raise task.error
        return task.reply

    def run_all(self, tasks: Sequence[Task[Any]]) -> Steps[None]:
        """Runs any number of tasks in a few round trips. Each ends with its own reply or error."""
        try:
            if tasks:
                yield from self._traced(tasks[0].operation.name, self._run_all(tasks))
        except Exception as error:
            if not any(error is task.error for task in tasks):
                raise

    def _run_all(self, tasks: Sequence[Task[Any]]) -> Steps[None]:
        """Raises the first task's error, for the span to show."""
        left = tasks
        while left:
            yield from self._try(left)
            left = [task for task in left if not task.is_done]
            for task in left:
                if task.unswept:
                    yield from self._sweep(task)
        for task in tasks:
            if task.error:
                raise task.error

    def command(self, *words: Any, key: str) -> Steps[Any]:
        """A plain read."""
        try:
            steps = send(self.wire, Call(words, key, self.wire.timeout))
            return (yield from self._traced(words[0].lower(), steps))
        except Rejected as error:
            raise LedgerError(error.reply) if "WRONGTYPE" in error.reply else error from None

    def _lane(self, task: Task[Any]) -> tuple[str, str]:
        """Tasks in one lane can share a script."""
        return task.operation.name, task.job.keys.owner if self.wire.split_by_slot else ""

    def _sweep(self, task: Task[Any]) -> Steps[None]:
        """Has lapsed holds booked, a bounded part by each script, before the task goes again."""
        count, task.unswept = min(task.unswept // _LAPSES_PER_SCRIPT, _MOST_SWEEPS), 0
        sweeps = [
            Task(calls.SWEEP, Job(task.job.plan, task.job.keys), calls.Turn(id=new_id()))
            for _ in range(count)
        ]
        yield from self._try_batches([[sweep] for sweep in sweeps])

    def _try(self, tasks: Sequence[Task[Any]]) -> Steps[None]:
        """Sends each task once."""
        return (
            self._try_probed(tasks) if self.wire.health.failing else self._try_batches(self._batches(tasks))
        )

    def _batches(self, tasks: Sequence[Task[Any]]) -> Sequence[Sequence[Task[Any]]]:
        if len(tasks) == 1:
            return (tasks,)
        batches: list[list[Task[Any]]] = []
        forming: dict[tuple[str, str], list[Task[Any]]] = {}
        for task in tasks:
            batch = forming.get(lane := self._lane(task))
            if batch is None or len(batch) >= task.job.plan.per_batch:
                batches.append(batch := [])
                forming[lane] = batch
            batch.append(task)
        return batches

    def _try_probed(self, tasks: Sequence[Task[Any]]) -> Steps[None]:
        """Asks a failing node something harmless first: a write that was never sent can wait for any time."""
        wire, faults = self.wire, dict[str, LedgerUnavailable | None]()
        for task in tasks:
            key = task.job.keys.names[0]
            node = wire.node_for(key)
            if node not in faults and node in wire.health.failing:
                try:
                    yield from send(wire, Call(("EXISTS", key), key, wire.timeout, task.force))
                    faults[node] = None
                except LedgerUnavailable as error:
                    faults[node] = error
            if fault := faults.get(node):
                self._fail(task, fault)
        yield from self._try_batches(self._batches([task for task in tasks if not task.is_done]))

    def _try_batches(self, batches: Sequence[Sequence[Task[Any]]]) -> Steps[None]:
        now, started = self.now(), time.monotonic()
        sent = {}
        for batch in batches:
            sent[self._stamp(batch, now)] = batch
        try:
            yield from self.invoker.run([*sent])
        finally:
            for invocation, batch in sent.items():
                for task in batch if invocation.call.sent else ():
                    task.job.in_doubt = True
        seconds = time.monotonic() - started
        for invocation, batch in sent.items():
            if isinstance(invocation.outcome, Exception):
                for task in batch:
                    self._fail(task, invocation.outcome)
            else:
                self._read(batch, invocation, seconds)

    def _stamp(self, batch: Sequence[Task[Any]], now: int) -> Invocation:
        plans: dict[bytes, int] = {}
        requests, keys = [], []
        for task in batch:
            job = task.job
            keys.append(job.keys)
            if not job.in_doubt:
                job.deadline = now + self._dedupe
            request = {**task.request, "deadline": job.deadline}
            if (position := plans.setdefault(job.plan.packed(now), len(plans) + 1)) > 1:
                request["plan"] = position
            requests.append(request)
        given = {"calls": requests, "by": now + TRY_LIFE}
        if self._clock:
            given["now"] = now
        first = batch[0]
        return Invocation(
            first.operation.name, keys, [msgpack.packb(given), *plans], self.wire.timeout, first.force
        )

    def _read(self, batch: Sequence[Task[Any]], invocation: Invocation, seconds: float) -> None:
        now, *answers = invocation.outcome
        if not self._clock:
            self._skew = now - time.time_ns() // 1_000_000
        if self.on_reply:
            self.on_reply(invocation.operation, seconds)
        for task, (status, *answer) in zip(batch, answers, strict=True):
            status = text(status)
            if status in _SETBACKS:
                self._setback(task, invocation, status, answer, now, seconds)
                continue
            task.reply, task.is_done = task.operation.read(now, status, *answer), True
            if self._outages.lasting:
                self._outages.answered(self.wire.node_for(invocation.call.key), invocation.operation, now)

    def _setback(
        self,
        task: Task[Any],
        invocation: Invocation,
        status: str,
        answer: list[Any],
        now: int,
        seconds: float,
    ) -> None:
        """Fails the task, or leaves it to go again. See lua/lib/batch.lua."""
        if status == "unswept":
            task.unswept = answer[0]
        elif status == "invalid":
            where = " to this hash slot" if self.wire.split_by_slot else ""
            self._fail(task, LedgerError(f"Nothing was written{where}: {text(answer[0])}"))
        elif status == "error":
            self._fail(task, LedgerError(self.invoker.program(invocation).locate(text(answer[0]))))
        elif status == "unavailable":
            self._fail(task, Rejected(ResponseError, text(answer[0])))
        elif status == "expired" and not task.may_restamp(now, seconds):
            self._fail(task, Expired("Redis is unavailable: a write reached it after its deadline"))
        elif status != "later":
            task.restamps += 1
            if task.restamps >= _MOST_RESTAMPS:
                self._fail(task, LedgerUnavailable("Redis is unavailable: its clock keeps jumping"))

    def _fail(self, task: Task[Any], error: Exception) -> None:
        if isinstance(error, Regroup) and not task.job.keys.mixed:
            return  # only its batch was mixed
        task.error, task.is_done = _copy(error), True
        if isinstance(error, LedgerUnavailable) and not isinstance(error, Expired):
            node = self.wire.node_for(task.job.keys.names[0])
            self._outages.failed(node, task.operation.name, error, self.now())


_SETBACKS = frozenset(("later", "unswept", "stale", "expired", "invalid", "unavailable", "error"))


def _copy(error: Exception) -> Exception:
    """Each caller in a batch raises its own, since raising changes an exception."""
    return type(error)(*error.args)
