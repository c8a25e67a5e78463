"""A command's way to the ledger. Only this file of the command line uses a limiter's private parts."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from redislimits import AsyncLimiter, JournalEntry, Limiter, RedisLimitsError, Spending, UserSettings
from redislimits.cli.output import Failure
from redislimits.ledger import keys
from redislimits.limiter.operator.settings import Limits
from redislimits.policy.calendar import to_datetime
from redislimits.policy.policy import Policy
from redislimits.policy.who import Scopes

AnyLimiter = Limiter | AsyncLimiter


# An application's timeout suits its own network; an operator may be much further away.
_TIMEOUT = 5.0
_SCAN_STEP = 2000


def policy_of(limiter: AnyLimiter) -> Policy:
    return limiter._engine.policy


class Session:
    """Blocking calls on the ledger of a limiter of either kind, or on `url` with its limits.

    `options` are those with which a printed command reaches the same ledger.
    """

    def __init__(self, limiter: AnyLimiter, url: str | None = None, options: tuple[str, ...] = ()) -> None:
        self.policy, self.options = policy_of(limiter), options
        self.namespace = self.policy.options.namespace
        self._wire = wire = limiter._engine.ledger.wire
        self.in_memory = url.strip() == "memory://" if url else wire.embedded
        self._target: Any = url or wire.url or ("memory://" if wire.in_memory else wire.client)
        self._face = AsyncLimiter if isinstance(limiter, AsyncLimiter) else Limiter
        self._limiters: dict[frozenset[str] | None, Any] = {}
        self._lock = threading.Lock()
        self._exits = ExitStack()
        if self._face is AsyncLimiter:
            self._start_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _start_loop(self) -> None:
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self._exits.callback(self._loop.close)
        self._exits.callback(thread.join)
        self._exits.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def _wait(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result

        async def awaited() -> Any:
            return await result

        return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()

    def _limiter(self, scopes: Collection[str] | None = None) -> Any:
        """A replica with the windows of some scopes, or of all.

        It has no `on_threshold`, so it marks no threshold, and the application still hears of each.
        """
        chosen = None if scopes is None else frozenset(scopes)
        with self._lock:
            if chosen not in self._limiters:
                options = self.policy.options
                changes: dict[str, Any] = {"on_threshold": None, "models": None}
                changes["timeout"] = max(options.timeout, _TIMEOUT)
                if chosen is not None and options.windows:
                    changes["windows"] = [window for window in options.windows if window.scope in chosen]
                if chosen is not None and not chosen & {"user", "chat"}:
                    changes["exempt"] = None  # there is no user to ask about
                self._limiters[chosen] = limiter = self._face(self._target, **dict(options) | changes)
                self._exits.callback(lambda: self._wait(limiter.close()))
            return self._limiters[chosen]

    def now(self) -> datetime:
        """The ledger's time, as of the last reading."""
        limiter = next(iter(self._limiters.values()), None) or self._limiter()
        return to_datetime(limiter._engine.ledger.now())

    def spending(self, user: str | None, chat: str | None, scopes: Scopes, only: Collection[str]) -> Spending:
        """Read the windows whose scope is in `only`."""
        try:
            spending: Spending = self._wait(self._limiter(only).spending(user, chat, scopes=scopes))
        except Exception as error:
            if isinstance(error, RedisLimitsError) or not (
                self.policy.functions or self.policy.options.exempt
            ):
                raise
            raise Failure(f"a ceiling function, budget or exempt raised {error!r}") from error
        return spending

    def settings(
        self, user: str | None, limits: Limits | None = None, blocked: bool | None = None
    ) -> UserSettings:
        """Change what is given, and read the rest."""
        settings: UserSettings = self._wait(
            self._limiter().set_user_settings(user, limits=limits, blocked=blocked)
        )
        return settings

    def reset(self, window_id: str, user: str | None, chat: str | None, scopes: Scopes) -> None:
        self._wait(self._limiter().reset_window(window_id, user=user, chat=chat, scopes=scopes))

    def history(self, user: str | None, chat: str | None, limit: int | None) -> list[JournalEntry]:
        return list(self._wait(self._limiter().history(user, chat=chat, limit=limit)))

    def running(self, user: str | None) -> int:
        """The turns that count against `max_concurrent`. Read the spending first: it frees lapsed ones."""
        return int(self.ask("HGET", keys.user(self.namespace, user) + keys.HOLDS, "running") or 0)

    def has_keys(self, user: str | None) -> bool:
        home = keys.user(self.namespace, user)
        return bool(self.ask("EXISTS", home, home + keys.JOURNAL, home + keys.SETTINGS))

    @cached_property
    def _client(self) -> Any:
        """A redis-py client, for the commands that are not the ledger's scripts."""
        if self.in_memory and isinstance(self._target, str):
            return (self._wire if self._wire.in_memory else self._limiter()._engine.ledger.wire).client
        if not isinstance(self._target, str):
            return self._wait(self._target) if hasattr(self._target, "nodes_manager") else self._target
        wire = self._limiter()._engine.ledger.wire
        recipe: dict[str, Any] = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
        recipe |= {"protocol": 2, "retry": Retry(NoBackoff(), 0)}
        client = self._exits.enter_context(redis.Redis.from_url(wire.url, **recipe))
        try:
            client.execute_command("CLUSTER SLOTS")
        except redis.ResponseError:
            return client
        cluster = redis.RedisCluster.from_url(wire.url, require_full_coverage=False, **recipe)
        self._exits.callback(cluster.close)
        return cluster

    @property
    def clustered(self) -> bool:
        return isinstance(self._client, redis.RedisCluster | redis.asyncio.RedisCluster)

    @property
    def under_sentinel(self) -> bool:
        return hasattr(getattr(self._client, "connection_pool", None), "get_master_address")

    def nodes(self, key: str | None = None) -> list[str | None]:
        """The primaries of a cluster, or the one that has `key`. A single server is None."""
        if not self.clustered:
            return [None]
        if key:
            return [self._client.get_node_from_key(key).name]
        return [node.name for node in sorted(self._client.get_primaries(), key=lambda node: node.name)]

    def ask(self, *command: object, node: str | None = None) -> Any:
        routing = {"target_nodes": self._client.get_node(node_name=node)} if node else {}
        return self._wait(self._client.execute_command(*command, **routing))

    def scan(self, pattern: str, node: str | None, advance: Callable[[int], None]) -> Iterator[list[str]]:
        """Batches of one node's matching keys, each key once. `advance` hears about how many were passed."""
        cursor, seen = 0, set[str]()
        while True:
            cursor, found = self.ask("SCAN", cursor, "MATCH", pattern, "COUNT", _SCAN_STEP, node=node)
            cursor = cursor[node] if isinstance(cursor, dict) else cursor
            names = {key.decode(errors="replace") if isinstance(key, bytes) else key for key in found} - seen
            seen |= names
            yield sorted(names)
            advance(_SCAN_STEP)
            if not cursor:
                return

    def address(self) -> dict[str, Any]:
        """Where the server is, as redis-py's connection arguments, with `tls` added."""
        if self.clustered:
            settings, node = self._client.get_connection_kwargs(), self._client.get_default_node()
            kind = settings.get("connection_class", object)
            found = {"host": node.host, "port": node.port}
        else:
            pool = self._client.connection_pool
            settings, kind, found = pool.connection_kwargs, pool.connection_class, {}
            if self.under_sentinel:
                found = dict(zip(("host", "port"), self._wait(pool.get_master_address()), strict=True))
        return {**settings, **found, "tls": bool(settings.get("ssl")) or "SSL" in kind.__name__}

    def server(self) -> str:
        if self.in_memory:
            return "memory://"
        at = self.address()
        place = at.get("path") or f"{at.get('host', 'localhost')}:{at.get('port', 6379)}"
        return f"{place}/{at['db']}" if at.get("db") else place

    def where(self) -> str:
        """Shown with results, since REDIS_URL or another file may have led to the wrong ledger."""
        return f"namespace {self.namespace} at {self.server()}"
