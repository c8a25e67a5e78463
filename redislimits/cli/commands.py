"""The commands and their options."""

import io
import logging
import sys
from importlib.metadata import version
from typing import Annotated, Any

import redis as redis_py
import typer

from redislimits.cli.check import check_page, summary
from redislimits.cli.demo import run_demo
from redislimits.cli.doctor import doctor_page, examine
from redislimits.cli.history import history_page
from redislimits.cli.key_list import keys_page, read_keys
from redislimits.cli.options import (
    Anonymous,
    App,
    Chat,
    Config,
    Json,
    Redis,
    Rows,
    Scope,
    UnitName,
    User,
    Window,
)
from redislimits.cli.output import Failure, Line, quantity, show, show_json, styled, warn
from redislimits.cli.session import Session
from redislimits.cli.source import Source
from redislimits.cli.status import read_status
from redislimits.cli.status_view import status_page, verdict
from redislimits.cli.subject import Subject, options_for
from redislimits.cli.top import heaviest, top_page
from redislimits.cli.watch import watch as keep_showing
from redislimits.errors import RedisLimitsError, Unit
from redislimits.ledger import keys as key_names
from redislimits.policy.validation import suggestion
from redislimits.policy.windows import UNITS, lowered

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _person(session: Session, user: str | None, anonymous: bool, chat: str | None = None) -> Subject:
    if user is None and not anonymous:
        raise Failure("name a USER, or give --anonymous")
    return Subject.parse(session.policy, user, anonymous, chat, None)


def _unit(name: str) -> Unit:
    for unit in UNITS:
        if unit == lowered(name):
            return unit
    raise Failure(f"--unit {name!r} is unknown, {suggestion(name, UNITS)}")


def _done(session: Session, subject: Subject, what: str) -> None:
    """Confirm a write, and say whether it was enough."""
    show(f"{what} ({session.where()}).")
    try:
        show(*verdict(session, subject, read_status(session, subject)))
    except Exception as error:  # the write has landed, so the command has not failed
        warn(f"the result could not be read back: {_explain(error)}")


@cli.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Read and operate a ledger of LLM budgets in Redis."""
    if show_version or not context.invoked_subcommand:
        print(f"redislimits {version('redislimits')}" if show_version else context.get_help())
        raise typer.Exit


@cli.command()
def demo(
    redis: Annotated[
        str, typer.Option("--redis", metavar="URL", help="Race processes on this server.")
    ] = "memory://",
) -> None:
    """Watch replicas race for a few users' budgets."""
    run_demo(redis.strip())


@cli.command()
def status(
    user: User = None,
    chat: Chat = None,
    scope: Scope = None,
    anonymous: Anonymous = False,
    watch: Annotated[bool, typer.Option("--watch", help="Read again every second.")] = False,
    json: Json = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Show each window, and why a turn would be refused.

    With no USER, show the service's windows and those of any --scope.
    """
    with Source(config, app, redis).open() as session:
        subject = Subject.parse(session.policy, user, anonymous, chat, scope)

        def report() -> list[Line]:
            found = read_status(session, subject)
            if json:
                show_json(found)
            return [] if json else status_page(session, subject, found)

        if watch:
            keep_showing(report)
        elif lines := report():
            show(*lines)


@cli.command()
def top(
    window: Window,
    unit: UnitName = None,
    limit: Rows = 10,
    json: Json = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """List a window's heaviest spenders."""
    with Source(config, app, redis).open() as session:
        spec = session.policy.window(window)
        by = next(iter(spec.ceilings)) if unit is None else _unit(unit)
        spenders, unread = heaviest(session, spec, by, limit)
        if json:
            show_json([spender.fields() for spender in spenders])
        else:
            show(*top_page(session, spec, by, spenders))
    if unread:
        subject, error = unread[0]
        raise Failure(
            f"left out {len(unread):,} that could not be read, such as {subject}: {_explain(error)}"
        )


@cli.command()
def history(
    user: User = None,
    chat: Chat = None,
    anonymous: Anonymous = False,
    limit: Rows = 100,
    json: Json = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Show a user's journal, newest first."""
    with Source(config, app, redis).open() as session:
        subject = _person(session, user, anonymous, chat)
        entries = session.history(user, chat, limit)
        if json:
            show_json(entries)
        elif entries:
            show(*history_page(entries, session.policy.options.time_zone))
        else:
            show(f"No journal entries for {subject} ({session.where()}).")


def _set_block(source: Source, user: str | None, anonymous: bool, blocked: bool) -> None:
    with source.open(needs_server=True) as session:
        subject = _person(session, user, anonymous)
        was = session.settings(user).blocked
        session.settings(user, blocked=blocked)
        if was == blocked:
            _done(session, subject, f"No change: {subject} was {'already' if blocked else 'not'} blocked")
        else:
            _done(session, subject, f"{'Blocked' if blocked else 'Unblocked'} {subject}")


@cli.command()
def block(
    user: User = None,
    anonymous: Anonymous = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Refuse all of a user's new turns."""
    _set_block(Source(config, app, redis), user, anonymous, True)


@cli.command()
def unblock(
    user: User = None,
    anonymous: Anonymous = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Lift a block."""
    _set_block(Source(config, app, redis), user, anonymous, False)


@cli.command()
def limit(
    user: Annotated[str, typer.Argument(metavar="USER", help="The id that the application passes.")],
    window: Window,
    value: Annotated[str, typer.Argument(metavar="VALUE", help="An amount, none, or default.")],
    unit: UnitName = None,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Give a user a ceiling of their own.

    VALUE is an amount, "none" for no ceiling, or "default" for the shared one. A window with several
    ceilings needs --unit with an amount.
    """
    with Source(config, app, redis).open(needs_server=True) as session:
        spec, subject = session.policy.window(window), _person(session, user, False)
        units = list(spec.ceilings) if unit is None else [_unit(unit)]
        word = lowered(value)
        if len(units) > 1 and word not in ("none", "default"):
            raise Failure(f"window {window!r} has several ceilings: add --unit {' or --unit '.join(units)}")
        new = None if word == "none" else value
        change: Any = dict.fromkeys(units, new) if unit else new
        stored: Any = session.settings(user, {window: change}).limits.get(window)
        what = "ceiling" if unit is None else f"{units[0]} ceiling"
        if word in ("none", "default"):
            _done(
                session, subject, f"Gave {subject} {'no' if new is None else 'the shared'} {what} in {window}"
            )
        else:
            ceiling = quantity(stored[units[0]] if isinstance(stored, dict) else stored, units[0])
            _done(session, subject, f"Gave {subject} a ceiling of {ceiling} in {window}")


@cli.command()
def reset(
    window: Window,
    user: Annotated[str | None, typer.Option("--user", metavar="USER", help="Whose window.")] = None,
    chat: Chat = None,
    scope: Scope = None,
    anonymous: Anonymous = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Stop counting one window's spend and debt so far."""
    with Source(config, app, redis).open(needs_server=True) as session:
        spec, subject = (
            session.policy.window(window),
            Subject.parse(session.policy, user, anonymous, chat, scope),
        )
        # Too much is refused like too little: a shared window would be reset for everyone, not for that user.
        if spec.scope not in subject.reach or subject.within(spec) != subject:
            kept = "is shared by everyone" if spec.scope == "service" else f"is kept per {spec.scope}"
            raise Failure(f"window {window!r} {kept}, so its reset takes {options_for(spec)}")
        session.reset(window, user, chat, subject.scopes)
        _done(session, subject, f"Reset {window} for {subject}")


@cli.command()
def keys(
    user: User = None,
    anonymous: Anonymous = False,
    json: Json = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Explain a user's keys, with redis-cli commands."""
    with Source(config, app, redis).open() as session:
        subject = _person(session, user, anonymous)
        found = read_keys(session, key_names.user(session.namespace, user))
        if json:
            show_json(found)
        else:
            show(*keys_page(session, found) if found else [f"No keys for {subject} ({session.where()})."])


@cli.command()
def check(json: Json = False, config: Config = None, app: App = None, redis: Redis = None) -> None:
    """Validate the limits and the models' prices, offline."""
    source = Source(config, app, redis)
    report = summary(source.limiter(offline=True))
    if json:
        show_json(report)
    else:
        show(styled(f"{source.name} is valid.", "bold green"), *check_page(report))
        for warning in report["warnings"]:
            warn(warning)


@cli.command()
def doctor(json: Json = False, config: Config = None, app: App = None, redis: Redis = None) -> None:
    """Check that the server can keep a ledger.

    With --redis or REDIS_URL, it needs no limits.
    """
    source = Source(config, app, redis)
    with source.open(needs_server=True, needs_limits=False) as session:
        findings = examine(session)
        if json:
            show_json(findings)
        else:
            show(styled(session.server(), "bold"), *doctor_page(findings))
    if failed := dict.fromkeys(each.check for each in findings if each.state == "failed"):
        raise Failure(f"this server is not fit for a ledger: see {', '.join(failed)}")


def _explain(error: Exception) -> str:
    if hasattr(error, "format_message"):  # typer's own classes differ between its releases
        return f"{error.format_message()} (see --help)"
    if isinstance(error, redis_py.ResponseError):
        return f"Redis refused a command: {error}"
    if isinstance(error, redis_py.RedisError | redis_py.exceptions.RedisClusterException):
        return f"Redis is unavailable ({type(error).__name__}: {error})"
    if isinstance(error, RedisLimitsError | ValueError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def run(arguments: list[str]) -> int:
    """Run one command and return its exit status. Every failure comes out here, as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for ids that the terminal cannot show
    log = logging.getLogger("redislimits")
    was_disabled, log.disabled = log.disabled, True  # it would repeat our errors, with tracebacks
    try:
        return cli(arguments, prog_name="redislimits", standalone_mode=False) or 0
    except Exception as error:
        warn(_explain(error), "error")
        return getattr(error, "exit_code", 1)
    finally:
        log.disabled = was_disabled
