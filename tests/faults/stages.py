"""Three deployments, and the faults that each suffers. A fault returns once it has been lifted."""

import contextlib
import time

from tests.faults.fleet import FACES
from tests.faults.proxy import Proxy
from tests.servers import Cluster, Sentinel, Server

DURABLE = {"appendonly": "yes", "appendfsync": "always"}


class Stage(contextlib.ExitStack):
    atomic = True  # whether a turn's scopes are booked by one script

    def __init__(self, dice):
        super().__init__()
        self.dice = dice
        self.failovers = []  # (name, from when writes may be lost, until when)

    def linger(self):
        """Around the replicas' timeout, so that some calls outlast a fault and others give up."""
        time.sleep(self.dice.uniform(0.2, 1.3))

    def flush_scripts(self, fleet):
        for server in self.servers():
            server.client.script_flush()

    def freeze_redis(self, fleet):
        with self.dice.choice(self.servers()).frozen():
            self.linger()

    def restart_redis(self, fleet):
        server = self.dice.choice(self.servers())
        server.stop()
        self.linger()
        server.start()

    def kill_replica(self, fleet):
        fleet.kill(self.dice.choice(FACES))


class Single(Stage):
    name = "One server"
    faults = (
        "drop_replies",
        "flush_scripts",
        "freeze_redis",
        "restart_redis",
        "kill_replica",
        "kill_replica_in_outage",
    )

    def start(self, directory):
        self.server = self.enter_context(Server(directory, **DURABLE))
        self.proxy = self.enter_context(Proxy(self.server.port))
        self.target = self.proxy.url

    def servers(self):
        return [self.server]

    def url(self):
        return self.server.url

    def drop_replies(self, fleet):
        goal = self.proxy.replies_lost + (count := self.dice.randint(5, 50))
        self.proxy.lose_replies(count)
        fleet.wait_for(lambda: self.proxy.replies_lost >= goal)

    def kill_replica_in_outage(self, fleet):
        self.proxy.mode = "refuse"
        self.linger()
        self.kill_replica(fleet)
        self.proxy.mode = "pass"


class Watched(Stage):
    name = "Sentinel"
    faults = ("fail_over", "fail_over_lagging", "flush_scripts", "freeze_redis")

    def start(self, directory):
        self.sentinel = self.enter_context(Sentinel(directory))
        self.target = {"sentinel": self.sentinel.address, "service": Sentinel.SERVICE}

    def servers(self):
        return [self.sentinel.primary]

    def url(self):
        return self.sentinel.primary.url

    def fail_over(self, fleet, lag=0.0):
        safe = time.monotonic()
        self.sentinel.replicate()
        if lag:
            self.sentinel.cut_replication()
            time.sleep(lag)
        self.sentinel.primary.stop()
        self.failovers.append(("fail_over_lagging" if lag else "fail_over", safe, time.monotonic()))
        self.sentinel.fail_over()

    def fail_over_lagging(self, fleet):
        self.fail_over(fleet, lag=0.2)


class Sharded(Stage):
    name = "Cluster"
    faults = ("reshard", "flush_scripts", "freeze_redis", "restart_redis", "kill_replica")
    atomic = False

    def start(self, directory):
        self.cluster = self.enter_context(Cluster(directory, **DURABLE))
        self.target = self.cluster.url

    def servers(self):
        return self.cluster.nodes

    def url(self):
        return self.cluster.url

    def reshard(self, fleet):
        """The slots in use just now: a user's, an org's, and the service's, which every turn needs."""
        for tag in "user:free{tenth}.0", "org:capped{org}", "service":
            fleet.follow()
            with self.cluster.moving("{" + tag.format(org=fleet.org, tenth=fleet.org // 10) + "}"):
                time.sleep(self.dice.uniform(0, 0.6))


STAGES = (Single, Watched, Sharded)
