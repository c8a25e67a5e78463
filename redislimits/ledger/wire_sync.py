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
from redislimits.ledger.wire import Attempt, Wire, leaves_connection_usable


def _aside(work: Callable[[], T]) -> Future[T]:
    """Lets a caller give up on several round trips, or a DNS lookup, which no socket timeout covers."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run, name="redislimits-io", daemon=True).start()
    except RuntimeError:  # some Pythons start no thread at exit, which is when the backlog is flushed
        run()
    return result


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
        self._lock = threading.Lock()
        self._discovery: Future[Any] | None = None
        if self.url:
            self.client = None

    def run(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    result = self._send(step) if type(step) is Call else self._other(step)
                except BaseException as error:
                    result = error
                else:
                    step = steps.send(result)
                    continue
                step = steps.throw(result)  # outside the handler: a chained error could show a password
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
        try:
            with Attempt(self, call) as attempt:
                return self._exchange(call, attempt.started)
        finally:
            self._permits.put(None)

    def _exchange(self, call: Call, started: float) -> Any:
        if self.url and not self.clustered:
            return self._on_own_connection(call, started)
        client = self.client
        if client is None:
            client = self.client = self._discover().result(call.patience)
        call.sent += 1
        if self.url:
            reply = _aside(lambda: client.execute_command(*call.command, **self.routing(call.node)))
            return reply.result(started + call.patience - time.monotonic())
        return client.execute_command(*call.command, **self.routing(call.node))

    def _discover(self) -> Future[Any]:
        """Threads share one discovery of the cluster: one each would keep them all past the timeout."""
        with self._lock:
            if self._discovery is None or (self._discovery.done() and self._discovery.exception()):
                self._discovery = _aside(lambda: self.cluster_client(self.timeout))
            return self._discovery

    def _on_own_connection(self, call: Call, started: float) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._recipe.connection_class(**self._recipe.connection_kwargs)
            _aside(connection.connect).result(call.patience)
        call.sent += 1
        try:
            packed = [call.frame] if call.frame else connection.pack_command(*call.command)
            connection.send_packed_command(packed, False)
            left = started + call.patience - time.monotonic()
            if left < self.timeout * 0.95 and not connection.can_read(max(left, 0)):
                raise TimeoutError
            reply = connection.read_response()
        except BaseException as error:
            if leaves_connection_usable(error):
                self._idle.append(connection)
            else:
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
            client, self.client, self._discovery = self.client, None, None
            client.close()
