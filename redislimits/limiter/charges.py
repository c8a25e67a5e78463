"""Turns spend into the write that books it."""

import contextlib
from collections.abc import Collection
from datetime import datetime

from redislimits.ledger import calls, keys
from redislimits.ledger.calls import Book, Booked, Operation
from redislimits.ledger.ledger import new_id
from redislimits.ledger.steps import Steps
from redislimits.limiter.callers import Caller
from redislimits.limiter.engine import Engine
from redislimits.limiter.runtime import Runtime
from redislimits.limiter.spend import Spend
from redislimits.limiter.writes import Write
from redislimits.policy.amounts import from_micro
from redislimits.policy.calendar import to_instant
from redislimits.policy.readings import Spending
from redislimits.policy.who import Id, identifier

_CLOCKS_DIFFER = 5000  # ms by which the caller's "now" may be ahead of Redis's


def write_of(
    engine: Engine,
    caller: Caller,
    operation: Operation[Book, Booked],
    request: Book,
    spend: Spend,
    named: Collection[str] = (),
    held_in: Collection[str] = (),
) -> Write:
    """Of the windows for some models, a turn has `named` some, and may have a hold in those of `held_in`."""
    request["spend"] = spend.entries()
    if not engine.model_windows.all:
        return Write(engine, caller, operation, request)
    involved = spend.windows.union(named)
    for_models = involved.union(held_in) if request.get("quiet") else engine.model_windows.all
    request["shares"] = {
        window: {"spend": spend.entries(window), "message": "message" in request and window in involved}
        for window in for_models
    }
    return Write(engine, caller, operation, request, for_models)


def charge(
    runtime: Runtime, caller: Caller, spend: Spend, charge_id: Id | None, at: datetime | None
) -> Steps[Spending | None]:
    engine, request = runtime.engine, caller.request(new_id())
    if charge_id is not None:
        usd, tokens = spend.totals()
        request["label"] = identifier(charge_id, "id")
        request["receipt"] = keys.charge_receipt(caller.subjects["user"], request["label"])
        request["amount"] = f"${from_micro(usd)} and {tokens} tokens"
    if at is not None:
        request["at"] = to_instant(at, "at")
        if not 0 <= request["at"] <= engine.ledger.now() + _CLOCKS_DIFFER:
            raise ValueError(
                f"at must be in the past and after 1970, got {at}: leave it out for spend of now"
            )
    if not engine.policy.keeps_books:
        return Spending(engine.policy, ())
    with contextlib.suppress(Exception):  # it is logged, and spend is booked all the same
        yield from engine.look_up_ceilings(caller)
    write = write_of(engine, caller, calls.CHARGE if at is None else calls.BACKFILL, request, spend)
    is_booked = yield from runtime.booker.book(write)
    return Spending(engine.policy, write.answers, spend.windows) if is_booked and write.answers else None
