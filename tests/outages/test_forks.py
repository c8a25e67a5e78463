"""A forked worker has its own connections, threads and backlog, and leaves its parent's alone."""

import http.client
import os
import socket
import subprocess
import sys

import pytest

from redislimits import Limiter
from tests.outages.common import ROOT, WINDOWS, Standing, standings


def run(program, url, namespace):
    command = [sys.executable, "-m", "tests.outages.forking", program, url, namespace]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("deployment", ["server", "cluster"])
@pytest.mark.parametrize(
    ("program", "booked"),
    [("blocking", Standing(usd=61, messages=61)), ("from_a_running_loop", Standing(usd=3))],
)
def test_parent_and_children_share_one_ledger(request, namespace, deployment, program, booked):
    url = request.getfixturevalue(deployment).url
    run(program, url, namespace)
    with Limiter(url, WINDOWS, namespace=namespace, timeout=20) as limiter:
        assert standings(limiter)[:2] == [booked, booked]


def test_a_backlog_stays_with_the_parent(proxy, namespace):
    proxy.mode = "refuse"
    assert run("with_a_backlog", proxy.url, namespace).count("Book it by hand") == 1


def test_gunicorn_with_preload(server, namespace, at_once, tmp_path):
    def spend(user):
        """Each answer is this user's own total, which it would not be on a shared connection."""
        workers = set()
        for turns in range(1, 11):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
            connection.request("GET", f"/?user{user}")
            pid, spent, _ = connection.getresponse().read().split()
            connection.close()
            assert float(spent) == turns
            workers.add(pid)
        return workers

    with socket.create_server(("127.0.0.1", 0)) as listener:
        application = f"tests.outages.forking:wsgi({server.url!r}, {namespace!r})"
        options = ["--preload", "--workers=3", f"--bind=fd://{listener.fileno()}"]
        command = [sys.executable, "-m", "gunicorn", *options, application]
        private = {
            **os.environ,
            "HOME": str(tmp_path),
            "XDG_RUNTIME_DIR": str(tmp_path),
        }  # its control socket
        with subprocess.Popen(command, cwd=ROOT, env=private, pass_fds=[listener.fileno()]) as gunicorn:
            try:
                workers, rounds = set(), 0
                while len(workers) < 2:
                    assert rounds < 10
                    workers.update(*at_once(lambda number: spend(f"{rounds}-{number}"), 8))  # noqa: B023
                    rounds += 1
            finally:
                gunicorn.terminate()
    with Limiter(server.url, WINDOWS, namespace=namespace, timeout=20) as limiter:
        assert limiter.spending()["service-total"].spent_usd == 80 * rounds
