import pytest

from redislimits import Total
from tests.limiter.common import chunk

PROMPT = "x" * 400  # 100 tokens
ANSWER = [chunk("y" * 40), chunk("y" * 40), chunk(usage=(90, 25))]


@pytest.fixture
def limiter(build):
    return build("memory://", Total(usd=9))


def entries(limiter):
    return [(entry.tokens, entry.estimated) for entry in limiter.history("anna")]


class Provider:
    closed = False

    def __iter__(self):
        return iter(ANSWER)

    def close(self):
        self.closed = True


def test_a_stream_passes_through_and_is_charged_its_usage(limiter):
    with limiter.turn("anna", prompt=PROMPT) as turn:
        seen = list(turn.stream(ANSWER))
    assert all(ours is theirs for ours, theirs in zip(seen, ANSWER, strict=True))
    assert entries(limiter) == [(115, False)]


def test_a_stream_without_usage_is_estimated(limiter):
    with limiter.turn("anna", prompt=PROMPT) as turn:
        list(turn.stream(ANSWER[:2]))
    assert entries(limiter) == [(120, True)]


def test_a_stream_that_is_left_is_estimated_and_closed(limiter):
    provider = Provider()
    with limiter.turn("anna") as turn:
        next(turn.stream(provider, prompt=PROMPT))
        assert turn.tokens == 110
    assert provider.closed
    assert entries(limiter) == [(110, True)]


def test_a_stream_that_was_never_read_still_costs_its_prompt(limiter):
    provider = Provider()
    with limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        turn.stream(provider)
    assert provider.closed
    assert entries(limiter) == [(100, True)]


def test_a_stream_that_fails_is_estimated(limiter):
    def broken():
        yield ANSWER[0]
        raise ConnectionError

    with pytest.raises(ConnectionError), limiter.turn("anna", prompt=PROMPT) as turn:
        list(turn.stream(broken()))
    assert entries(limiter) == [(110, True)]


def test_closing_ours_closes_the_providers_at_once(limiter):
    provider = Provider()
    with limiter.turn("anna") as turn:
        stream = turn.stream(provider)
        next(stream)
        stream.close()
        assert provider.closed and list(stream) == []
