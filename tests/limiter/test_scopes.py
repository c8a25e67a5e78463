import uuid

import pytest

from redislimits import Calendar, Rolling, Total
from tests.limiter.common import admits, refusal, spend


def test_refusals_take_nothing_from_the_windows_that_had_room(make):
    limiter = make(
        Calendar("day", usd=5, messages=100), Rolling("1h", messages=100), Total(usd=1, scope="service")
    )
    before = spend(limiter, usd=1)
    for _ in range(50):
        assert refusal(limiter, reserve_usd=1, prompt="hello", model="m").window_id == "service-total"
    assert limiter.spending("anna") == before
    assert len(limiter.history("anna")) == 1


def test_awkward_ids_have_separate_ledgers(make):
    limiter = make(Total(usd=1000), Total(usd=1000, scope="chat"), Total(usd=1000, scope="service"))
    users = ["a}{b", "a:chat:b", "service", "Анна", "a", "}x", "anonymous", "None", None, "a:log", "%3A", ":"]
    users += ["a b\r\n", "*", "x" * 512]
    for usd, user in enumerate(users, 1):
        spend(limiter, user, usd=usd, chat="b")
    for usd, user in enumerate(users, 1):
        assert [each.spent_usd for each in limiter.spending(user, "b").windows] == [usd, usd, 120]


def test_keys_read_plainly(make, backend):
    limiter = make(*(Total(usd=9, scope=scope) for scope in ("user", "chat", "service", "org")))
    spend(limiter, "Анна@example.com", usd=1, chat="c1", scopes={"org": "acme"})
    hashes = {"{user:Анна@example.com}", "{user:Анна@example.com}:chat:c1", "{service}", "{org:acme}"}
    assert set(backend.keys()) >= {backend.key(name) for name in hashes}


def test_numbers_and_uuids_are_ids_too(make):
    limiter, chat = make(Total(usd=9, scope="chat")), uuid.uuid4()
    spend(limiter, 42, usd=1, chat=chat)
    assert limiter.spending("42", str(chat))["chat-total"].spent_usd == 1


def test_a_chat_belongs_to_one_user_and_none_skips_it(make):
    limiter = make(Total(usd=1, scope="chat"))
    spend(limiter, usd=1, chat="c1")
    assert refusal(limiter, chat="c1").scope == "chat"
    assert admits(limiter, chat="c2") and admits(limiter, "ben", chat="c1") and admits(limiter)
    assert limiter.spending("anna").windows == []


def test_a_custom_scope_is_shared_by_those_who_name_it(make):
    limiter = make(Calendar("day", usd=lambda who: len(who.scopes["org"]), scope="org"))
    spend(limiter, usd=4, scopes={"org": "acme"})
    assert refusal(limiter, "ben", scopes={"org": "acme"}).window_id == "org-day"
    assert admits(limiter, scopes={"org": "other"}) and admits(limiter, scopes={"org": None})


def test_a_custom_scope_cannot_be_forgotten_or_misspelt(make, backend):
    limiter = make(Total(usd=1, scope="org"))
    with pytest.raises(ValueError, match="must give an id for 'org'"):
        limiter.begin("anna")
    with pytest.raises(ValueError, match="must give an id for 'org'"):
        limiter.charge(usd=1, user="anna")
    with pytest.raises(ValueError, match="did you mean 'org'"):
        limiter.begin("anna", scopes={"orgs": "acme"})
    assert backend.keys() == []
