"""`redislimits erase`"""

from typing import Annotated

import typer

from redislimits.cli.options import Anonymous, App, Config, Redis, User
from redislimits.cli.output import Failure, amount, plain, show
from redislimits.cli.session import Session
from redislimits.cli.source import Source
from redislimits.cli.subject import Subject

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def _is_confirmed(session: Session, person: Subject) -> bool:
    show(f"This deletes the spend, journal and settings of {person} and their chats ({session.where()}).")
    if session.policy.credit_scope == "user" and (grants := session.grants(person)):
        show(f"Their {amount(sum(each.remaining_usd for each in grants))} in credits will be lost.")
    try:
        return typer.confirm(plain(f"It cannot be undone. Erase {person}?"))
    except typer.Abort:  # nobody is there to answer
        return False


def erase(
    user: User = None,
    anonymous: Anonymous = False,
    yes: Yes = False,
    config: Config = None,
    app: App = None,
    redis: Redis = None,
) -> None:
    """Delete everything that is stored for a user."""
    with Source(config, app, redis).open(needs_server=True) as session:
        person = Subject.person(session.policy, user, anonymous)
        if not (yes or _is_confirmed(session, person)):
            raise Failure("nothing was erased: answer y, or give --yes")
        note = "" if session.has_keys(user) else ", who had no spend, settings or credits"
        session.erase(user)
        show(f"Erased {person}{note} ({session.where()}).")
