"""Databases to export to, and the command line."""

import os

import pytest

from redislimits import Limiter
from tests.cli.conftest import _elsewhere, anywhere, cli, module  # noqa: F401
from tests.reports.postgres import INITDB, Postgres


@pytest.fixture(scope="session")
def postgres():
    if not INITDB:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    with Postgres() as started:
        yield started


@pytest.fixture(params=["sqlite", "postgres"])
def target(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "books.db")
    return request.getfixturevalue("postgres").new_schema()


@pytest.fixture
def write(tmp_path):
    """`write(name, text)` saves a file where the commands run, and returns its name."""

    def write(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write


@pytest.fixture
def configure(write, namespace, clock, monkeypatch):
    """`configure(url, limits)` writes limits.toml, and returns the application's limiter.

    It and the commands are on `clock`, which starts on 20 October 2026.
    """
    built, from_file, options = [], Limiter.from_file, {"clock": clock}
    monkeypatch.setattr(Limiter, "from_file", lambda path, **given: from_file(path, **given, **options))
    clock.set("2026-10-20T12:00:00Z")

    def configure(url, limits, **overrides):
        options.update(overrides)
        write("limits.toml", f'redis = "{url}"\nnamespace = "{namespace}"\ntimeout = 10\n{limits}')
        built.append(Limiter.from_file("limits.toml"))
        return built[-1]

    yield configure
    for limiter in built:
        limiter.close()
