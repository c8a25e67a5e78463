"""Combines calls that are waiting for the same keys' shard into one script.

A call that finds none of its kind in flight goes at once. The ones that come meanwhile form a batch, which
the first of them sends when one in flight returns, when it is full, or after a moment at most.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from redislimits.ledger.steps import Signal, Steps, Wait, afresh_after_fork

Member = TypeVar("Member")

_LONGEST_LINGER = 0.01  # seconds, so that a call that hangs holds up no other


class _Batch(Generic[Member]):
    __slots__ = ("done", "go", "has_left", "members")

    def __init__(self, leader: Member) -> None:
        self.members = [leader]
        self.go, self.done = Signal(), Signal()
        self.has_left = False


class _Lane(Generic[Member]):
    __slots__ = ("forming", "leaders")

    def __init__(self) -> None:
        self.leaders = 0  # who have a call or a batch in flight, or are about to
        self.forming: _Batch[Member] | None = None


class Batcher(Generic[Member]):
    def __init__(self, send: Callable[[list[Member]], Steps[None]], timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._linger = min(_LONGEST_LINGER, timeout / 10)
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._lanes: dict[Hashable, _Lane[Member]] = {}
        self._lock = threading.Lock()  # never held over a step

    def submit(self, name: Hashable, member: Member, most: int) -> Steps[None]:
        """Ends when `member` has been sent and answered, or else when whoever was to send it has given up."""
        with self._lock:
            lane = self._lanes.get(name) or self._lanes.setdefault(name, _Lane())
            batch = lane.forming
            if leads := batch is None:
                if lane.leaders and most > 1:
                    batch = lane.forming = _Batch(member)
                lane.leaders += 1
            else:
                batch.members.append(member)
                if len(batch.members) >= most:
                    lane.forming = None
                    batch.go.set()
        if batch and not leads:
            return (yield from self._follow(batch, member))
        try:
            if batch:
                yield Wait(batch.go, self._linger)
                self._close(lane, batch)
            yield from self._send(batch.members if batch else [member])
        finally:
            if batch:
                self._close(lane, batch)
                batch.done.set()
            self._leave(name, lane)

    def _follow(self, batch: _Batch[Member], member: Member) -> Steps[None]:
        """A batch that has left ends within its leader's timeout, which began no later than this one's."""
        try:
            while not (yield Wait(batch.done, self._timeout)) and batch.has_left:
                pass
        finally:
            with self._lock:
                if not batch.has_left:
                    batch.members.remove(member)

    def _close(self, lane: _Lane[Member], batch: _Batch[Member]) -> None:
        with self._lock:
            batch.has_left = True
            if lane.forming is batch:
                lane.forming = None

    def _leave(self, name: Hashable, lane: _Lane[Member]) -> None:
        with self._lock:
            lane.leaders -= 1
            if lane.forming:
                lane.forming.go.set()
            elif not lane.leaders:
                self._lanes.pop(name, None)
