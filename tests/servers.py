"""Real servers on loopback, started and stopped by the tests."""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

BINARY = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what="a condition", seconds=20):
    """Poll for something that another process or thread brings about."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return result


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
        wait_until(self._answers, f"the server in {self.directory}")

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited: see {self.directory / 'log'}")
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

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
        self.nodes = []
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

    def is_whole(self):
        states = (node.client.execute_command("CLUSTER INFO")["cluster_state"] for node in self.nodes)
        return all(state == "ok" for state in states)

    def stop(self):
        self.client.close()
        for node in self.nodes:
            node.stop()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
