"""Carries out steps on asyncio."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any

import redis.asyncio

from redislimits.ledger.steps import Call, Steps, T, afresh_after_fork
from redislimits.ledger.wire import Attempt, Wire

_TICKS = 8


class _Watchdog:
    """A timeout that counts in ticks, so that a stalled event loop is not taken for a hung server."""

    def __init__(self, seconds: float, timeout: asyncio.Timeout) -> None:
        self._loop, self._timeout = asyncio.get_running_loop(), timeout
        self._tick, self._left = seconds / _TICKS, _TICKS
        self.timer = self._loop.call_later(self._tick, self._count)

    def _count(self) -> None:
        self._left -= 1
        if self._left:
            self.timer = self._loop.call_later(self._tick, self._count)
        else:
            self._timeout.reschedule(0)


class AsyncWire(Wire):
    library = redis.asyncio
    wrong_client = "a redis.asyncio client (blocking clients go with Limiter and RedisStore)"

    def __init__(self, target: Any, timeout: float) -> None:
        super().__init__(target, timeout)
        self._recipe: Any = self.url and self.pool(None)
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._idle: list[Any] = []
        self._permits = asyncio.Semaphore(self.most_calls)
        if self.url:
            self.client = None

    def _join_loop(self) -> None:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:  # connections belong to the loop that opened them
            self.start_afresh()
            self._loop = loop

    async def run(self, steps: Steps[T], *, shield: bool = False) -> T:
        """With `shield`, a cancellation waits until the steps are done."""
        self._join_loop()
        cancelled: asyncio.CancelledError | None = None
        try:
            step = next(steps)
            while True:
                try:
                    work = self._carry_out(step)
                    result = await (_despite_cancellation(work) if cancelled else work)
                except asyncio.CancelledError as error:
                    if cancelled or not shield:
                        step = steps.throw(error)
                    cancelled = error  # and the same step is taken again
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as stop:
            if cancelled:
                raise cancelled from None
            return stop.value  # type: ignore[no-any-return]

    def _carry_out(self, step: Call | float | Awaitable[Any]) -> Awaitable[Any]:
        if isinstance(step, Call):
            return self._send(step)
        return asyncio.sleep(step) if isinstance(step, int | float) else step

    async def _send(self, call: Call) -> Any:
        if self.in_memory:
            await asyncio.sleep(0)
            call.sent += 1
            with Attempt(self, call):
                return self.client.execute_command(*call.command)
        async with self._permits:
            with Attempt(self, call):
                async with asyncio.timeout(None) as timeout:
                    watchdog = _Watchdog(call.patience, timeout)
                    try:
                        return await self._exchange(call)
                    finally:
                        watchdog.timer.cancel()

    async def _exchange(self, call: Call) -> Any:
        if self.url and not self.clustered:
            return await self._on_own_connection(call)
        if self.client is None:
            self.client = self.cluster_client()
        call.sent += 1
        return await self.client.execute_command(*call.command, **self.routing(call.node))

    async def _on_own_connection(self, call: Call) -> Any:
        idle = self._idle
        connection = idle.pop() if idle else self._recipe.connection_class(**self._recipe.connection_kwargs)
        try:
            if not connection.is_connected:
                await connection.connect()
            call.sent += 1
            await connection.send_packed_command(connection.pack_command(*call.command), False)
            reply = await connection.read_response()
        except redis.ResponseError:
            idle.append(connection)
            raise
        except BaseException as error:
            await connection.disconnect(nowait=True)
            if isinstance(error, redis.ConnectionError):
                await self._drop_idle()  # whatever broke this one has probably broken them too
            raise
        idle.append(connection)
        return reply

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    async def close(self) -> None:
        """The application's own client stays open."""
        self._join_loop()
        await self._drop_idle()
        if self.url and self.client is not None:
            client, self.client = self.client, None
            await client.aclose()


async def _despite_cancellation(work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work)
    while not task.done():  # some frameworks cancel again at every await
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
