"""Reads a caller's windows, and what stands in the way of their next turn."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from redis.exceptions import OutOfMemoryError, ReadOnlyError

from redislimits.errors import LedgerUnavailable, LimitExceeded
from redislimits.ledger import calls
from redislimits.ledger.ledger import new_id
from redislimits.ledger.plans import Partition
from redislimits.ledger.sending import Regroup, Rejected
from redislimits.ledger.steps import Steps
from redislimits.ledger.submissions import Submission
from redislimits.limiter.callers import Caller
from redislimits.limiter.engine import Engine, answer_of, regrouped
from redislimits.policy.readings import Answer, Spending, refusals

_TAKES_NO_WRITES = re.compile("MISCONF|NOREPLICAS|READONLY|the feed cannot")


class DryRun(NamedTuple):
    """What admission would say to a turn that reserves nothing."""

    refusals: list[LimitExceeded]
    running: int  # turns of the first subject that count against max_concurrent
    fault: str | None  # what Redis said, if it takes no writes and so admits nothing


def _takes_no_writes(error: Exception | None) -> bool:
    return isinstance(error, Rejected) and bool(
        error.kind in (ReadOnlyError, OutOfMemoryError) or _TAKES_NO_WRITES.search(error.reply)
    )


def spending(engine: Engine, caller: Caller, for_model: Collection[str] = ()) -> Steps[Spending]:
    """`for_model` has the windows for some models that may be the tightest."""

    def read() -> Steps[Spending]:
        answers = []
        for partition in engine.partitions(caller, engine.model_windows.all):
            answers.append((yield from _read(engine, caller, partition)))
        return Spending(engine.policy, answers, for_model)

    return regrouped(read)


def _read(engine: Engine, caller: Caller, partition: Partition) -> Steps[Answer]:
    request = caller.request(new_id())
    try:
        reply = yield from engine.ledger.run(calls.READ, partition, request)
    except Rejected as error:
        if not _takes_no_writes(error):
            raise
        reply = yield from engine.ledger.run(calls.PEEK, partition, request)
    engine.announce(caller, partition, reply.crossings)
    return answer_of(partition, reply.readings)


def spendings(
    engine: Engine, callers: Sequence[Caller], for_models: Collection[str]
) -> Steps[list[Spending | Exception]]:
    """Reads many callers, each of one hash slot, in a few round trips. Only an outage is raised."""

    def read(operation: calls.Operation[calls.Turn, calls.Read]) -> Steps[list[Spending | Exception]]:
        partitions = [engine.partitions(caller, for_models)[0] for caller in callers]
        submissions = [Submission(operation, each, calls.Turn(id=new_id())) for each in partitions]
        yield from engine.ledger.run_all(submissions)
        for submission in submissions:
            if operation is calls.READ and _takes_no_writes(submission.error):
                return (yield from read(calls.PEEK))
            if isinstance(submission.error, LedgerUnavailable | Regroup):
                raise submission.error
        return [
            submission.error or Spending(engine.policy, [answer_of(partition, submission.reply.readings)])
            for partition, submission in zip(partitions, submissions, strict=True)
        ]

    return regrouped(lambda: read(calls.READ))


def dry_run(engine: Engine, caller: Caller, for_models: Collection[str] = ()) -> Steps[DryRun]:
    def ask() -> Steps[DryRun]:
        answers, busy, fault = [], False, None
        for partition in engine.partitions(caller, for_models):
            request = caller.request(new_id()) | {"usd": 0, "dry_run": True}
            try:
                reply = yield from engine.ledger.run(calls.ADMIT, partition, request)
            except Rejected as error:
                if not _takes_no_writes(error):
                    raise
                fault = error.reply
                reply = yield from engine.ledger.run(calls.PEEK_ADMISSION, partition, request)
            assert isinstance(reply, calls.Refused)
            answers.append(answer_of(partition, reply.readings))
            busy |= reply.busy
        return DryRun(refusals(engine.policy, answers, busy), answers[0].running, fault)

    return regrouped(ask)
