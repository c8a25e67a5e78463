"""The accounts of one sending of calls to one node: what may have landed, and how the node is doing."""

from collections.abc import Iterator
from time import monotonic
from typing import Any

import redis

from redislimits.ledger.steps import Call
from redislimits.ledger.wire import Wire

_CHUNK = 256 * 1024  # bytes written under one timeout
_TIMEOUTS = (TimeoutError, redis.TimeoutError)
_TURNED_DOWN = (redis.ResponseError, redis.exceptions.ClusterError)  # the latter after too many redirects
# What a client that retries by itself may hear after a try that ran, from a server that changed roles.
_ROLE_CHANGES = (redis.ReadOnlyError, redis.exceptions.ClusterError)
# When one call fails, cluster and Sentinel clients may close or forget what other calls are using.
_CLOSED_UNDERFOOT = (AttributeError, LookupError, ValueError)


class Attempt:
    """A wire calls `begin`, sends, appends each reply or error reply to `outcomes`, and calls `end`."""

    __slots__ = ("_sent", "_wire", "calls", "node", "outcomes", "over", "patience", "started")

    def __init__(self, wire: Wire, node: str, calls: list[Call]) -> None:
        self._wire, self.node, self.calls = wire, node, calls
        self.patience = calls[0].patience
        self.outcomes: list[Any] = []
        self.over = False
        self._sent = 0  # how many of the calls

    def begin(self) -> bool:
        """False if the node is known to hang. The attempt is then over."""
        health = self._wire.health
        if health.failing and not any(call.force for call in self.calls) and not health.admits(self.node):
            self.outcomes = [Hanging("it did not answer the last calls")] * len(self.calls)
            return False
        self.started = monotonic()
        return True

    def commands(self) -> Iterator[tuple[Any, ...]]:
        """Each counts as sent from when it is taken."""
        for call in self.calls:
            self._take(call)
            yield call.command

    def _take(self, call: Call) -> None:
        if self.over:  # its caller gave up, and has been told whether it may have landed
            raise TimeoutError
        call.has_left = True
        call.sent += 1
        self._sent += 1

    def chunks(self, connection: Any) -> Iterator[list[bytes]]:
        """The calls as they go over the socket. Each counts as sent from when it is taken."""
        frames, size = [], 0
        for call in self.calls:
            # The application's client may have an encoding of its own.
            frame = (self._wire.url and call.frame) or b"".join(connection.pack_command(*call.command))
            self._take(call)
            frames.append(frame)
            size += len(frame)
            if size >= _CHUNK or self._sent == len(self.calls):
                yield [b"".join(frames)]
                frames, size = [], 0

    def end(self, error: BaseException | None = None) -> bool:
        """`error` cut it short, and is the outcome of the rest. Returns whether its connection is usable."""
        wire, usable = self._wire, error is None
        for call, outcome in zip(self.calls, self.outcomes, strict=False):
            call.sent -= 1
            # READONLY comes from a primary that was demoted: only a new connection can find its successor.
            if type(outcome) is redis.ReadOnlyError:
                usable = False
        if error is not None:
            self._cut_short(error)
        elif wire.health.failing:
            wire.health.answered(self.node)
        return usable

    def _cut_short(self, error: BaseException) -> None:
        wire, heard, seconds = self._wire, len(self.outcomes), monotonic() - self.started
        self.over, turned_down = True, isinstance(error, _TURNED_DOWN)
        if pool_is_full(error) or (turned_down and not isinstance(error, _ROLE_CHANGES)):
            for call in self.calls[heard : self._sent]:
                call.sent -= 1
        else:
            for call in self.calls[heard:]:
                call.wasted += seconds
        if turned_down:
            wire.health.answered(self.node)
        elif isinstance(error, Exception) and not pool_is_full(error):  # a cancellation says nothing of it
            wire.health.failed(self.node, seconds, isinstance(error, _TIMEOUTS))
        raced = isinstance(error, _CLOSED_UNDERFOOT) or (wire.clustered and isinstance(error, RuntimeError))
        if raced and not wire.url and not wire.embedded:
            error = redis.ConnectionError(f"{type(error).__name__} in the client: {error}")
        # A new list, since work that was given up on may yet append to the old one.
        self.outcomes = self.outcomes[:heard] + [error] * (len(self.calls) - heard)

    def run_in_process(self) -> None:
        """For a blocking fakeredis, which has no round trips to save."""
        for command in self.commands():
            try:
                self.outcomes.append(self._wire.client.execute_command(*command))
            except redis.ResponseError as error:
                self.outcomes.append(error)


class Hanging(Exception):
    """The call was not sent, because the last ones hung."""


def pool_is_full(error: BaseException) -> bool:
    """redis-py reports this as a connection error, and its blocking pools only in words."""
    return isinstance(error, redis.ConnectionError) and (
        isinstance(error, redis.exceptions.MaxConnectionsError)
        or str(error).startswith(("Too many connections", "No connection available"))
    )
