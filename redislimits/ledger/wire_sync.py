"""Carries out steps by blocking."""

import contextlib
import inspect
import time
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

import redis

from redislimits.errors import ConfigError
from redislimits.ledger.attempt import Attempt
from redislimits.ledger.steps import Call, Pipeline, Steps, T, Wait, afresh_after_fork
from redislimits.ledger.threads import Permits, aside, wait_for, within
from redislimits.ledger.wire import Link, Wire


class SyncWire(Wire):
    library = redis
    wrong_client = "a blocking redis-py client (asyncio clients go with the Async classes)"

    def __init__(self, target: Any, timeout: float) -> None:
        super().__init__(target, timeout)
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self._idle = defaultdict(list)
        self._permits = Permits(self.most_calls)
        self._refresh: Future[Any] | None = None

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
        if isinstance(step, Wait):
            return wait_for(step.signal, step.seconds)
        if isinstance(step, Pipeline):
            return self._send_all(step)
        if isinstance(step, float):
            return time.sleep(step)
        if inspect.iscoroutine(step):
            step.close()
        raise ConfigError("a callback is a coroutine function, which only AsyncLimiter can await")

    def _send(self, call: Call) -> Any:
        permits = self._permits
        permits.take()
        try:
            attempt = Attempt(self, call.node or self.node_for(call.key), [call])
            if not self.url:
                self._through_client(attempt)
            elif link := self._write(attempt):
                self._read(attempt, link)
        finally:
            permits.give()
        if isinstance(outcome := attempt.outcomes[0], BaseException):
            raise outcome
        return outcome

    def _send_all(self, pipeline: Pipeline) -> dict[str, list[Any]]:
        """Every node is written to before any is read from, so that they work at the same time."""
        attempts = [Attempt(self, node, calls) for node, calls in pipeline.calls.items()]
        permits, written = self._permits, []
        permits.take()
        try:
            for attempt in attempts:
                if self.embedded:
                    self._through_client(attempt)
                elif link := self._write(attempt):
                    written.append((attempt, link))
            while written:
                self._read(*written.pop(0))
        except BaseException as error:
            for attempt, link in written:
                self._let_go(attempt.node, link, attempt.end(error))
            raise
        finally:
            permits.give()
        return {attempt.node: attempt.outcomes for attempt in attempts}

    def _through_client(self, attempt: Attempt) -> None:
        """With the retries, redirects and tracing that the application gave it."""
        if not attempt.begin():
            return
        try:
            if self.embedded:
                attempt.run_in_process()
            else:
                routing = self._routing(attempt.node)
                attempt.outcomes.append(self.client.execute_command(*next(attempt.commands()), **routing))
        except BaseException as error:
            self._failed(attempt, None, error)
        else:
            attempt.end()

    def _write(self, attempt: Attempt) -> Link | None:
        """The link on which the replies will come, or None if the attempt is over."""
        if not attempt.begin():
            return None
        link = None
        try:
            link = self._own_link(attempt) if self.url else self._borrowed_link(attempt)
            if link.greeting:
                self._greet(link)
            for chunk in attempt.chunks(link.connection):
                link.connection.send_packed_command(chunk, False)
        except BaseException as error:
            self._failed(attempt, link, error)
            return None
        link.since = time.monotonic()
        return link

    def _read(self, attempt: Attempt, link: Link) -> None:
        connection, outcomes = link.connection, attempt.outcomes
        left = link.since + attempt.patience - time.monotonic()  # other nodes may have been read first
        try:
            for _ in attempt.calls:
                socket_will_time_out = self.url and left > self.timeout * 0.95
                if not socket_will_time_out and not connection.can_read(max(left, 0)):
                    raise TimeoutError
                try:
                    outcomes.append(connection.read_response())
                except redis.ResponseError as error:
                    outcomes.append(error)
                left = attempt.patience
        except BaseException as error:
            self._failed(attempt, link, error)
        else:
            self._let_go(attempt.node, link, attempt.end())

    def _failed(self, attempt: Attempt, link: Link | None, error: BaseException) -> None:
        attempt.end(error)
        if link:
            self._let_go(attempt.node, link, False)
        if not isinstance(error, Exception):
            raise error

    def _own_link(self, attempt: Attempt) -> Link:
        node = attempt.node
        try:
            link = self._idle[node].pop()
        except IndexError:
            pass
        else:
            if self._is_fresh(link):
                return link
            self._let_go(node, link, False)

        def connect() -> Link:
            connection = self.address.connection(node, self.timeout, self.timeout)
            connection.connect()
            return Link(connection, self.address.greeting)

        # One that opens too late serves the next call, or a slow network would never be got through.
        return within(attempt.patience, connect, lambda late: self._park(node, late))

    def _greet(self, link: Link) -> None:
        link.connection.send_packed_command(link.connection.pack_commands(link.greeting), False)
        for _ in link.greeting:
            link.connection.read_response()
        link.greeting = []

    def _borrowed_link(self, attempt: Attempt) -> Link:
        node = attempt.node
        client = self.client.get_redis_connection(self._client_node(node)) if self.clustered else self.client
        pool = client.connection_pool
        if self.clustered or (self.health.failing and not self.blocking_pool):
            # The pool connects with the application's timeouts, which would hold up the other calls.
            return Link(within(attempt.patience, pool.get_connection, pool.release), [], pool)
        return Link(pool.get_connection(), [], pool)

    def _let_go(self, node: str, link: Link, usable: bool) -> None:
        if not usable:
            link.connection.disconnect()
        if link.lender:
            link.lender.release(link.connection)
        elif usable:
            self._park(node, link)
        else:
            self._drop_idle(node)  # whatever broke this one has probably broken them too

    def _drop_idle(self, node: str) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle[node].pop().connection.disconnect()

    def refresh_client(self) -> None:
        if self._refresh is None or self._refresh.done():
            self._refresh = aside(self.client.nodes_manager.initialize)

    def close(self) -> None:
        """The application's own client stays open."""
        for node in list(self._idle):
            self._drop_idle(node)
