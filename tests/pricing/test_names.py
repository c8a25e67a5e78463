from decimal import Decimal

import pytest

from redislimits.errors import UnpricedModel
from redislimits.policy.model_names import bare
from redislimits.pricing import Price, Usage
from tests.pricing.helpers import billed, make_pricer


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("gpt-4.1", "gpt-4.1"),
        ("anthropic/claude-opus-4-6", "claude-opus-4-6"),
        ("OpenAI:GPT-4o", "GPT-4o"),
        ("gateway/openai:gpt-4o", "gpt-4o"),
        ("models/gemini-2.5-pro", "gemini-2.5-pro"),
        ("openrouter/anthropic/claude-opus-4.6", "claude-opus-4.6"),
        ("openrouter:meta-llama/llama-3.3-70b-instruct:free", "llama-3.3-70b-instruct:free"),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5-20250929-v1:0"),
        ("bedrock:amazon.nova-pro-v1:0", "nova-pro-v1:0"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-x", "claude-x"),
        ("llama3:8b", "llama3:8b"),
        ("ollama:llama3.1:8b", "llama3.1:8b"),
        ("ft:gpt-4o-mini:acme::1", "ft:gpt-4o-mini:acme::1"),
        ("trailing/", "trailing/"),
    ],
)
def test_bare(written, name):
    assert bare(written) == name


def answered(model):
    return {"model": model, "usage": {"prompt_tokens": 100_000, "completion_tokens": 0}}


@pytest.mark.parametrize(
    ("name", "usd"),
    [
        ("openai:gpt-4o", "0.25"),
        ("OpenAI/gpt-4o", "0.25"),
        ("openai-responses:gpt-4o", "0.25"),
        ("gateway/openai:gpt-4o", "0.25"),
        ("azure_openai:gpt-4o", "0.25"),
        ("litellm_proxy/openai/gpt-4o", "0.25"),
        ("google-gla:gemini-2.5-pro", "0.125"),
        ("vertex_ai/gemini-2.5-pro", "0.125"),
        ("gemini/models/gemini-2.5-pro", "0.125"),
        ("groq:llama-3.3-70b-versatile", "0.059"),
        ("openrouter/anthropic/claude-sonnet-4.5", "0.3"),
        ("openrouter:anthropic/claude-sonnet-4.5:nitro", "0.3"),
        ("bedrock/converse/us.anthropic.claude-sonnet-4-5-20250929-v1:0", "0.33"),
        ("bedrock:global.anthropic.claude-sonnet-4-5-20250929-v1:0", "0.3"),
        ("some-lab/brand-new:free", "0"),
        ("openrouter/openai/gpt-4o:free", "0"),
        ("openai:m", "0.3"),
        ("ollama:deepseek-r1", "0 cost_unknown"),
        ("ollama/deepseek-r1", "0 cost_unknown"),
    ],
)
def test_names_as_frameworks_write_them(name, usd):
    assert billed(Usage(100_000), name) == usd


@pytest.mark.parametrize(
    ("asked", "answer", "usd"),
    [
        ("gpt-4o-2024-05-13", "gpt-4o", "0.5"),
        ("gpt-4o", "gpt-4o-2024-05-13", "0.5"),
        ("openai:gpt-4o", "gpt-4o-2024-05-13", "0.5"),
        ("gpt-4-1106-preview", "gpt-4", "1"),
        ("gpt-4o-mini", "gpt-4o", "0.25"),
        ("groq/llama-3.3-70b-versatile", "llama-3.3-70b-versatile", "0.059"),
        ("eu.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5-20250929", "0.33"),
        ("eu.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-haiku-4-5", "0.1"),
        ("openai/gpt-4o:free", "openai/gpt-4o", "0"),
        ("openai/gpt-4o:free", "openai/gpt-4o-mini", "0.015"),  # a fallback is not free
        ("m", "gpt-4", "0.3"),
        ("m", "text-embedding-3-small", "0.002"),
    ],
)
def test_the_name_asked_for_against_the_one_that_answers(asked, answer, usd):
    assert billed(answered(answer), asked) == usd


def test_an_own_price_for_one_provider_however_it_is_written():
    for key in (("groq", "x"), "groq:x", "groq/x"):
        prices = {key: Price(input=1, output=1)}
        assert billed(answered("x"), "x", prices, provider="groq") == "0.1"
        assert billed(answered("x"), "groq:x", prices) == billed(Usage(100_000), "groq/x", prices) == "0.1"
        assert billed(answered("x"), "x", prices, provider="together") == "0 cost_unknown"


def test_a_provider_that_only_ones_own_prices_know():
    for key in (("acme", "x"), "acme:x", "Acme/x"):
        prices = {key: Price(input=1, output=1)}
        assert billed(Usage(100_000), "x", prices, provider="acme") == "0.1"
        assert billed(answered("x"), "acme:x", prices) == billed(answered("x"), "acme/x", prices) == "0.1"


def test_a_quote():
    pricer = make_pricer()
    assert pricer.quote("gemini-2.5-pro", None, 200_000, 1000) == Decimal("0.26")
    assert pricer.quote("gemini-2.5-pro", None, 200_001, 1000) == Decimal("0.5150025")
    assert make_pricer(unpriced="ignore").quote("mystery", None, 1, 1) == 0
    with pytest.raises(UnpricedModel, match="mystery"):
        pricer.quote("mystery", None, 1, 1)
