"""Calls `on_threshold` in the background, so that no turn waits for it."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from redislimits.ledger.steps import afresh_after_fork
from redislimits.limiter.thresholds import ThresholdEvent

log = logging.getLogger("redislimits")

Callback = Callable[[ThresholdEvent], Any]

_in_callback = ContextVar("redislimits_callback", default=False)


class ThreadCallbacks:
    def __init__(self) -> None:
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None

    def announce(self, callback: Callback, event: ThresholdEvent) -> None:
        with self._lock:
            self._pool = self._pool or ThreadPoolExecutor(1, "redislimits-thresholds")
            try:
                self._pool.submit(self._tell, callback, event)
                return
            except RuntimeError:  # the process is exiting
                pass
        self._tell(callback, event)

    def _tell(self, callback: Callback, event: ThresholdEvent) -> None:
        token = _in_callback.set(True)
        try:
            if inspect.iscoroutine(result := callback(event)):
                result.close()
                raise TypeError("on_threshold is a coroutine function, which only AsyncLimiter can await")
        except Exception:
            log.exception("on_threshold failed for %r", event)
        finally:
            _in_callback.reset(token)

    def finish(self) -> None:
        if not _in_callback.get():  # a callback may be what is closing
            pool, self._pool = self._pool, None
            if pool:
                pool.shutdown()


class TaskCallbacks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def announce(self, callback: Callback, event: ThresholdEvent) -> None:
        task = asyncio.create_task(self._tell(callback, event))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _tell(self, callback: Callback, event: ThresholdEvent) -> None:
        _in_callback.set(True)
        try:
            # A plain function may block, so it gets a thread.
            is_plain = not inspect.iscoroutinefunction(callback)
            result = await asyncio.to_thread(callback, event) if is_plain else callback(event)
            if inspect.isawaitable(result):
                await result
        except Exception:
            log.exception("on_threshold failed for %r", event)

    async def finish(self) -> None:
        loop = asyncio.get_running_loop()
        while not _in_callback.get() and (  # a callback may be what is closing
            pending := [task for task in self._tasks if task.get_loop() is loop and not task.done()]
        ):
            await asyncio.wait(pending)
