"""Carries out steps on asyncio."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

import redis.asyncio

from redislimits.errors import ConfigError
from redislimits.ledger.attempt import Attempt
from redislimits.ledger.steps import Call, Pipeline, Step, Steps, T, Wait, afresh_after_fork
from redislimits.ledger.tasks import Errands, Watchdog, despite_cancellation, wait_for
from redislimits.ledger.wire import Link, Wire
from redislimits.ledger.wire_sync import SyncWire

_OLDEST_CLUSTER_CLIENT = (8, 2)  # older ones drop healthy connections, or never recover from an outage
_HANDSHAKE_TIMEOUTS = 8  # a connection may need this many round trips before its first reply
_SHORTEST_HANDSHAKE = 5.0

# A forked child shares its parent's selector, so finalising these would make the parent deaf to them.
_inherited: list[object] = []


class AsyncWire(Wire):
    library = redis.asyncio
    wrong_client = "a redis.asyncio client (blocking clients go with Limiter and RedisStore)"

    def __init__(self, target: Any, timeout: float) -> None:
        super().__init__(target, timeout)
        if self.clustered and redis.VERSION[:2] < _OLDEST_CLUSTER_CLIENT:
            raise ConfigError(
                f"redis.asyncio.RedisCluster is not reliable in redis-py {redis.__version__}: "
                "pass the cluster's URL, or install redis>=8.2"
            )
        self._handshake = max(_HANDSHAKE_TIMEOUTS * timeout, _SHORTEST_HANDSHAKE)
        # They hold connections of the application's pool, which must have some left for others.
        self._most_left_running = self.most_calls if self.url else (self.most_calls + 2) // 4
        self.at_loop_end: list[Callable[[], Awaitable[None]]] = []
        self._pid = os.getpid()
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(vars(self).copy())
            self._pid = os.getpid()
        self._refresh: asyncio.Task[None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._idle = defaultdict(list)
        self._permits = asyncio.Semaphore(self.most_calls)
        self._errands = Errands()

    async def _join_loop(self) -> None:
        """Connections belong to the loop that opened them."""
        self.start_afresh()
        self._loop = asyncio.get_running_loop()
        self._stay = self._until_the_loop_ends(self._loop)
        await anext(self._stay)

    async def _until_the_loop_ends(self, loop: asyncio.AbstractEventLoop) -> AsyncIterator[None]:
        """`asyncio.run` closes async generators after it has ended every task, and has no other hook."""
        try:
            yield
        finally:
            if loop is self._loop:
                for last_work in self.at_loop_end:
                    await last_work()
                await self.close()

    def run_without_loop(self, steps: Steps[None]) -> None:
        """For the end of a process, when asyncio can no longer look up a host's name."""
        if not self.url:  # the application's client went with its loop
            next(steps, None)
            return steps.close()
        blocking = SyncWire(self.url, self.timeout)
        blocking.slots, blocking.health, blocking.clustered = self.slots, self.health, self.clustered
        with contextlib.closing(blocking):
            return blocking.run(steps)

    async def run(self, steps: Steps[T], *, shield: bool = False) -> T:
        """With `shield`, a cancellation waits until the steps are done."""
        if asyncio.get_running_loop() is not self._loop:
            await self._join_loop()
        cancelled: list[asyncio.CancelledError] = []
        try:
            step = next(steps)
            while True:
                try:
                    work = self._send(step) if type(step) is Call else self._other(step)
                    if not shield:
                        result = await work
                    elif cancelled or type(step) not in (Call, Wait, Pipeline):
                        result = await despite_cancellation(work, cancelled)
                    else:
                        try:
                            result = await work
                        except asyncio.CancelledError as error:
                            cancelled.append(error)
                            continue  # these are safe to do again, which a callback is not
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

    def _other(self, step: Step) -> Awaitable[Any]:
        if isinstance(step, Wait):
            return wait_for(step.signal, step.seconds)
        if isinstance(step, Pipeline):
            return self._send_all(step)
        if isinstance(step, Call):
            return self._send(step)
        return asyncio.sleep(step) if isinstance(step, int | float) else step

    async def _send(self, call: Call) -> Any:
        async with self._permits:
            attempt = Attempt(self, call.node or self.node_for(call.key), [call])
            await self._make(attempt, lone=True)
        if isinstance(outcome := attempt.outcomes[0], BaseException):
            raise outcome
        return outcome

    async def _send_all(self, pipeline: Pipeline) -> dict[str, list[Any]]:
        attempts = [Attempt(self, node, calls) for node, calls in pipeline.calls.items()]
        async with self._permits:
            if len(attempts) == 1:
                await self._make(attempts[0])
            else:  # so that a cancellation, too, returns only when every node's accounts are settled
                await asyncio.gather(*map(self._make, attempts), return_exceptions=True)
        return {attempt.node: attempt.outcomes for attempt in attempts}

    async def _make(self, attempt: Attempt, lone: bool = False) -> None:
        if self.in_memory:
            await asyncio.sleep(0)
        if not attempt.begin():
            return
        link, watchdog = None, Watchdog(attempt.patience, self.blocking_pool and self._may_be_queueing)
        try:
            with watchdog:
                if self.url:
                    link = self._idle_link(attempt.node) or await self._new_link(attempt.node, watchdog)
                    await self._converse(attempt, link, watchdog, attempt.outcomes)
                elif self.in_memory:
                    attempt.run_in_process()
                elif lone:
                    await self._at_arms_length(self._through_client(attempt, attempt.outcomes), watchdog)
                else:
                    await self._at_arms_length(self._borrowing(attempt, watchdog, attempt.outcomes), watchdog)
        except BaseException as error:
            attempt.started = max(attempt.started, monotonic() - watchdog.seconds)
            attempt.end(error)
            if link:
                await link.connection.disconnect(nowait=True)
            if not isinstance(error, Exception):
                raise
            if self.clustered and not self.url and watchdog.expired:
                self.refresh_client()  # the node may have been replaced, and the client saw no failure
        else:
            if attempt.end() and link:
                self._park(attempt.node, link)
                return
            if link:
                await link.connection.disconnect(nowait=True)
        if link:
            await self._drop_idle(attempt.node)  # whatever broke this one has probably broken them too

    def _may_be_queueing(self) -> bool:
        return not self.is_closing and not self.blocking_pool.can_get_connection()

    async def _converse(self, attempt: Attempt, link: Link, watchdog: Watchdog, outcomes: list[Any]) -> None:
        connection = link.connection
        if link.greeting:
            await connection.send_packed_command(connection.pack_commands(link.greeting), False)
            for _ in link.greeting:
                await connection.read_response()
                watchdog.fed = True
            link.greeting = []
        for number, chunk in enumerate(attempt.chunks(connection)):
            watchdog.fed |= number > 0
            await connection.send_packed_command(chunk, False)
        for _ in attempt.calls:
            try:
                outcomes.append(await connection.read_response())
            except redis.ResponseError as error:
                outcomes.append(error)
            watchdog.fed = True

    def _idle_link(self, node: str) -> Link | None:
        idle = self._idle[node]
        return idle.pop() if idle and self._is_fresh(idle[-1]) else None

    async def _new_link(self, node: str, watchdog: Watchdog) -> Link:
        await self._drop_idle(node)  # any that are left have been idle too long
        link = Link(self.address.connection(node, self._handshake, None), self.address.greeting)
        connecting = self._errands.start(link.connection.connect())

        def keep(_: object) -> None:
            if link.connection.is_connected:
                self._park(node, link)

        try:
            await asyncio.wait([connecting])
        except asyncio.CancelledError:
            # One that opens too late serves the next call, or a slow network would never be got through.
            connecting.add_done_callback(keep)
            self._walk_away(connecting, for_good=False)
            raise
        connecting.result()
        watchdog.fed = True
        return link

    async def _at_arms_length(self, work: Coroutine[Any, Any, None], watchdog: Watchdog) -> None:
        """The application's client runs in a task of its own, since it may swallow a cancellation."""
        task = self._errands.start(work)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self._walk_away(task, for_good=not watchdog.expired)
            raise
        task.result()

    def _walk_away(self, task: asyncio.Task[Any], for_good: bool) -> None:
        """Cancelling closes the connection, so a few slow ones are left to finish their handshakes."""
        if for_good or len(self._errands.left_running) >= self._most_left_running:
            self._errands.stop(task)
        else:
            self._errands.leave(task, self._handshake)

    async def _through_client(self, attempt: Attempt, outcomes: list[Any]) -> None:
        """With the retries, redirects and tracing that the application gave it."""
        routing = self._routing(attempt.node)
        outcomes.append(await self.client.execute_command(*next(attempt.commands()), **routing))

    async def _borrowing(self, attempt: Attempt, watchdog: Watchdog, outcomes: list[Any]) -> None:
        if self.clustered:
            lender = self._client_node(attempt.node)
            connection = lender.acquire_connection()
        else:
            lender = self.client.connection_pool
            connection = await lender.get_connection()
        try:
            await connection.connect()
            if not attempt.over:
                watchdog.count_on()
                await self._converse(attempt, Link(connection, []), watchdog, outcomes)
            if any(isinstance(outcome, redis.ReadOnlyError) for outcome in outcomes):
                await connection.disconnect(nowait=True)
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        finally:
            if released := lender.release(connection):  # a cluster's node takes it back at once
                await released

    def refresh_client(self) -> None:
        if self._refresh is None or self._refresh.done():
            self._refresh = self._errands.start(self.client.nodes_manager.initialize())
            self._errands.leave(self._refresh, self._handshake)

    async def _drop_idle(self, node: str) -> None:
        idle, self._idle[node] = self._idle[node], []
        for link in idle:
            await link.connection.disconnect(nowait=True)

    async def close(self) -> None:
        """The application's own client stays open."""
        if asyncio.get_running_loop() is not self._loop:
            return
        await self._errands.close(self.timeout)
        for node in list(self._idle):
            await self._drop_idle(node)
