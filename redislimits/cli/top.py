"""The heaviest spenders in one window."""

import heapq
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, NamedTuple

from redislimits import LedgerUnavailable, Reading
from redislimits.cli.output import Line, columns
from redislimits.cli.scanning import scan
from redislimits.cli.session import Session
from redislimits.cli.status import Gauge
from redislimits.cli.status_view import bar, ceiling_text, spent_text
from redislimits.cli.subject import Subject, user_name
from redislimits.errors import Unit
from redislimits.ledger import keys
from redislimits.policy.policy import Spec

_READERS = 8  # hides the network's delay, and adds little to a live server's load


class Spender(NamedTuple):
    subject: Subject
    reading: Reading
    blocked: bool

    def fields(self) -> dict[str, Any]:
        who = self.subject
        named = {"user": who.user, "chat": who.chat, "scopes": who.scopes, "blocked": self.blocked}
        return named | asdict(self.reading)


def _subject(namespace: str, window: Spec, key: str) -> Subject | None:
    scope, subject_id, chat = keys.subject_of(namespace, key) or (None, None, None)
    if scope != window.scope:
        return None
    if scope in ("user", "chat"):
        return Subject(subject_id, subject_id is None, chat)
    return Subject(scopes={scope: subject_id} if subject_id else {})


def heaviest(
    session: Session, window: Spec, unit: Unit, count: int
) -> tuple[list[Spender], list[tuple[Subject, Exception]]]:
    """Also returns the subjects that could not be read: one bad key should not hide all the others."""
    unread = []

    def read(subject: Subject) -> Spender | None:
        try:
            spending = session.spending(subject.user, subject.chat, subject.scopes, [window.scope])
        except LedgerUnavailable:
            raise
        except Exception as error:
            unread.append((subject, error))
            return None
        return Spender(subject, spending[window.id], subject.is_person and spending.blocked)

    def spenders() -> Iterator[Spender]:
        with ThreadPoolExecutor(_READERS) as pool:
            for batch in scan(session, f"{session.namespace}:{{"):
                subjects = filter(None, (_subject(session.namespace, window, key) for key in batch))
                yield from filter(None, pool.map(read, subjects))

    def spent(spender: Spender) -> Any:
        return Gauge.of(spender.reading, unit).spent

    ranked = heapq.nsmallest(count, filter(spent, spenders()), lambda each: (-spent(each), str(each.subject)))
    return ranked, unread


def top_page(session: Session, window: Spec, unit: Unit, spenders: list[Spender]) -> list[Line]:
    if not spenders:
        return [f"Nothing is spent in {window.id}, in namespace {session.namespace}."]
    rows: list[list[Line]] = []
    for subject, reading, blocked in spenders:
        gauge = Gauge.of(reading, unit)
        name = user_name(subject.user) if subject.is_person else subject.scopes.get(window.scope, "everyone")
        filled = bar(gauge, session.policy.options.warn_at)
        state = "blocked" if blocked else reading.state
        rows.append(
            [name, subject.chat or "", filled, spent_text(reading, gauge), ceiling_text(gauge), state]
        )
    owner = "user" if window.scope == "chat" else window.scope
    return [*columns([owner, "chat", "", ">spent", "ceiling", "state"], rows)]
