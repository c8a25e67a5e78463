"""Walks the keys of every primary, with a progress bar."""

from collections.abc import Iterator

from rich.progress import Progress

from redislimits.cli.output import console
from redislimits.cli.session import Session


def scan(session: Session, prefix: str, suffix: str = "", *, one_slot: bool = False) -> Iterator[list[str]]:
    """Batches of the keys with this start and end. Escaping leaves no glob character in a key's name."""
    nodes = session.nodes(prefix if one_slot else None)
    errors = console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Scanning", total=sum(session.ask("DBSIZE", node=node) for node in nodes))
        for node in nodes:
            yield from session.scan(f"{prefix}*{suffix}", node, lambda count: progress.advance(task, count))
