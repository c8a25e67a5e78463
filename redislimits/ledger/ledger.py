"""Runs operations: stamps them with the time and a deadline, batches them, and reads their answers."""

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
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
from redislimits.ledger.submissions import TRY_LIFE, Expired, Submission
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
        self._batcher: Batcher[Submission[Any]] = Batcher(self._try, wire.timeout)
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
        steps = self._run(Submission(operation, job, request))
        return steps if self.around_call is None else self._traced(operation.name, steps)

    def _traced(self, name: str, steps: Steps[T]) -> Steps[T]:
        with self.around_call(name) if self.around_call else nullcontext():
            return (yield from steps)

    def _run(self, submission: Submission[Reply]) -> Steps[Reply]:
        job = submission.job
        try:
            while not submission.is_done:
                yield from self._batcher.submit(self._lane(submission), submission, job.plan.per_batch)
                if submission.unswept:
                    yield from self._sweep(submission)
        except BaseException as error:
            job.in_doubt |= not isinstance(error, Exception)  # cancelled, and another caller may have sent it
            raise
        if submission.error:
            raise submission.error
        return submission.reply

    def run_all(self, submissions: Sequence[Submission[Any]]) -> Steps[None]:
        """Runs any number of submissions in a few round trips. Each ends with its own reply or error."""
        try:
            if submissions:
                yield from self._traced(submissions[0].operation.name, self._run_all(submissions))
        except Exception as error:
            if not any(error is each.error for each in submissions):
                raise

    def _run_all(self, submissions: Sequence[Submission[Any]]) -> Steps[None]:
        """Raises the first submission's error, for the span to show."""
        left = submissions
        while left:
            yield from self._try(left)
            left = [each for each in left if not each.is_done]
            for submission in left:
                if submission.unswept:
                    yield from self._sweep(submission)
        for submission in submissions:
            if submission.error:
                raise submission.error

    def command(self, *words: Any, key: str) -> Steps[Any]:
        """A plain read."""
        try:
            steps = send(self.wire, Call(words, key, self.wire.timeout))
            return (yield from self._traced(words[0].lower(), steps))
        except Rejected as error:
            raise LedgerError(error.reply) if "WRONGTYPE" in error.reply else error from None

    def _lane(self, submission: Submission[Any]) -> tuple[str, str]:
        """Submissions in one lane can share a script."""
        return submission.operation.name, submission.job.keys.owner if self.wire.split_by_slot else ""

    def _sweep(self, submission: Submission[Any]) -> Steps[None]:
        """Has lapsed holds booked, a bounded part by each script, before the submission goes again."""
        count, submission.unswept = min(submission.unswept // _LAPSES_PER_SCRIPT, _MOST_SWEEPS), 0
        job, about = submission.job, submission.request.get("about", "{}")
        sweeps = [
            Submission(calls.SWEEP, Job(job.plan, job.keys), calls.Turn(id=new_id(), about=about))
            for _ in range(count)
        ]
        yield from self._try_batches([[sweep] for sweep in sweeps])

    def _try(self, submissions: Sequence[Submission[Any]]) -> Steps[None]:
        """Sends each submission once."""
        return (
            self._try_probed(submissions)
            if self.wire.health.failing
            else self._try_batches(self._batches(submissions))
        )

    def _batches(self, submissions: Sequence[Submission[Any]]) -> Sequence[Sequence[Submission[Any]]]:
        if len(submissions) == 1:
            return (submissions,)
        batches: list[list[Submission[Any]]] = []
        forming: dict[tuple[str, str], list[Submission[Any]]] = {}
        for submission in submissions:
            batch = forming.get(lane := self._lane(submission))
            if batch is None or len(batch) >= submission.job.plan.per_batch:
                batches.append(batch := [])
                forming[lane] = batch
            batch.append(submission)
        return batches

    def _try_probed(self, submissions: Sequence[Submission[Any]]) -> Steps[None]:
        """Asks a failing node something harmless first: a write that was never sent can wait for any time."""
        wire, faults = self.wire, dict[str, LedgerUnavailable | None]()
        for submission in submissions:
            key = submission.job.keys.names[0]
            node = wire.node_for(key)
            if node not in faults and node in wire.health.failing:
                try:
                    yield from send(wire, Call(("EXISTS", key), key, wire.timeout, submission.force))
                    faults[node] = None
                except LedgerUnavailable as error:
                    faults[node] = error
            if fault := faults.get(node):
                self._fail(submission, fault)
        yield from self._try_batches(self._batches([each for each in submissions if not each.is_done]))

    def _try_batches(self, batches: Sequence[Sequence[Submission[Any]]]) -> Steps[None]:
        now, started = self.now(), time.monotonic()
        sent = {}
        for batch in batches:
            sent[self._stamp(batch, now)] = batch
        refusals = self._outages.refusals() if self._outages.lasting else ()
        try:
            yield from self.invoker.run([*sent])
            seconds = time.monotonic() - started
            for invocation, batch in sent.items():
                if invocation.call.sent:
                    _doubt(batch)
                if isinstance(invocation.outcome, Exception):
                    for submission in batch:
                        self._fail(submission, invocation.outcome)
                else:
                    self._read(batch, invocation, seconds)
                if self.wire.may_retry_unseen:
                    self._doubt_rejected(batch, invocation, refusals)
        except BaseException as error:
            is_cut_short = not isinstance(error, ConfigError)  # so a reply may have come that nobody reads
            for invocation, batch in sent.items():
                if invocation.call.sent or (is_cut_short and invocation.call.has_left):
                    _doubt(batch)
            raise

    def _doubt_rejected(
        self, batch: Sequence[Submission[Any]], invocation: Invocation, refusals: Collection[tuple[str, str]]
    ) -> None:
        """An error may answer a client's own retry, after a try that ran.

        Calls that Redis was already known to refuse are spared, or their aborts would fill the backlog.
        """
        rejected = [submission for submission in batch if isinstance(submission.error, Rejected)]
        if rejected and (self.wire.node_for(invocation.call.key), invocation.operation) not in refusals:
            _doubt(rejected)

    def _stamp(self, batch: Sequence[Submission[Any]], now: int) -> Invocation:
        plans: dict[bytes, int] = {}
        requests, keys = [], []
        for submission in batch:
            job = submission.job
            keys.append(job.keys)
            if not job.in_doubt:
                job.deadline = now + self._dedupe
            request = {**submission.request, "deadline": job.deadline}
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

    def _read(self, batch: Sequence[Submission[Any]], invocation: Invocation, seconds: float) -> None:
        now, *answers = invocation.outcome
        if not self._clock:
            self._skew = now - time.time_ns() // 1_000_000
        if self.on_reply:
            self.on_reply(invocation.operation, seconds)
        for submission, (status, *answer) in zip(batch, answers, strict=True):
            status = text(status)
            if status in _SETBACKS:
                self._setback(submission, invocation, status, answer, now, seconds)
                continue
            submission.reply, submission.is_done = submission.operation.read(now, status, *answer), True
            if self._outages.lasting:
                self._outages.answered(self.wire.node_for(invocation.call.key), invocation.operation, now)

    def _setback(
        self,
        submission: Submission[Any],
        invocation: Invocation,
        status: str,
        answer: list[Any],
        now: int,
        seconds: float,
    ) -> None:
        """Fails the submission, or leaves it to go again. See lua/lib/batch.lua."""
        if status == "unswept":
            submission.unswept = answer[0]
        elif status == "invalid":
            where = " to this hash slot" if self.wire.split_by_slot else ""
            self._fail(submission, LedgerError(f"Nothing was written{where}: {text(answer[0])}"))
        elif status == "error":
            self._fail(submission, LedgerError(self.invoker.program(invocation).locate(text(answer[0]))))
        elif status == "unavailable":
            self._fail(submission, Rejected(ResponseError, text(answer[0])))
        elif status == "expired" and not submission.may_restamp(now, seconds):
            self._fail(submission, Expired("Redis is unavailable: a write reached it after its deadline"))
        elif status != "later":
            submission.restamps += 1
            if submission.restamps >= _MOST_RESTAMPS:
                self._fail(submission, LedgerUnavailable("Redis is unavailable: its clock keeps jumping"))

    def _fail(self, submission: Submission[Any], error: Exception) -> None:
        if isinstance(error, Regroup) and not submission.job.keys.mixed:
            return  # only its batch was mixed
        submission.error, submission.is_done = _copy(error), True
        if isinstance(error, LedgerUnavailable) and not isinstance(error, Expired):
            node = self.wire.node_for(submission.job.keys.names[0])
            self._outages.failed(node, submission.operation.name, error, self.now())


_SETBACKS = frozenset(("later", "unswept", "stale", "expired", "invalid", "unavailable", "error"))


def _doubt(batch: Sequence[Submission[Any]]) -> None:
    for submission in batch:
        submission.job.in_doubt = True


def _copy(error: Exception) -> Exception:
    """Each caller in a batch raises its own, since raising changes an exception."""
    return type(error)(*error.args)
