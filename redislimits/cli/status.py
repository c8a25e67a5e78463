"""`redislimits status`"""

from typing import Annotated

import typer

from redislimits.cli.options import Anonymous, App, Chat, Config, Json, Redis, Scope, Service, User
from redislimits.cli.output import Line, show, show_json
from redislimits.cli.source import Source
from redislimits.cli.standing import read_status
from redislimits.cli.status_view import status_page
from redislimits.cli.subject import Subject
from redislimits.cli.verdict import verdict
from redislimits.cli.watch import watch as keep_showing

Model = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Judge a turn on this model.")]
Watch = Annotated[bool, typer.Option("--watch", help="Read again every second.")]


def status(
    user: User = None,
    chat: Chat = None,
    scope: Scope = None,
    anonymous: Anonymous = False,
    service: Service = False,
    model: Model = None,
    watch: Watch = False,
    json: Json = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Show each window, and why a turn would be refused.

    With no USER, show the service's windows and those of any --scope.
    """
    with Source(config, app, redis).open() as session:
        subject = Subject.parse(session.policy, user, anonymous, chat, scope, service)

        def report() -> list[Line]:
            found = read_status(session, subject, model)
            if json:
                show_json(found)
            return [] if json else status_page(session, subject, found) + verdict(session, subject, found)

        if watch:
            keep_showing(report)
        elif lines := report():
            show(*lines)
