"""Admits a turn on every slot that it touches, or leaves no trace on any."""

from typing import Any, NamedTuple

from redislimits.errors import LedgerUnavailable
from redislimits.ledger.ledger import Reply, in_time
from redislimits.ledger.plans import Part
from redislimits.ledger.sending import Regroup
from redislimits.ledger.steps import Steps
from redislimits.limiter.backlog import Backlog, Write
from redislimits.limiter.callers import Caller
from redislimits.limiter.desk import Desk
from redislimits.policy.readings import Answer, refusal


class Admitted(NamedTuple):
    began: int
    dollars_left: int | None  # in the tightest dollar window, before this turn's hold
    cost_unknown: bool
    split: bool  # over several slots, of which only the last knows the prompt's estimate


def admit(desk: Desk, backlog: Backlog, caller: Caller, request: dict[str, Any]) -> Steps[Admitted]:
    """Raises `LimitExceeded` or `LedgerUnavailable`."""
    parts = desk.parts(caller)
    replies: list[Reply] = []
    # A replica that dies between two slots must not be billed, so only the last gets the estimate.
    unbilled = request if len(parts) == 1 else {name: request[name] for name in request if name != "spend"}
    try:
        for part in parts:
            reply = yield from desk.ledger.run("admit", part, request if part is parts[-1] else unbilled)
            replies.append(in_time(reply))
            if reply[0] == "refused":
                break
    except Regroup:
        return (yield from admit(desk, backlog, caller, request))
    except BaseException as error:
        if touched := _touched(parts, replies):
            backlog.defer(_abort(caller, touched, request), error)
        raise
    if reply[0] == "refused":
        yield from _refuse(desk, backlog, caller, unbilled, parts, replies)

    left, unknown = None, False
    for part, reply in zip(parts, replies, strict=True):
        if reply[2]:
            desk.announce(caller, part, reply)
        if reply[4] is not None and (left is None or reply[4] < left):
            left = reply[4]
        unknown |= reply[5] == 1
    return Admitted(replies[0][3], left, unknown, len(parts) > 1)


def _touched(parts: list[Part], replies: list[Reply]) -> list[Part]:
    """The parts that hold the turn, or may yet."""
    admitted = [part for part, reply in zip(parts, replies, strict=False) if reply[0] == "admitted"]
    return [part for part in parts if part.in_doubt or part in admitted]


def _abort(caller: Caller, parts: list[Part], request: dict[str, Any]) -> Write:
    abort = {"id": request["id"], "spend": [], "cancel": True, "abort": True}
    return Write(caller, [Part(part.plan, part.subjects) for part in parts], abort)


def _refuse(
    desk: Desk,
    backlog: Backlog,
    caller: Caller,
    request: dict[str, Any],
    parts: list[Part],
    replies: list[Reply],
) -> Steps[None]:
    """Undo the other slots and read them too: the wait must be true of every window."""
    refuser, refused = parts[len(replies) - 1], replies[-1]
    desk.announce(caller, refuser, refused)
    if touched := _touched(parts, replies):
        yield from backlog.land(_abort(caller, touched, request))
    answers = [Answer(refuser.plan.windows, refused[3], refused[1])]
    blocked = refused[4] == 1
    for part in parts[len(replies) :]:  # those before it had room
        try:
            reply = yield from desk.ledger.run("admit", part, request | {"refused": True})
        except LedgerUnavailable:
            break  # the refusal stands, whatever that slot would say
        if reply[0] == "refused":
            desk.announce(caller, part, reply)
            answers.append(Answer(part.plan.windows, reply[3], reply[1]))
    raise refusal(desk.policy, answers, blocked)
