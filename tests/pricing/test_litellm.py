import asyncio

import litellm
import pytest

from redislimits import AsyncLimiter, Limiter, Total
from redislimits.pricing import Price, Usage
from tests.pricing.helpers import billed, metered, streamed
from tests.pricing.provider import CLAUDE, CLAUDE_USD, GPT, GPT_USD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic", "ignore::DeprecationWarning:litellm")
both_providers = pytest.mark.parametrize(
    ("model", "usd"), [(f"anthropic/{CLAUDE}", CLAUDE_USD), (f"openai/{GPT}", GPT_USD)]
)
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def complete(url, model, **options):
    messages = [{"role": "user", "content": "hi"}]
    return litellm.completion(model, messages, api_base=url, api_key="k", **options)


@both_providers
def test_response(url, model, usd):
    response = complete(url, model)
    assert billed(response) == billed(response.model_dump()) == billed(response.usage, model) == usd


@both_providers
def test_stream(url, model, usd):
    assert streamed(complete(url, model, **WITH_USAGE), model) == usd


def test_usage_that_was_not_asked_for_may_be_its_own_count(url):
    assert streamed(complete(url, f"anthropic/{CLAUDE}", stream=True)) == f"{CLAUDE_USD} estimated"


def test_own_prices_outrank_the_cost_that_it_works_out(url):
    usage, _ = metered(complete(url, f"anthropic/{CLAUDE}", **WITH_USAGE)).result(True)
    assert usage == Usage(150_000, 300, 140_000, 9000, 6000)
    assert billed(usage, prices={CLAUDE: Price(input=1, output=1)}) == "0.1503"


@both_providers
def test_settling_closes_its_stream(url, model, usd):
    stream = complete(url, model, **WITH_USAGE)
    with Limiter("memory://", [Total(usd=1)]).turn("anna", model=model) as turn:
        next(turn.stream(stream))
        assert stream.completion_stream is not None
    assert stream.completion_stream is None


def test_settling_closes_its_async_stream(url):
    async def run():
        messages = [{"role": "user", "content": "hi"}]
        stream = await litellm.acompletion(f"openai/{GPT}", messages, api_base=url, api_key="k", stream=True)
        async with AsyncLimiter("memory://", [Total(usd=1)]).turn("anna", model=GPT) as turn:
            await anext(turn.stream(stream))
            response = stream.completion_stream.response
        return stream.completion_stream, response.is_closed

    assert asyncio.run(run()) == (None, True)


def test_a_surcharge(url):
    assert billed(complete(url, f"anthropic/{CLAUDE}", inference_geo="us")) == "0.106425"
