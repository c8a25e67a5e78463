"""What the blocking and the asyncio wire share: which Redis they talk to, and how it is doing."""

from collections import defaultdict
from time import monotonic
from typing import Any

import redis
import redis.asyncio

from redislimits.errors import ConfigError
from redislimits.ledger.address import Address
from redislimits.ledger.health import Health
from redislimits.ledger.slots import SEED, Slots
from redislimits.ledger.steps import Signal

MOST_CONNECTIONS = 64
_CLUSTERS = (redis.RedisCluster, redis.asyncio.RedisCluster)


class Link:
    """A connection, the wire's own or borrowed. redis-py's pools cost more per call than our scripts do."""

    __slots__ = ("connection", "greeting", "lender", "since")

    def __init__(self, connection: Any, greeting: list[tuple[Any, ...]], lender: Any = None) -> None:
        self.connection = connection
        self.greeting = greeting  # the commands that it has yet to start with
        self.lender = lender  # the application's pool, which must have it back
        self.since = 0.0  # when it was last written to, or put aside


class Wire:
    """Talks through the application's client, or through connections of its own to a URL."""

    library: Any
    wrong_client: str
    address: Address  # only with a URL
    slots: Slots  # likewise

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
            self.address = Address(target, self.library)
            self.url, self.slots = self.address.url, Slots(self.address.host)
        elif isinstance(target, self.library.Redis | self.library.RedisCluster):
            self.client = target
        else:
            given = f"{type(target).__module__}.{type(target).__name__}".removeprefix("builtins.")
            raise ConfigError(f"redis must be a URL or {self.wrong_client}, got {given}")
        self.clustered = isinstance(self.client, _CLUSTERS)
        self.split_by_slot = self.clustered  # also behind a proxy that shards
        pool = getattr(self.client, "connection_pool", None)
        self.embedded = pool is not None and pool.connection_class.__module__.startswith("fakeredis")
        self.may_retry_unseen = not (self.url or self.embedded)  # as the application's client sees fit
        self.blocking_pool: Any = pool if isinstance(pool, self.library.BlockingConnectionPool) else None
        if self.url:
            self.most_calls = self.address.max_connections or MOST_CONNECTIONS
        else:
            self.most_calls = min(getattr(pool, "max_connections", MOST_CONNECTIONS), MOST_CONNECTIONS)
        self.is_closing = False  # a full pool is then waited for no longer than Redis is
        self.next_look = 0.0  # when the slots may be read again, on the monotonic clock
        self._idle: defaultdict[str, list[Link]] = defaultdict(list)

    def signal(self) -> Signal:
        return Signal()

    def node_for(self, key: str | None) -> str:
        if self.clustered and key:
            if self.url:
                return self.slots.owner(key)
            try:
                return str(self.client.get_node_from_key(key).name)
            except (redis.exceptions.RedisClusterException, LookupError):
                pass  # the client has not learned the slots yet
        return SEED

    def refresh_client(self) -> None:
        """Has the application's cluster client look at the slots again, and does not wait for it."""
        raise NotImplementedError

    def _routing(self, node: str) -> dict[str, Any]:
        target = node and self.client.get_node(node_name=node)
        return {"target_nodes": target} if target else {}

    def _client_node(self, node: str) -> Any:
        if routing := self._routing(node):
            return routing["target_nodes"]
        raise redis.ConnectionError("the cluster client knows no node for this slot")

    def _park(self, node: str, link: Link) -> None:
        if self.address.longest_idle:
            link.since = monotonic()
        self._idle[node].append(link)

    def _is_fresh(self, link: Link) -> bool:
        """A firewall may have forgotten an old one, and a ping would use up the timeout to find that out."""
        return not self.address.longest_idle or monotonic() - link.since < self.address.longest_idle

    def without_password(self, text: str) -> str:
        password = self.address.password if self.url else self.client.get_connection_kwargs().get("password")
        if isinstance(password, bytes):
            password = password.decode(errors="replace")
        return text.replace(password, "***") if password else text

    def describe(self, error: BaseException) -> str:
        """An error's text, with no password in it."""
        text = self.without_password(str(error))
        return f"{type(error).__name__}: {text}" if text else "no answer in time"
