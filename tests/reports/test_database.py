import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from redislimits.reports.records import BooksError
from redislimits.reports.targets import open_database
from tests.reports.common import HOSTILE, change, charge, store, stored


def test_records_come_back_as_they_went_in(target):
    records = [
        charge("10-07T09:00:00.123", "anna", 10**12 - 1, chat_id="c1", credit_usd_micro=7, estimated=True),
        change("reset", "10-07T09:01", "anna", data={"window_id": "day", "more": [1, None, {"a": 0.8}]}),
        charge("10-07T08:00", None, -5, input_tokens=-(10**12), kind="refund", cost_unknown=True),
    ]
    records += [
        charge("10-08T00:00", text, chat_id=text, model=text, scopes={"org": text}, tags={text: text})
        for text in HOSTILE
    ]
    assert store(target, *records) == len(records)
    assert stored(target) == records


def test_each_id_lands_once(target):
    first, second, third = charge("10-07T09:00"), change("grant", "10-07T09:00"), charge("10-07T09:00")
    assert store(target, first, second, first) == 2
    assert store(target, second, third, first) == 1
    assert stored(target) == [first, second, third]


def test_exports_that_start_together_share_one_group_and_store_each_id_once(target):
    records = [charge("10-07T09:00", f"u{number}") for number in range(1000)]

    def export(_):
        with open_database(target, create=True) as database:
            return database.consumer_group, database.add(records)

    with ThreadPoolExecutor(3) as pool:
        groups, counts = zip(*pool.map(export, range(3)), strict=True)
    assert len(set(groups)) == 1 and sorted(counts) == [0, 0, 1000]


def test_an_erasure_blanks_earlier_rows_whenever_they_arrive(target):
    def annas(when):
        return charge(when, "anna", chat_id="secret-chat", scopes={"org": "acme"})

    store(target, annas("10-01T00:00"), charge("10-01T00:00", "ben"), change("grant", "10-01T00:00", "anna"))
    store(target, annas("10-02T00:00"), change("erase", "10-02T00:00", "anna"), annas("10-03T00:00"))
    store(target, annas("10-01T12:00"))
    rows = stored(target)
    assert [row.user_id for row in rows] == [None, "ben", None, None, None, "anna", None]
    assert all(row.erased == (row.user_id is None) for row in rows)
    assert [row.chat_id for row in rows if row.chat_id] == ["secret-chat"]
    assert rows[0].scopes == {"org": "acme"} and rows[0].usd_micro == 1


def test_an_erased_id_is_nowhere_in_a_sqlite_file():
    store("books.db", *(charge("10-01T00:00", "anna@example.com", chat_id="her-chat") for _ in range(300)))
    assert b"anna@example.com" in Path("books.db").read_bytes()
    store("books.db", change("erase", "10-02T00:00", "anna@example.com"))
    content = b"".join(path.read_bytes() for path in Path().glob("books.db*"))
    assert b"anna@example.com" not in content and b"her-chat" not in content


def test_a_newer_format_is_refused():
    store("books.db")
    connection = sqlite3.connect("books.db", isolation_level=None)
    connection.execute("UPDATE redislimits_export SET format = 2")
    connection.close()
    with pytest.raises(BooksError, match="has format 2, but this release reads format 1"):
        store("books.db", charge("10-01T00:00"))


def test_a_file_that_is_not_a_database_is_left_alone(write):
    with pytest.raises(BooksError, match=r"notes\.txt: file is not a database"):
        store(write("notes.txt", "my notes\n" * 100))
    assert Path("notes.txt").read_text() == "my notes\n" * 100


@pytest.mark.parametrize(
    "url", ["postgresql+psycopg://me:hunter2@127.0.0.1:x/db", "nosuch://me:hunter2@h/db"]
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(BooksError, match="is not a database URL") as refusal:
        store(url)
    assert "hunter2" not in str(refusal.value)
