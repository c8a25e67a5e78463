"""Books or logs the writes that still wait when a process ends."""

import atexit
import weakref
from typing import Protocol

from redislimits.limiter.runtime import Runtime


class _Limiter(Protocol):
    _runtime: Runtime

    def _last_try(self) -> None: ...


_limiters: "weakref.WeakSet[_Limiter]" = weakref.WeakSet()


def watch(limiter: _Limiter) -> None:
    _limiters.add(limiter)


@atexit.register
def _at_exit() -> None:
    for limiter in list(_limiters):
        if limiter._runtime.backlog.waiting:
            limiter._last_try()
            limiter._runtime.backlog.abandon("the process ended before it could be booked")
