"""Web servers on loopback: in a thread of the test, or as a process of their own."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn

from tests.servers import free_port, wait_until

ROOT = Path(__file__).parents[2]

http = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@contextmanager
def serve(app):
    """Yields the application's URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started, "uvicorn to start")
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Process:
    """`python -m COMMAND`, with a free port for `{port}`. Starting is split from waiting, to overlap it."""

    def __init__(self, command, cwd=ROOT, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # The developer's own provider and Redis must stay out of reach.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "REDIS_"))
        }
        self._command = [sys.executable, "-m", *command.format(port=self.port).split()]
        self._options = {"cwd": cwd, "env": inherited | {"no_proxy": "127.0.0.1"} | settings}
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, **self._options)

    def wait(self):
        wait_until(self._answers, f"the server at {self.url}", seconds=60)
        return self

    def _answers(self):
        assert self.process.poll() is None, "the server exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.send_signal(signal.SIGINT)  # unlike a kill, this lets gunicorn end its worker
        try:
            self.process.wait(20)
        finally:
            self.kill()
