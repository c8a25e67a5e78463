import pytest

from redislimits.pricing.names import bare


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
