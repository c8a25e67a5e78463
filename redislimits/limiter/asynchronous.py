"""The asyncio face. Background work runs as tasks, which exist only while there is some."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import AsyncIterable, Callable
from functools import partial
from typing import Any, Self

from redislimits.ledger.steps import Steps, T
from redislimits.ledger.wire_async import AsyncWire
from redislimits.limiter import admin
from redislimits.limiter.admin import JournalEntry, Limits, UserSettings
from redislimits.limiter.base import BaseLimiter
from redislimits.limiter.events import ThresholdEvent
from redislimits.limiter.stream import AsyncStream, Chunk
from redislimits.limiter.turn import BaseTurn
from redislimits.policy.amounts import Money
from redislimits.policy.readings import Spending
from redislimits.policy.who import Id, Scopes

log = logging.getLogger("redislimits")


class AsyncTurn(BaseTurn):
    """`Turn`, awaited. Settling finishes even if the task is cancelled meanwhile."""

    _wire: AsyncWire
    _streams: tuple[AsyncStream[Any], ...] = ()

    def stream(
        self,
        chunks: AsyncIterable[Chunk],
        *,
        model: str | None = None,
        provider: str | None = None,
        prompt: object = None,
        kind: str = "reply",
    ) -> AsyncStream[Chunk]:
        stream = self._meter(partial(AsyncStream, chunks), model, provider, prompt, kind)
        self._streams += (stream,)
        return stream

    async def checkpoint(self) -> None:
        await self._wire.run(self._checkpoint())

    async def settle(self) -> Spending | None:
        return await self._finish(self._settle())

    async def cancel(self) -> Spending | None:
        return await self._finish(self._settle(cancel=True))

    async def _finish(self, steps: Steps[T]) -> T:
        try:
            return await self._wire.run(steps, shield=True)
        finally:
            streams, self._streams = self._streams, ()
            for stream in streams:
                with contextlib.suppress(Exception):  # another task may still be reading it
                    await stream.aclose()

    async def __aenter__(self) -> Self:
        await self._wire.run(self._admit())
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._finish(self._settle(failed=kind is not None, quiet=True))


async def _tell(callback: Callable[[ThresholdEvent], Any], event: ThresholdEvent) -> None:
    try:
        # A plain function may block, so it gets a thread.
        result = (
            callback(event)
            if inspect.iscoroutinefunction(callback)
            else await asyncio.to_thread(callback, event)
        )
        if inspect.isawaitable(result):
            await result
    except Exception:
        log.exception("on_threshold failed for %r", event)


class AsyncLimiter(BaseLimiter[AsyncTurn]):
    """`Limiter`, awaited. One instance serves all tasks of an event loop. Callbacks may be coroutines."""

    _task: "asyncio.Task[None] | None" = None
    _turn_class = AsyncTurn

    async def begin(
        self,
        user: Id | None = None,
        chat: Id | None = None,
        *,
        scopes: Scopes | None = None,
        model: str | None = None,
        provider: str | None = None,
        prompt: object = None,
        reserve_usd: Money = 0,
        reserve_tokens: int = 0,
        message: bool = True,
        check: bool = True,
    ) -> AsyncTurn:
        turn = self.turn(
            user, chat, scopes=scopes, model=model, provider=provider, prompt=prompt,
            reserve_usd=reserve_usd, reserve_tokens=reserve_tokens, message=message, check=check,
        )  # fmt: skip
        return await turn.__aenter__()

    async def charge(
        self,
        usage: object = None,
        *,
        user: Id | None = None,
        chat: Id | None = None,
        scopes: Scopes | None = None,
        model: str | None = None,
        provider: str | None = None,
        usd: Money | None = None,
        kind: str = "reply",
        id: Id | None = None,
    ) -> Spending | None:
        steps = self._charge(usage, user, chat, scopes, model, provider, usd, kind, id)
        return await self._wire.run(steps, shield=True)

    async def spending(
        self, user: Id | None = None, chat: Id | None = None, *, scopes: Scopes | None = None
    ) -> Spending:
        return await self._wire.run(self._desk.spending(user, chat, scopes))

    async def set_user_settings(
        self, user: Id | None, *, limits: Limits | None = None, blocked: bool | None = None
    ) -> UserSettings:
        return await self._wire.run(admin.user_settings(self._desk, user, limits, blocked))

    async def get_user_settings(self, user: Id | None) -> UserSettings:
        return await self._wire.run(admin.user_settings(self._desk, user))

    async def reset_window(
        self, window_id: str, *, user: Id | None = None, chat: Id | None = None, scopes: Scopes | None = None
    ) -> None:
        await self._wire.run(admin.reset_window(self._desk, window_id, user, chat, scopes))

    async def history(
        self, user: Id | None, *, chat: Id | None = None, limit: int | None = 100
    ) -> list[JournalEntry]:
        return await self._wire.run(admin.history(self._desk, user, chat, limit))

    async def flush(self) -> bool:
        return await self._wire.run(self._keeper.backlog.drain())

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        task, self._task = self._task, None
        if task and task.get_loop() is loop:
            task.cancel()
            await asyncio.wait([task])
        await self._wire.run(self._keeper.close(), shield=True)
        self._callbacks.discard(asyncio.current_task())  # a callback may be what is closing
        while pending := [each for each in self._callbacks if each.get_loop() is loop and not each.done()]:
            await asyncio.wait(pending)
        await self._wire.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def _connect(self, redis: Any, timeout: float) -> AsyncWire:
        self._wire = AsyncWire(redis, timeout)
        self._callbacks: set[asyncio.Task[None]] = set()
        return self._wire

    def _announce(self, event: ThresholdEvent) -> None:
        callback = self._desk.policy.options.on_threshold
        assert callback
        task = asyncio.create_task(_tell(callback, event))
        self._callbacks.add(task)
        task.add_done_callback(self._callbacks.discard)

    def _rouse(self, now: bool) -> None:
        loop = asyncio.get_running_loop()
        if self._task is None or self._task.done() or self._task.get_loop() is not loop:
            self._wake = asyncio.Event()
            # Its own context, so that it keeps no request's variables alive.
            self._task = loop.create_task(
                self._keep(), name="redislimits-keeper", context=contextvars.Context()
            )
        elif now:
            self._wake.set()

    async def _keep(self) -> None:
        while True:
            pause = await self._wire.run(self._keeper.round())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()
            self._wake.clear()
            if not self._keeper.has_work:
                return
