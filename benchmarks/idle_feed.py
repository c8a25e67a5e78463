"""What a consumer of the feed costs when there is nothing to read."""

import tempfile
import time
from collections.abc import Iterator, Sequence

from benchmarks.speed import cpu_of
from redislimits import Limiter, Total
from tests.servers import Cluster, Server


def _look(url: str, servers: Sequence[Server], users: int, looks: int) -> str:
    with Limiter(url, [Total(usd=10)], namespace="idle", feed_for="1h", timeout=30) as limiter:
        for user in range(users):
            limiter.charge(usd=1, user=user)
        while events := limiter.events("benchmark"):
            events.ack()
        redis, client = sum(map(cpu_of, servers)), time.process_time()
        for _ in range(looks):
            assert not limiter.events("benchmark")
        client, redis = time.process_time() - client, sum(map(cpu_of, servers)) - redis
    return f"{client / looks * 1000:.1f} ms, {redis / looks * 1000:.1f} ms"


def rows(server: Server, scale: float) -> Iterator[tuple[str, str, str]]:
    users = max(2, int(1000 * scale))
    one = _look(server.url, [server], users, max(1, int(500 * scale)))
    yield "An idle consumer's look at the feed: CPU of the client, and of Redis", one, ""
    with tempfile.TemporaryDirectory() as directory, Cluster(directory) as cluster:
        every_slot = _look(cluster.url, cluster.nodes, users, max(1, int(10 * scale)))
    yield f"The same on Cluster, after {users:,} users, over all its shards", every_slot, ""
