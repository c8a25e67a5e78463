"""Logic is written once, as generators that yield the I/O they need. A wire carries the steps out."""

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")


class Call:
    """One command. It is safe to send again, since every write carries an id."""

    __slots__ = (
        "command",
        "force",
        "frame",
        "has_left",
        "key",
        "mixed",
        "node",
        "patience",
        "sent",
        "wasted",
    )

    def __init__(
        self,
        command: tuple[Any, ...],
        key: str | None,
        patience: float,
        force: bool = False,
        mixed: bool = False,
    ) -> None:
        self.command = command
        self.frame: bytes | None = None  # the command as it goes over the socket, if that is known
        self.key = key  # picks the cluster node
        self.node: str | None = None  # or names it
        self.patience = patience  # seconds for each wait on Redis; waiting for a free connection uses none
        self.force = force  # try even a server that is known to hang
        self.mixed = mixed  # its keys have several hash tags
        self.has_left = False  # at least once, answered or not
        self.sent = 0  # how often it may have reached the server with no answer coming back
        self.wasted = 0.0  # seconds spent on tries that got no answer


class Pipeline:
    """Calls to send together, by node. It is answered, by node, with each call's reply or exception."""

    __slots__ = ("calls",)

    def __init__(self, calls: dict[str, list[Call]]) -> None:
        self.calls = calls


class Signal:
    """Set once, to wake all who wait. It holds no lock, so it may be made before gevent patches them."""

    __slots__ = ("_is_set", "wakers")

    def __init__(self) -> None:
        self._is_set = False
        self.wakers: deque[Callable[[], object]] = deque()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        while self.wakers:
            try:
                wake = self.wakers.popleft()
            except IndexError:  # another thread set it too, and woke the last one
                return
            wake()

    def forget(self, waker: Callable[[], object]) -> None:
        if not self._is_set:
            with contextlib.suppress(ValueError, IndexError):
                self.wakers.remove(waker)


class Wait:
    """Resumes when the signal is set or the seconds have passed, with whether it is set."""

    __slots__ = ("seconds", "signal")

    def __init__(self, signal: Signal, seconds: float | None = None) -> None:
        self.signal, self.seconds = signal, seconds


# A float is a pause, in seconds. An awaitable comes from one of the application's callbacks.
Step: TypeAlias = Call | Pipeline | Wait | float | Awaitable[Any]
Steps: TypeAlias = Generator[Step, Any, T]


class _Forkable(Protocol):
    def start_afresh(self) -> None: ...


_forkables: "weakref.WeakSet[_Forkable]" = weakref.WeakSet()


def afresh_after_fork(owner: _Forkable) -> None:
    """Start now, and again in a forked child: sockets, threads and pending work are the parent's."""
    owner.start_afresh()
    _forkables.add(owner)


def _after_fork() -> None:
    for owner in list(_forkables):
        owner.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
