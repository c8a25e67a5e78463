"""What the blocking and the asyncio wire share: which Redis they talk to, and how it is doing."""

import re
from time import monotonic
from typing import Any, Self

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.connection import parse_url

from redislimits.errors import ConfigError
from redislimits.ledger.health import Health
from redislimits.ledger.steps import Call

MOST_CONNECTIONS = 64
_MOST_REDIRECTS = 4  # redis-py's 16 wait so long for a slot that is moving that its node would seem to hang

_CLUSTERS = (redis.RedisCluster, redis.asyncio.RedisCluster)
_TIMEOUTS = (TimeoutError, redis.TimeoutError)
_TURNED_DOWN = (redis.ResponseError, redis.exceptions.ClusterError)  # the latter after too many redirects
# What a client that retries by itself may hear after a try that ran, from a server that changed roles.
_ROLE_CHANGES = (redis.ReadOnlyError, redis.exceptions.ClusterError)
# When one call fails, cluster and Sentinel clients may close or forget what other calls are using.
_CLOSED_UNDERFOOT = (AttributeError, LookupError, ValueError)
_URL_HELP = "use redis://, rediss://, unix:// or memory://, and percent-encode any @ : / ? # in a password"


def _check_url(url: str) -> None:
    try:
        parts = parse_url(url)  # type: ignore[no-untyped-call]
        # A raw "/" or "#" in a password would turn the rest of it into a host or a path.
        clean = "@" not in url or url.startswith("unix") or bool(re.match(r"\w+://[^/?#]*@[^@]*$", url))
        pool = redis.ConnectionPool.from_url(url)
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, redis.RedisError):  # their messages may quote the password
        clean = False
    if not clean or not (parts.get("host") or parts.get("path")):
        raise ConfigError(f"redis is not a valid URL: {_URL_HELP}")


class Wire:
    """Talks through the application's client, or through connections of its own to a URL."""

    library: Any
    wrong_client: str

    def __init__(self, target: Any, timeout: float) -> None:
        self.timeout = timeout
        self.health = Health(timeout)
        self.url: str | None = None
        self.client: Any = None
        self.in_memory = isinstance(target, str) and target.strip() == "memory://"
        if self.in_memory:
            import fakeredis

            self.client = fakeredis.FakeRedis(server=fakeredis.FakeServer(), max_connections=MOST_CONNECTIONS)
        elif isinstance(target, str):
            self.url = target.strip()
            _check_url(self.url)
        elif isinstance(target, self.library.Redis | self.library.RedisCluster):
            self.client = target
        else:
            given = f"{type(target).__module__}.{type(target).__name__}".removeprefix("builtins.")
            raise ConfigError(f"redis must be a URL or {self.wrong_client}, got {given}")
        self.clustered = isinstance(self.client, _CLUSTERS)
        pool = getattr(self.client, "connection_pool", None)
        self.embedded = pool is not None and pool.connection_class.__module__.startswith("fakeredis")
        self.most_calls = min(getattr(pool, "max_connections", MOST_CONNECTIONS), MOST_CONNECTIONS)

    def pool(self, socket_timeout: float | None) -> Any:
        """Only a recipe for connections: redis-py's pools cost more per call than our scripts."""
        timeouts = {"socket_timeout": socket_timeout, "socket_connect_timeout": socket_timeout}
        pool = self.library.ConnectionPool.from_url(self.url, protocol=2)
        pool.connection_kwargs.update(timeouts)  # `timeout` outranks those in the URL
        return pool

    def cluster_client(self, socket_timeout: float) -> Any:
        client = self.library.RedisCluster.from_url(
            self.url,
            protocol=2,
            socket_timeout=socket_timeout,
            socket_connect_timeout=socket_timeout,
            require_full_coverage=False,
            retry=self.library.retry.Retry(NoBackoff(), 0),
        )
        client.RedisClusterRequestTTL = _MOST_REDIRECTS
        return client

    def node_for(self, key: str | None) -> str:
        if self.clustered and self.client is not None and key:
            try:
                return str(self.client.get_node_from_key(key).name)
            except (redis.exceptions.RedisClusterException, KeyError):
                pass  # the client has not learned the slots yet
        return ""

    def routing(self, node: str | None) -> dict[str, Any]:
        return {"target_nodes": self.client.get_node(node_name=node)} if node else {}

    def describe(self, error: BaseException) -> str:
        """An error's text, with no password in it."""
        text = f"{type(error).__name__}: {error}" if str(error) else "no answer in time"
        settings = parse_url(self.url) if self.url else self.client.get_connection_kwargs()  # type: ignore[no-untyped-call]
        password = settings.get("password")
        if isinstance(password, bytes):
            password = password.decode(errors="replace")
        return text.replace(password, "***") if password else text


class Attempt:
    """Brackets one sending of a call, to keep its accounts and the server's."""

    __slots__ = ("_call", "_sent", "_wire", "started")

    def __init__(self, wire: Wire, call: Call) -> None:
        self._wire, self._call, self._sent = wire, call, call.sent

    def __enter__(self) -> Self:
        if self._wire.health.failing and not self._call.force:
            self._wire.health.admit(self._wire.node_for(self._call.key))
        self.started = monotonic()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        wire, call = self._wire, self._call
        if error is None:
            call.sent = self._sent
            if wire.health.failing:
                wire.health.answered(wire.node_for(call.key))
        elif pool_is_full(error):
            call.sent = self._sent
        else:
            self._failed(error, monotonic() - self.started)

    def _failed(self, error: BaseException, seconds: float) -> None:
        wire, call = self._wire, self._call
        call.patience -= seconds
        if isinstance(error, _TURNED_DOWN):
            if wire.url or not isinstance(error, _ROLE_CHANGES):
                call.sent = self._sent
            wire.health.answered(wire.node_for(call.key))
        elif isinstance(error, Exception):  # a cancellation says nothing about the server
            wire.health.failed(wire.node_for(call.key), seconds, isinstance(error, _TIMEOUTS))
        raced = isinstance(error, _CLOSED_UNDERFOOT) or (wire.clustered and isinstance(error, RuntimeError))
        if raced and wire.client is not None and not wire.embedded:
            raise redis.ConnectionError(f"{type(error).__name__} in the client: {error}")


def pool_is_full(error: BaseException) -> bool:
    """redis-py reports this as a connection error, and its blocking pools only in words."""
    return isinstance(error, redis.ConnectionError) and (
        isinstance(error, redis.exceptions.MaxConnectionsError)
        or str(error).startswith(("Too many connections", "No connection available"))
    )


def leaves_connection_usable(error: BaseException) -> bool:
    """READONLY comes from a primary that was demoted: only a new connection can find its successor."""
    return isinstance(error, redis.ResponseError) and not isinstance(error, redis.ReadOnlyError)
