"""Carries out steps on asyncio."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable
from time import monotonic
from typing import Any

import redis.asyncio

from redislimits.ledger.steps import Call, Steps, T, afresh_after_fork
from redislimits.ledger.wire import Attempt, Wire, leaves_connection_usable

_TICKS = 8
_SHORTEST_SOCKET_TIMEOUT = 5.0

# A forked child shares its parent's selector, so finalising these would make the parent deaf to them.
_inherited: list[object] = []


class _Watchdog:
    """A timeout that counts in ticks, so that a stalled event loop is not taken for a hung server."""

    def __init__(self, seconds: float, timeout: asyncio.Timeout, blocking_pool: Any) -> None:
        self._loop, self._timeout, self._pool = asyncio.get_running_loop(), timeout, blocking_pool
        self._tick, self._left = seconds / _TICKS, _TICKS
        self.timer = self._loop.call_later(self._tick, self._count)

    @property
    def seconds(self) -> float:
        """The most time that can be put down to the server."""
        return (_TICKS - self._left + 1) * self._tick

    def _count(self) -> None:
        if self._pool is None or self._pool.can_get_connection():  # or the call may be in its queue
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
        pool = getattr(self.client, "connection_pool", None)
        self._blocking_pool = pool if isinstance(pool, redis.asyncio.BlockingConnectionPool) else None
        self._pid = os.getpid()
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(vars(self).copy())
            self._pid = os.getpid()
        self._refresh: asyncio.Task[None] | None = None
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
        cancelled: list[asyncio.CancelledError] = []
        try:
            step = next(steps)
            while True:
                try:
                    if type(step) is Call and not cancelled:
                        try:
                            result = await self._send(step)
                        except asyncio.CancelledError as error:
                            if not shield:
                                raise
                            cancelled.append(error)
                            continue  # a call is safe to send again, which a callback is not
                    else:
                        work = self._carry_out(step)
                        result = await (_despite_cancellation(work, cancelled) if shield else work)
                except BaseException as error:
                    result = error
                else:
                    step = steps.send(result)
                    continue
                step = steps.throw(result)  # outside the handler: a chained error could show a password
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            if cancelled:
                raise cancelled[0] from None

    def _carry_out(self, step: Call | float | Awaitable[Any]) -> Awaitable[Any]:
        if isinstance(step, Call):
            return self._send(step)
        return asyncio.sleep(step) if isinstance(step, int | float) else step

    async def _send(self, call: Call) -> Any:
        if self.in_memory:
            await asyncio.sleep(0)
            with Attempt(self, call):
                call.sent += 1
                return self.client.execute_command(*call.command)
        async with self._permits:
            with Attempt(self, call) as attempt:
                async with asyncio.timeout(None) as timeout:
                    watchdog = _Watchdog(call.patience, timeout, self._blocking_pool)
                    try:
                        return await self._exchange(call)
                    except BaseException:
                        attempt.started = max(attempt.started, monotonic() - watchdog.seconds)
                        if timeout.expired():
                            await self._look_elsewhere()
                        raise
                    finally:
                        watchdog.timer.cancel()

    async def _look_elsewhere(self) -> None:
        """After a timeout: the server may have been replaced, and redis-py saw only a cancellation."""
        await self._drop_idle()
        if self.clustered and self.client is not None and (self._refresh is None or self._refresh.done()):
            self._refresh = asyncio.create_task(_refresh_slots(self.client), name="redislimits-slots")

    async def _exchange(self, call: Call) -> Any:
        if self.url and not self.clustered:
            return await self._on_own_connection(call)
        if self.client is None:
            # Well behind the watchdog, since redis-py's timeouts take a stalled loop for a hung server.
            self.client = self.cluster_client(max(2 * self.timeout, _SHORTEST_SOCKET_TIMEOUT))
        call.sent += 1
        return await self.client.execute_command(*call.command, **self.routing(call.node))

    async def _on_own_connection(self, call: Call) -> Any:
        idle = self._idle
        connection = idle.pop() if idle else self._recipe.connection_class(**self._recipe.connection_kwargs)
        try:
            if not connection.is_connected:
                await connection.connect()
            call.sent += 1
            await connection.send_packed_command(call.frame or connection.pack_command(*call.command), False)
            reply = await connection.read_response()
        except BaseException as error:
            if leaves_connection_usable(error):
                idle.append(connection)
            else:
                await connection.disconnect(nowait=True)
                if isinstance(error, Exception):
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
        if self._refresh:
            self._refresh.cancel()
            await asyncio.wait([self._refresh])
        if self.url and self.client is not None:
            client, self.client = self.client, None
            await client.aclose()


async def _refresh_slots(client: Any) -> None:
    with contextlib.suppress(Exception):  # the next timeout asks again
        await client.nodes_manager.initialize()


async def _despite_cancellation(work: Awaitable[T], cancelled: list[asyncio.CancelledError]) -> T:
    """Finish the work, and keep a cancellation that comes meanwhile for later."""
    task = asyncio.ensure_future(work)
    while not task.done():  # some frameworks cancel again at every await
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled[:] = [error]
    return task.result()
