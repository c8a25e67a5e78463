"""Asks every hash slot that a request touches, and undoes it on all of them if one refuses or fails."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from redislimits.errors import LedgerUnavailable, TurnClosed
from redislimits.ledger import calls
from redislimits.ledger.calls import Admitted, Closed, Decision, Operation, Refused
from redislimits.ledger.plans import Partition
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps
from redislimits.limiter.callers import Caller
from redislimits.limiter.engine import Engine, answer_of
from redislimits.limiter.runtime import Runtime
from redislimits.limiter.writes import Write
from redislimits.policy.readings import Answer, refusal


class Admission(NamedTuple):
    began: int
    dollars_left: int | None  # in the tightest dollar window, before this turn's hold
    cost_unknown: bool
    cap: int | None
    holds_too_much: bool  # until the next checkpoint, as a later slot granted less output
    lacks_spend: bool  # likewise, as only the last slot was told the prompt's estimate


Undo = Callable[[list[Partition]], Write | None]


def admit(
    runtime: Runtime, caller: Caller, for_models: Collection[str], request: calls.Admit
) -> Steps[Admission]:
    """Raises `LimitExceeded` or `LedgerUnavailable`, and then leaves no trace."""
    undo = partial(abort, runtime.engine, caller, for_models, request["id"])
    return ask_all(runtime, caller, for_models, calls.ADMIT, request, undo)


def abort(
    engine: Engine,
    caller: Caller,
    for_models: Collection[str],
    turn_id: str,
    on: list[Partition] | None = None,
) -> Write:
    """The write that undoes an admission, `on` these slots or on all."""
    return Write(engine, caller, calls.ABORT, caller.request(turn_id) | {"quiet": True}, for_models, on)


def ask_all(
    runtime: Runtime,
    caller: Caller,
    for_models: Collection[str],
    operation: Operation[Any, Decision],
    request: Any,
    undo: Undo,
) -> Steps[Admission]:
    """The user's slot is asked first. `undo` is given the slots that said yes, or may yet."""
    engine = runtime.engine
    partitions = engine.partitions(caller, for_models)
    replies: list[Admitted] = []
    try:
        for partition in partitions:
            asked = (
                request if len(partitions) == 1 else _narrowed(request, replies, partition is partitions[-1])
            )
            reply = yield from engine.ledger.run(operation, partition, asked)
            if not isinstance(reply, Admitted):
                break
            replies.append(reply)
        else:
            return _admission(engine, caller, partitions, replies, "spend" in request)
    except Regroup:
        return (yield from ask_all(runtime, caller, for_models, operation, request, undo))
    except BaseException:
        if (touched := _touched(partitions, replies)) and (write := undo(touched)):
            runtime.backlog.defer(write)
        raise
    engine.announce(caller, partition, reply.crossings)
    if (touched := _touched(partitions, replies)) and (write := undo(touched)):
        yield from runtime.booker.book(write)
    if isinstance(reply, Closed):
        raise TurnClosed("the ledger no longer has this turn waiting: it has ended, or was resumed elsewhere")
    later = partitions[len(replies) + 1 :]  # those before it had room
    answers = [answer_of(partition, reply.readings)]
    answers += yield from _read_others(engine, caller, operation, request, later)
    raise refusal(engine.policy, answers, reply.busy)


def _narrowed(request: Any, replies: list[Admitted], is_last: bool) -> Any:
    """A slot may grant no more output than the one before it. Only the last is told the prompt's estimate,
    because a replica that dies between two slots must not be billed."""
    request = dict(request)
    if not is_last and "serial" not in request:
        request.pop("spend", None)
    if replies and replies[-1].cap:
        request["output"] = {**request["output"], "most": replies[-1].cap}
    return request


def _touched(partitions: list[Partition], replies: list[Admitted]) -> list[Partition]:
    return [each.afresh() for index, each in enumerate(partitions) if index < len(replies) or each.in_doubt]


def _admission(
    engine: Engine, caller: Caller, partitions: list[Partition], replies: list[Admitted], has_spend: bool
) -> Admission:
    left, unknown = None, False
    for partition, reply in zip(partitions, replies, strict=True):
        if reply.crossings:
            engine.announce(caller, partition, reply.crossings)
        if reply.left is not None and (left is None or reply.left < left):
            left = reply.left
        unknown |= reply.is_lower_bound
    first, last = replies[0], replies[-1]
    return Admission(
        first.began, left, unknown, last.cap, first.cap != last.cap, has_spend and first is not last
    )


def _read_others(
    engine: Engine, caller: Caller, operation: Operation[Any, Decision], request: Any, later: list[Partition]
) -> Steps[list[Answer]]:
    """Reads the slots that were not asked: the wait must be true of every window."""
    answers = []
    for partition in later:
        try:
            reply = yield from engine.ledger.run(operation, partition, request | {"refused": True})
        except LedgerUnavailable:
            break  # the refusal stands, whatever that slot would say
        if isinstance(reply, Refused):
            engine.announce(caller, partition, reply.crossings)
            answers.append(answer_of(partition, reply.readings))
    return answers
