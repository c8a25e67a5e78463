"""Gets calls answered: retries them, follows a cluster's redirects, and sorts out their failures."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from redis import exceptions as errors

from redislimits.errors import ConfigError, LedgerUnavailable
from redislimits.ledger.attempt import Hanging, pool_is_full
from redislimits.ledger.slots import SEED
from redislimits.ledger.steps import Call, Pipeline, Steps
from redislimits.ledger.wire import Wire

_FAILURES = (errors.RedisError, errors.RedisClusterException, OSError, Hanging)
_CLUSTER_IS_BUSY = (errors.ClusterError, errors.TryAgainError)
_WORTH_RETRYING = (errors.ConnectionError, *_CLUSTER_IS_BUSY)
# Older redis-py knows these only in its cluster client, and a proxy may put ERR before them.
_CLUSTER_ERRORS: dict[str, type[Exception]] = {
    "ASK": errors.AskError,
    "CLUSTERDOWN": errors.ClusterDownError,
    "CROSSSLOT": errors.ClusterCrossSlotError,
    "MOVED": errors.MovedError,
    "TRYAGAIN": errors.TryAgainError,
}
_MOST_REDIRECTS = 5
_POOL_PAUSE, _CLUSTER_PAUSE = 0.005, 0.025
_BETWEEN_LOOKS = 0.2  # seconds between two readings of the slots


class Regroup(Exception):
    """The server turned out to be sharded, so the keys must be split by slot. Nothing was written."""


class Rejected(LedgerUnavailable):
    """Redis answered with an error. `kind` is redis-py's class for it, and `reply` its text."""

    def __init__(self, kind: type[Exception], reply: str) -> None:
        super().__init__(kind, reply)  # pickling rebuilds an exception from its args
        self.kind, self.reply = kind, reply

    def __str__(self) -> str:
        return f"Redis is unavailable ({self.kind.__name__}: {self.reply})"


class _Pending:
    """A call on its way to an outcome."""

    __slots__ = ("asking", "call", "outcome", "redirects", "retries", "sent_on_to", "since")

    def __init__(self, call: Call, outcome: Any = None) -> None:
        self.call, self.outcome = call, outcome
        self.since = monotonic()
        self.retries = self.redirects = 0
        self.sent_on_to: str | None = None  # the node that the last reply named
        self.asking = False  # its slot is on its way to that node


def send(wire: Wire, call: Call) -> Steps[Any]:
    """The reply. Raises `Regroup`, `Rejected` for an error reply, or else `LedgerUnavailable`."""
    if (call.mixed and wire.split_by_slot) or (wire.health.failing and wire.clustered):
        (outcome,) = yield from send_all(wire, [call])
    else:
        try:
            return (yield call)
        except _FAILURES as error:
            pending = _Pending(call, error)
        yield from _persevere(wire, [pending])
        outcome = pending.outcome
    if isinstance(outcome, Exception):
        raise outcome  # outside the handler, so that no chained error can show a password
    return outcome


def send_all(wire: Wire, calls: Sequence[Call]) -> Steps[list[Any]]:
    """Pipelines the calls. Each result is the reply, or the exception that `send` would raise."""
    everything = [_Pending(call) for call in calls]
    if wire.clustered and calls:
        yield from _find_nodes(wire, calls)
    yield from _try(wire, everything)
    yield from _persevere(wire, everything)
    return [each.outcome for each in everything]


def _try(wire: Wire, pending: list[_Pending]) -> Steps[None]:
    """Sends each call once."""
    calls: dict[str, list[Call]] = {}
    places: list[tuple[_Pending, str, int]] = []
    for each in pending:
        call = each.call
        if call.mixed and wire.split_by_slot:
            each.outcome = Regroup()
        elif len(pending) == 1 and not each.sent_on_to:
            try:
                each.outcome = yield call
            except Exception as error:
                each.outcome = error
        else:
            node = each.sent_on_to or call.node or wire.node_for(call.key)
            queue = calls.setdefault(node, [])
            if each.asking:
                queue.append(Call(("ASKING",), None, call.patience))
            places.append((each, node, len(queue)))
            queue.append(call)
    if calls:
        outcomes = yield Pipeline(calls)
        for each, node, place in places:
            each.outcome = outcomes[node][place]


def _persevere(wire: Wire, pending: list[_Pending]) -> Steps[None]:
    """Tries the calls that failed again, while that may help. Their errors then become ours."""
    while pending := [each for each in pending if isinstance(each.outcome, _FAILURES)]:
        recovery = _Recovery(wire)
        pending = [each for each in pending if recovery.takes(each)]
        if recovery.pause:
            yield recovery.pause
        if recovery.found_shards and not wire.url and (yield from _is_cluster(wire)):
            wire.split_by_slot = False
            for each in pending:
                each.outcome = _plain_client_of_a_cluster()
            return
        if recovery.slots_in_doubt and pending:
            yield from _look_at_slots(wire)
        yield from _try(wire, pending)


class _Recovery:
    """What has to happen before one round's failed calls are tried again."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.pause = 0.0
        self.found_shards = self.slots_in_doubt = False

    def takes(self, each: _Pending) -> bool:
        """Whether to try again. If not, the call gets its last outcome."""
        wire, call, error = self._wire, each.call, _recognised(each.outcome)
        each.sent_on_to, each.asking = None, False
        if pool_is_full(error) and not (wire.is_closing and monotonic() > each.since + call.patience):
            self.pause = max(self.pause, _POOL_PAUSE)
        elif isinstance(error, errors.AskError) and each.redirects < _MOST_REDIRECTS:
            if not (wire.url or wire.clustered):
                each.outcome = _plain_client_of_a_cluster()
                return False
            self._redirect(each, error)
        elif call.mixed and wire.split_by_slot:
            pass  # another call found the shards while this one waited
        elif call.mixed and isinstance(error, errors.ClusterCrossSlotError):
            self.found_shards = wire.split_by_slot = True
            self.slots_in_doubt |= bool(wire.url)  # a proxy that shards will refuse to list them
        elif isinstance(error, _WORTH_RETRYING) and self._has_time(each):
            each.retries += 1
            self.slots_in_doubt |= wire.clustered
            if isinstance(error, _CLUSTER_IS_BUSY):
                self.pause = _CLUSTER_PAUSE
        else:
            each.outcome = _failure(wire, error)
            return False
        return True

    def _has_time(self, each: _Pending) -> bool:
        return each.retries < (3 if self._wire.clustered else 1) and each.call.wasted < each.call.patience / 2

    def _redirect(self, each: _Pending, error: errors.AskError) -> None:
        wire = self._wire
        wire.clustered = wire.split_by_slot = True
        each.redirects += 1
        each.sent_on_to = (
            wire.slots.name(error.host, error.port) if wire.url else f"{error.host}:{error.port}"
        )
        each.asking = not isinstance(error, errors.MovedError)
        if not each.asking:
            self.slots_in_doubt |= not wire.url or wire.slots.move(error.slot_id, each.sent_on_to)


def _recognised(error: Exception) -> Exception:
    if type(error) is errors.ResponseError:
        code, _, rest = str(error).partition(" ")
        if code in _CLUSTER_ERRORS:
            return _CLUSTER_ERRORS[code](rest)
    return error


def _failure(wire: Wire, error: Exception) -> LedgerUnavailable:
    if isinstance(error, errors.ResponseError):
        return Rejected(type(error), wire.without_password(str(error)))
    return LedgerUnavailable(f"Redis is unavailable ({wire.describe(error)})")


def _plain_client_of_a_cluster() -> ConfigError:
    return ConfigError("this Redis is a cluster: pass its URL, or a RedisCluster client")


def _is_cluster(wire: Wire) -> Steps[bool]:
    """If this fails for another reason than a proxy, a cluster shows itself by its first redirect."""
    try:
        yield Call(("CLUSTER", "SLOTS"), None, wire.timeout)
    except _FAILURES:
        return False
    return True


def _find_nodes(wire: Wire, calls: Sequence[Call]) -> Steps[None]:
    """A node that fails may have been replaced, and an asyncio client knows none until it is first used."""
    if wire.health.failing and any(wire.node_for(call.key) in wire.health.failing for call in calls):
        yield from _look_at_slots(wire)
    if not wire.url and len(calls) > 1 and (key := calls[0].key) and wire.node_for(key) == SEED:
        yield from _try(wire, [_Pending(Call(("EXISTS", key), key, wire.timeout, calls[0].force))])


def _look_at_slots(wire: Wire) -> Steps[None]:
    """One caller asks at a time. The others go on with what is known."""
    if monotonic() < wire.next_look:
        return
    wire.next_look = monotonic() + wire.timeout
    try:
        if wire.url:
            call = Call(("CLUSTER", "SLOTS"), None, wire.timeout)
            call.node = wire.slots.node_to_ask(wire.health.failing)
            wire.slots.learn((yield call))
            wire.clustered = True
        else:
            wire.refresh_client()
    except _FAILURES:
        pass  # the next failure or redirect asks again
    finally:
        wire.next_look = monotonic() + _BETWEEN_LOOKS
