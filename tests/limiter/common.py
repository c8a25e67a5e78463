"""Short ways to say what most tests do."""

from datetime import datetime

import pytest

from redislimits import LimitExceeded, Usage


def spend(limiter, user="anna", usd=None, tokens=None, **keywords):
    """One whole turn. Its tokens are of the model "m", at a micro-dollar each."""
    turn = limiter.begin(user, **keywords)
    turn.record(None if tokens is None else Usage(tokens), model="m", usd=usd)
    return turn.settle()


def refusal(limiter, user="anna", **keywords):
    with pytest.raises(LimitExceeded) as caught:
        limiter.begin(user, **keywords)
    return caught.value


def admits(limiter, user="anna", **keywords):
    try:
        limiter.begin(user, **keywords).cancel()
    except LimitExceeded:
        return False
    return True


def at(text):
    return datetime.fromisoformat(text)


def chunk(text=None, usage=None):
    """A piece of an OpenAI chat stream. `usage` is (input, output)."""
    return {
        "object": "chat.completion.chunk",
        "model": "m",
        "choices": [] if text is None else [{"index": 0, "delta": {"content": text}}],
        "usage": usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]},
    }
