"""Carries out steps by blocking."""

import inspect
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import redis

from redislimits.errors import ConfigError
from redislimits.ledger.steps import Call, Steps, T, afresh_after_fork
from redislimits.ledger.wire import Attempt, Wire


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Bound work that takes several round trips, or a DNS lookup, which no socket timeout covers."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="redislimits-io", daemon=True).start()
    return result.result(max(seconds, 0))


class SyncWire(Wire):
    library = redis
    wrong_client = "a blocking redis-py client (asyncio clients go with the Async classes)"

    def __init__(self, target: Any, timeout: float) -> None:
        super().__init__(target, timeout)
        self._recipe: Any = self.url and self.pool(timeout)
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._idle: list[Any] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(self.most_calls):
            self._permits.put(None)
        if self.url:
            self.client = None

    def run(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    result = self._send(step) if type(step) is Call else self._other(step)
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _other(self, step: object) -> Any:
        if isinstance(step, float):
            return time.sleep(step)
        if inspect.iscoroutine(step):
            step.close()
        raise ConfigError("a callback is a coroutine function, which only AsyncLimiter can await")

    def _send(self, call: Call) -> Any:
        self._permits.get()
        started = time.monotonic()
        try:
            with Attempt(self, call):
                return self._exchange(call, started)
        finally:
            self._permits.put(None)

    def _exchange(self, call: Call, started: float) -> Any:
        if self.url and not self.clustered:
            return self._on_own_connection(call, started)
        if self.client is None:
            self.client = _within(call.patience, self.cluster_client)
        call.sent += 1
        if self.url:
            return _within(started + call.patience - time.monotonic(), lambda: self._through_client(call))
        return self._through_client(call)

    def _through_client(self, call: Call) -> Any:
        return self.client.execute_command(*call.command, **self.routing(call.node))

    def _on_own_connection(self, call: Call, started: float) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._recipe.connection_class(**self._recipe.connection_kwargs)
            _within(call.patience, connection.connect)
        call.sent += 1
        try:
            connection.send_packed_command(connection.pack_command(*call.command), False)
            left = started + call.patience - time.monotonic()
            if left < self.timeout * 0.95 and not connection.can_read(max(left, 0)):
                raise TimeoutError
            reply = connection.read_response()
        except redis.ResponseError:
            self._idle.append(connection)
            raise
        except BaseException:
            connection.disconnect()
            self._drop_idle()  # whatever broke this one has probably broken them too
            raise
        self._idle.append(connection)
        return reply

    def _drop_idle(self) -> None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return
            connection.disconnect()

    def close(self) -> None:
        """The application's own client stays open."""
        self._drop_idle()
        if self.url and self.client is not None:
            client, self.client = self.client, None
            client.close()
