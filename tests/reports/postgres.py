"""A PostgreSQL server on loopback, started and stopped by the tests."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.servers import free_port, wait_until

# Debian keeps the server's programs off the PATH.
_DEBIAN = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
INITDB = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *map(str, _DEBIAN)]))


class Postgres:
    def __init__(self):
        # It refuses to run as root, and its user may not enter pytest's own directories.
        self._owner = {"user": "nobody"} if os.geteuid() == 0 else {}
        self._directory = Path(tempfile.mkdtemp(prefix="redislimits-postgres-"))
        if self._owner:
            shutil.chown(self._directory, "nobody")
        self.port = free_port()
        options = ["--auth=trust", "--username=test", "--encoding=UTF8", "--locale=C", "--no-sync", "data"]
        subprocess.run(
            [INITDB, *options], cwd=self._directory, check=True, capture_output=True, **self._owner
        )
        self.start()

    def start(self):
        settings = [
            "fsync=off",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "timezone=Asia/Tokyo",
        ]
        command = [Path(INITDB).resolve().with_name("postgres"), "-D", "data", "-p", str(self.port)]
        command += [word for setting in settings for word in ("-c", setting)]
        self._process = subprocess.Popen(
            command, cwd=self._directory, stderr=subprocess.DEVNULL, **self._owner
        )
        wait_until(self._answers, "PostgreSQL")

    def _run(self, statement):
        with psycopg.connect(
            f"postgresql://test@127.0.0.1:{self.port}/postgres", autocommit=True
        ) as connection:
            connection.execute(statement)

    def _answers(self):
        try:
            self._run("SELECT 1")
        except psycopg.OperationalError:
            assert self._process.poll() is None, "PostgreSQL exited"
            return False
        return True

    def new_schema(self):
        """The URL of an empty place for tables."""
        name = f"s{uuid.uuid4().hex}"
        self._run(f"CREATE SCHEMA {name}")
        return f"postgresql+psycopg://test@127.0.0.1:{self.port}/postgres?options=-csearch_path={name}"

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self._directory)
