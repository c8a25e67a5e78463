"""Records for tests that need no feed."""

import itertools
from datetime import datetime

from redislimits.reports.records import Change, Charge
from redislimits.reports.targets import open_database

HOSTILE = [
    "=cmd()",
    "a'b\"c",
    "two\nlines",
    "\x1b[31mred",
    "nul\0\uffff0",
    "'); DROP TABLE x; --",
    "007",
    "%s :a ?",
]

_ids = (f"e{number}" for number in itertools.count())


def at(text):
    return datetime.fromisoformat(f"2026-{text}Z")


def charge(when, user=None, usd_micro=1, **fields):
    return Charge(next(_ids), at(when), at(when), user, usd_micro=usd_micro, **fields)


def change(kind, when, user=None, **fields):
    return Change(next(_ids), kind, at(when), user, **fields)


def store(target, *records):
    with open_database(target, create=True) as database:
        return database.add(records)


def stored(target):
    with open_database(target) as database:
        return list(database.records())
