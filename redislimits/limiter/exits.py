"""Books or logs the writes that still wait when a process ends."""

import atexit
import logging
import os
import sys
import weakref
from typing import Protocol

log = logging.getLogger("redislimits")


class _Limiter(Protocol):
    def _at_exit(self) -> None: ...


_limiters: "weakref.WeakSet[_Limiter]" = weakref.WeakSet()
_hooked_in = 0  # a process id


def watch(limiter: _Limiter) -> None:
    _limiters.add(limiter)


def hook_into_workers() -> None:
    """Children of multiprocessing and Celery end without `atexit`, and have hooks of their own.

    A child clears those as it starts, so this is called only once there is work that could be lost.
    """
    global _hooked_in
    if _hooked_in == os.getpid():
        return
    _hooked_in = os.getpid()
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _at_exit, exitpriority=100)  # before the queues that a log handler may use
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(_at_exit)


@atexit.register
def _at_exit(**_: object) -> None:
    for limiter in list(_limiters):
        try:
            limiter._at_exit()
        except Exception:  # its writes have been logged, and the other limiters still get their turn
            log.exception("The last try at booking, as the process ended, failed")
