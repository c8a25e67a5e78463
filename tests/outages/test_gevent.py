"""Greenlets must never wait on a lock that was made before gevent patched them."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

from redislimits import Limiter
from tests.outages.common import ROOT
from tests.outages.greenlets import CEILINGS


@pytest.mark.parametrize(
    ("deployment", "given"), [("server", "url"), ("cluster", "url"), ("server", "client")]
)
def test_400_greenlets_under_gunicorn_with_preload(request, namespace, tmp_path, deployment, given):
    url = request.getfixturevalue(deployment).url
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--worker-class=gevent", f"--bind=fd://{listener.fileno()}"]
        options += ["--timeout=100", "--graceful-timeout=1"]
        application = f"tests.outages.greenlets:wsgi({url!r}, {namespace!r}, {given!r})"
        command = [sys.executable, "-m", "gunicorn", *options, application]
        private = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}  # its control socket
        with subprocess.Popen(command, cwd=ROOT, env=private, pass_fds=[listener.fileno()]) as gunicorn:
            try:
                with closing(HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
                    connection.request("GET", "/")
                    assert json.load(connection.getresponse()) == {"admitted": 300, "alerts": 1}
            finally:
                gunicorn.terminate()
    with Limiter(url, CEILINGS, namespace=namespace, timeout=20) as limiter:
        assert [(each.spent_usd, each.held_usd) for each in limiter.spending("anna").windows] == [
            (150, 0),
            (158, 0),
        ]
