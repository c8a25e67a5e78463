"""Logic is written once, as generators that yield the I/O they need. A wire carries the steps out."""

import os
import weakref
from collections.abc import Awaitable, Generator
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")


class Call:
    """One command. It is safe to send again, since every write carries an id."""

    __slots__ = ("command", "force", "frame", "key", "node", "patience", "sent")

    def __init__(
        self, command: tuple[Any, ...], key: str | None, patience: float, force: bool = False
    ) -> None:
        self.command = command
        self.frame: bytes | None = None  # the command as it goes over the socket, if that is known
        self.key = key  # picks the cluster node
        self.node: str | None = None  # or names it
        self.patience = patience  # seconds left; waiting for a free connection uses none
        self.force = force  # try even a server that is known to hang
        self.sent = 0  # how often it may have reached the server with no answer coming back


# A float is a pause, in seconds. An awaitable comes from one of the application's callbacks.
Steps: TypeAlias = Generator[Call | float | Awaitable[Any], Any, T]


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
