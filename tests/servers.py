"""Real servers on loopback, started and stopped by the tests."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

BINARY = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))


def free_port():
    """Below the ephemeral range, where an outgoing connection could take it while its server restarts."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, what="a condition", seconds=20, pause=0.01):
    """Poll for something that another process or thread brings about."""
    deadline, cause = time.monotonic() + seconds, None
    while True:
        try:
            if result := condition():
                return result
        except redis.ConnectionError as error:  # a server is starting, loading or changing its role
            cause = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}") from cause
        time.sleep(pause)


class Server:
    """One server process. `settings` are lines of its configuration, with _ for -."""

    def __init__(self, directory, **settings):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "logfile": "log", **settings}
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=settings.get("requirepass"),
            decode_responses=True,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
        self.start()

    def command(self):
        options = [(f"--{name.replace('_', '-')}", str(value)) for name, value in self.settings.items()]
        return [BINARY, *(word for option in options for word in option)]

    def start(self):
        self.process = subprocess.Popen(self.command(), cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_until(self._answers, f"the server in {self.directory}", 60)

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited: see {self.directory / 'log'}")
        return self.client.ping()

    @contextlib.contextmanager
    def frozen(self):
        """The kernel still takes connections and requests, which run when the server thaws."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _replication(self):
        try:
            return self.client.info("replication")
        except redis.ConnectionError:  # Sentinel closes a server's connections as it changes its role
            return self.client.info("replication")

    def is_in_sync(self):
        return self._replication().get("master_link_status") == "up"

    def cluster_nodes(self):
        return self.client.execute_command("CLUSTER", "NODES")

    def is_primary(self):
        return self._replication()["role"] == "master"

    def catch_up_with(self, primary):
        """Returns once this standby has all that the primary had when this was called."""
        goal = primary.client.info("replication")

        def caught_up():
            state = self._replication()
            follows = state.get("master_link_status") == "up" and state["master_port"] == primary.port
            return follows and state["slave_repl_offset"] >= goal["master_repl_offset"]

        wait_until(caught_up, "the standby to catch up", 60)

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


class Cluster:
    """Three primaries, with a third of the slots each."""

    def __init__(self, directory, **settings):
        self.nodes, self.standbys = [], {}  # the latter by primary
        for number in range(3):
            bus = {"cluster_enabled": "yes", "cluster_port": free_port()}
            node = Server(Path(directory) / str(number), **bus, **settings)
            first, after = 16384 * number // 3, 16384 * (number + 1) // 3
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", first, after - 1)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            for other in self.nodes:
                bus_port = other.settings["cluster_port"]
                node.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus_port)
            self.nodes.append(node)
        wait_until(self.is_whole, "the cluster to form")
        self.url = self.nodes[0].url
        self.client = redis.RedisCluster.from_url(self.url, decode_responses=True, protocol=2)

    def add_standbys(self):
        """One for each primary. They take over only in `taking_over`, however busy the machine."""
        for node in self.nodes:
            node.settings["cluster_replica_no_failover"] = "yes"
            node.client.config_set("cluster-replica-no-failover", "yes")
            settings = {**node.settings, "cluster_port": free_port()}
            del settings["port"]
            self.standbys[node] = standby = Server(node.directory.with_suffix(".standby"), **settings)
            for other in self.nodes:
                bus_port = other.settings["cluster_port"]
                standby.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus_port)
        for node, standby in self.standbys.items():
            node_id = node.client.execute_command("CLUSTER", "MYID")
            wait_until(lambda known=node_id, standby=standby: known in standby.cluster_nodes(), seconds=60)
            standby.client.execute_command("CLUSTER", "REPLICATE", node_id)
        self.settle()

    def settle(self):
        """Waits until every standby is in sync, and every server knows every other's role and slots."""

        def view(server):
            rows = [row.replace("myself,", "").split() for row in server.cluster_nodes().splitlines()]
            return frozenset((row[0], row[2], row[3], *row[8:]) for row in rows)

        def is_settled():
            first, *others = map(view, [*self.nodes, *self.standbys.values()])
            roles = sorted(row[1].removesuffix(",nofailover") for row in first)
            agreed = all(other == first for other in others) and roles == ["master"] * 3 + ["slave"] * 3
            return agreed and self.is_whole() and all(map(Server.is_in_sync, self.standbys.values()))

        wait_until(is_settled, "the cluster to settle", 120, pause=0.1)

    def taking_over(self, primary):
        """Waits until the cluster has found by itself that this primary is gone, and has replaced it."""
        standby = self.standbys.pop(primary)
        self.nodes[self.nodes.index(primary)], self.standbys[standby] = standby, primary
        standby.client.config_set("cluster-replica-no-failover", "no")
        wait_until(standby.is_primary, "the standby to take over", 120)
        standby.client.config_set("cluster-replica-no-failover", "yes")

    def is_whole(self):
        states = (node.client.execute_command("CLUSTER INFO")["cluster_state"] for node in self.nodes)
        return all(state == "ok" for state in states)

    def slot_of(self, key):
        return redis.crc.key_slot(key.encode())

    def owner(self, key):
        """The node that serves this key now."""
        slot = self.slot_of(key)
        ranges = self.nodes[0].client.execute_command("CLUSTER", "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    @contextlib.contextmanager
    def moving(self, key):
        """Moves this key's slot to the next node. The body runs with one of the slot's keys moved."""
        slot, source = self.slot_of(key), self.owner(key)
        target = self.nodes[(self.nodes.index(source) + 1) % len(self.nodes)]
        source_id, target_id = (node.client.execute_command("CLUSTER", "MYID") for node in (source, target))

        def move(count):
            keys = source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, count)
            return keys and source.client.migrate("127.0.0.1", target.port, keys, 0, 20_000)

        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        try:
            move(1)
            yield
        finally:
            while move(100):
                pass
            for node in sorted(self.nodes, key=lambda node: node is not target):
                node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
            wait_until(self._agrees, "the nodes to agree on their epochs")

    def _agrees(self):
        """A slot that moves again before then may be claimed back by its last owner."""
        tables = (node.cluster_nodes().splitlines() for node in self.nodes)
        return len({frozenset((row.split()[0], row.split()[6]) for row in table) for table in tables}) == 1

    def stop(self):
        self.client.close()
        for node in *self.nodes, *self.standbys.values():
            node.stop()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


class _Watcher(Server):
    """A Sentinel process."""

    def command(self):
        (self.directory / "sentinel.conf").touch()  # it keeps its state there
        return [BINARY, "sentinel.conf", "--sentinel", *super().command()[1:]]


class Sentinel:
    """A primary, a standby and one Sentinel. It fails over only when asked to, however busy the machine."""

    SERVICE = "ledger"

    def __init__(self, directory, **settings):
        directory, settings = Path(directory), {"repl_diskless_sync_delay": 0, **settings}
        self.primary = Server(directory / "a", **settings)
        self.standby = Server(directory / "b", **settings)
        self.watcher = _Watcher(directory / "sentinel")
        self.address = ("127.0.0.1", self.watcher.port)
        self.standby.client.replicaof("127.0.0.1", self.primary.port)
        wait_until(self.standby.is_in_sync, "the standby to catch up")
        self._tell("DEBUG", "info-period", 100, "ping-period", 100, "tilt-trigger", 600_000)
        self._tell("MONITOR", self.SERVICE, "127.0.0.1", self.primary.port, 1)
        self._tell("SET", self.SERVICE, "down-after-milliseconds", 600_000)
        wait_until(self._knows_standby, "Sentinel to find the standby")

    def _knows_standby(self):
        """It learns of one from the primary, so it must do that before the primary dies."""
        return any(each["runid"] for each in self.watcher.client.sentinel_slaves(self.SERVICE))

    def _tell(self, *words):
        return self.watcher.client.execute_command("SENTINEL", *words)

    def replicate(self):
        self.standby.catch_up_with(self.primary)

    def cut_replication(self):
        """Until the next failover."""
        self.standby.client.config_set("masterauth", "wrong")
        self.primary.client.execute_command("CLIENT", "KILL", "TYPE", "replica")

    def fail_over(self):
        """Kills the primary, has the standby promoted, and brings the primary back as the standby."""
        self.primary.stop()
        self.primary, self.standby = self.standby, self.primary
        wait_until(self._is_promoted, "the failover", 60)
        self.restart_standby()

    def taking_over(self):
        """Waits until Sentinel has found by itself that the primary is gone, and has replaced it."""
        self.primary, self.standby = self.standby, self.primary
        self._tell("DEBUG", "publish-period", 250)  # it demotes a primary that returns after four of these
        self._tell("SET", self.SERVICE, "failover-timeout", 3000, "down-after-milliseconds", 500)
        wait_until(self._has_switched, "the failover", 120)
        self._tell("SET", self.SERVICE, "down-after-milliseconds", 600_000)

    def restart_standby(self):
        self.primary.client.config_set("masterauth", "")
        self.standby.settings["replicaof"] = f"127.0.0.1 {self.primary.port}"
        self.standby.start()
        wait_until(self.standby.is_in_sync, "the standby to catch up", 60)

    def settle(self):
        """Waits until Sentinel could fail over again."""

        def is_eligible():
            (standby,) = self.watcher.client.sentinel_slaves(self.SERVICE)
            return standby["flags"] == "slave" and standby["master-link-status"] == "ok"

        wait_until(self.standby.is_in_sync, "the standby to catch up", 60)
        wait_until(is_eligible, "Sentinel to see the standby", 60)

    def _has_switched(self):
        return self.watcher.client.sentinel_master(self.SERVICE)["port"] == self.primary.port

    def _is_promoted(self):
        if int(self._tell("GET-MASTER-ADDR-BY-NAME", self.SERVICE)[1]) == self.primary.port:
            return True
        with contextlib.suppress(redis.ResponseError):  # it is under way, or the standby has yet to report
            self._tell("FAILOVER", self.SERVICE)
        return False

    def stop(self):
        for server in self.watcher, self.primary, self.standby:
            server.stop()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
