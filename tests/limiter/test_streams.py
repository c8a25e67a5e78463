import pytest

from redislimits import Total, TurnClosed, Usage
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


@pytest.mark.parametrize(
    "unknown",
    [
        {"type": "AIMessageChunk", "content": "y" * 40},
        {"type": "text-delta", "text": "y" * 40},
        {"delta": "y" * 40},
        {"token": {"text": "y" * 40}},
        {"chunk": {"bytes": b"y" * 40}},
    ],
)
def test_chunks_of_an_unknown_shape_are_estimated_from_their_text(limiter, unknown):
    with limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        list(turn.stream([unknown] * 3))
    assert entries(limiter) == [(130, True)]


@pytest.mark.parametrize("chunks", [[{"words": "y" * 40}], [chunk(usage=(10**12, 10**12))]])
def test_a_stream_that_cannot_be_measured_or_believed_costs_the_reservation(limiter, chunks):
    with limiter.turn("anna", model="m", prompt=PROMPT, reserve_usd=2) as turn:
        list(turn.stream(chunks))
    assert entries(limiter) == [(100, True)]
    assert limiter.spending("anna")["total"].spent_usd == 2


def test_something_that_is_no_stream_is_refused_and_not_billed(limiter):
    with limiter.turn("anna", model="m", prompt=PROMPT) as turn:
        with pytest.raises(TypeError):
            getattr(turn, "inner", turn).stream(5)
        turn.record(Usage(7))
    assert entries(limiter) == [(7, False)]


def test_a_stream_that_is_first_read_after_its_turn_says_so(limiter):
    with limiter.turn("anna", model="m") as turn:
        stream = turn.stream(ANSWER)
    with pytest.raises(TurnClosed, match="inside the turn"):
        next(stream)
