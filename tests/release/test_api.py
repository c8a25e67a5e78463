"""Programs are written against these names. Add lines to api.txt, but never change or remove one."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pydantic
import typer.main

from redislimits.cli.commands import cli

MODULES = ["redislimits", "redislimits.store", "redislimits.web", "redislimits.otel", "redislimits.testing"]


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "_cls")]
    return f"{'async ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(bare)}"


def members(name, owner):
    ours = [base for base in owner.__mro__ if base.__module__.startswith("redislimits")]
    names = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(owner, pydantic.BaseModel):
        names -= set(dir(pydantic.BaseModel))
    if issubclass(owner, Exception):
        yield f"{name}.code = {owner.code}"
    given_by_us = owner.__name__ in ("Turn", "AsyncTurn", "Spending", "UsageStore")
    if not given_by_us and (dataclasses.is_dataclass(owner) or not issubclass(owner, Exception)):
        yield signature(name, owner.__new__ if issubclass(owner, tuple) else owner.__init__)
    for member in sorted(member for member in names - {"code"} if member[0] != "_"):
        value = getattr(owner, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield signature(f"{name}.{member}", value) if is_method else f"{name}.{member}"


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield signature(name, value) if callable(value) else f"{name} = {value!r}"
    for name, command in sorted(typer.main.get_command(cli).commands.items()):
        yield " ".join(["$ redislimits", name, *("/".join(each.opts) for each in command.params)])


def test_the_public_api_is_as_pinned():
    assert list(public_api()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_importing_loads_nothing_heavy():
    loaded = subprocess.check_output([sys.executable, "-c", "import redislimits, sys; print(*sys.modules)"])
    assert not {b"genai_prices", b"fakeredis", b"typer", b"rich"} & set(loaded.split())
