"""Two uvicorn processes on one Redis, with clients that hang up. Each prompt is its own user."""

import json
import os
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection
from itertools import product

import pytest

from redislimits import Limiter
from tests.servers import wait_until
from tests.web.provider import INPUT, OUTPUT, TEXT, WORDS
from tests.web.replica import limiter_of
from tests.web.serving import Process

PROMPT_TOKENS = 8
SO_FAR = "".join(WORDS[:3])  # 16 bytes, estimated as 4 tokens


@pytest.fixture(scope="module")
def clock_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("replicas") / "clock"
    path.touch()
    return path


@pytest.fixture
def ledger(server, clock_file):
    with limiter_of(Limiter, server.url, clock_file) as limiter:
        yield limiter
        let_leases_lapse(clock_file)
        limiter.spending()
        limiter.reset_window("service-5h")


@pytest.fixture(scope="module")
def processes(server, clock_file, provider):
    command = "uvicorn --factory tests.web.replica:create_app --host 127.0.0.1 --port {port} --no-access-log"
    settings = {"REDIS_URL": server.url, "CLOCK_FILE": str(clock_file)}
    settings |= {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "test"}
    with Process(command, **settings) as first, Process(command, **settings) as second:
        yield first, second


@pytest.fixture
def replicas(processes):
    for replica in processes:
        if replica.process.poll() is not None:
            replica.start()
    return [replica.wait() for replica in processes]


def ask(replica, route, answer):
    connection = HTTPConnection("127.0.0.1", replica.port, timeout=30)
    connection.request("POST", route, json.dumps(answer.messages), {"Content-Type": "application/json"})
    return connection


def charges(ledger, answer):
    return [(entry.tokens, entry.estimated) for entry in ledger.history(answer.prompt)]


def let_leases_lapse(clock_file):
    later = clock_file.stat().st_mtime + 60
    os.utime(clock_file, (later, later))


def test_clients_that_hang_up_leave_no_hold_and_each_answer_is_charged_once(
    replicas, provider, ledger, clock_file
):
    routes = ["/async", "/sync", "/begun"]
    cases = [*product(replicas, routes, [0, 3, None]), *product(replicas, ["/begun?outwait=1"], [0])]
    answers = [provider.answer(stall_at=words, repeat=words is not None) for _, _, words in cases]
    connections = [ask(*case[:2], answer) for case, answer in zip(cases, answers, strict=True)]

    for (_, route, words), answer, connection in zip(cases, answers, connections, strict=True):
        if words is None:
            assert connection.getresponse().read().decode() == TEXT
        else:
            wait_until(lambda answer=answer: answer.stalled)
            assert ledger.spending(answer.prompt)["5h"].held_usd == Decimal("0.01")
            if words:
                assert connection.getresponse().read(len(SO_FAR)).decode() == SO_FAR
        connection.close()
        if route == "/sync":  # its thread is waiting for the next chunk
            answer.stall_at = None

    # The clock stands still, so no lease can lapse: only settling frees these holds.
    wait_until(lambda: ledger.spending()["service-5h"].held_usd == 0, "the holds to go")
    for (_, route, words), answer in zip(cases, answers, strict=True):
        [(tokens, estimated)] = charges(ledger, answer)
        assert (answer.requests, estimated) == (1, words is not None)
        if words is None:
            assert tokens == INPUT + OUTPUT
            continue
        seen = PROMPT_TOKENS + (4 if words else 0)
        assert tokens > seen if route == "/sync" else tokens == seen
        wait_until(lambda answer=answer: answer.hung_up, "the provider's connection to close")

    total = sum(tokens for answer in answers for tokens, _ in charges(ledger, answer))
    let_leases_lapse(clock_file)
    assert ledger.spending()["service-5h"].spent_tokens == total


def test_a_replica_killed_in_mid_stream_is_charged_its_checkpoint(replicas, provider, ledger, clock_file):
    doomed, survivor = replicas
    answer = provider.answer(stall_at=3)
    checkpoint = PROMPT_TOKENS + 4
    with closing(ask(doomed, "/async", answer)) as connection:
        assert connection.getresponse().read(len(SO_FAR)).decode() == SO_FAR
        wait_until(lambda: ledger.spending(answer.prompt)["5h"].held_tokens == checkpoint, "a checkpoint")
        doomed.kill()
    assert charges(ledger, answer) == []

    let_leases_lapse(clock_file)
    answer.stall_at = None
    with closing(ask(survivor, "/async", answer)) as connection:
        assert connection.getresponse().read().decode() == TEXT
    assert charges(ledger, answer) == [(INPUT + OUTPUT, False), (checkpoint, True)]
    for reading in ledger.spending(answer.prompt):
        assert (reading.held_usd, reading.spent_tokens) == (0, INPUT + OUTPUT + checkpoint)
