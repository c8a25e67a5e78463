"""Reads a caller's windows, and what stands in the way of their next turn."""

import re
from collections.abc import Collection
from typing import NamedTuple

from redis.exceptions import ReadOnlyError

from redislimits.errors import LimitExceeded
from redislimits.ledger import calls
from redislimits.ledger.ledger import new_id
from redislimits.ledger.plans import Partition
from redislimits.ledger.sending import Rejected
from redislimits.ledger.steps import Steps
from redislimits.limiter.callers import Caller
from redislimits.limiter.engine import Engine, answer_of, regrouped
from redislimits.policy.readings import Answer, Spending, refusals

_TAKES_NO_WRITES = re.compile("MISCONF|NOREPLICAS|READONLY|the feed cannot")


class DryRun(NamedTuple):
    """What admission would say to a turn that reserves nothing."""

    refusals: list[LimitExceeded]
    running: int  # turns of the first subject that count against max_concurrent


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
        if error.kind is not ReadOnlyError and not _TAKES_NO_WRITES.search(error.reply):
            raise
        reply = yield from engine.ledger.run(calls.PEEK, partition, request)
    engine.announce(caller, partition, reply.crossings)
    return answer_of(partition, reply.readings)


def dry_run(engine: Engine, caller: Caller, for_models: Collection[str] = ()) -> Steps[DryRun]:
    def ask() -> Steps[DryRun]:
        answers, busy = [], False
        for partition in engine.partitions(caller, for_models):
            request = caller.request(new_id()) | {"usd": 0, "dry_run": True}
            reply = yield from engine.ledger.run(calls.ADMIT, partition, request)
            assert isinstance(reply, calls.Refused)
            answers.append(answer_of(partition, reply.readings))
            busy |= reply.busy
        return DryRun(refusals(engine.policy, answers, busy), answers[0].running)

    return regrouped(ask)
