"""Models' names as people write them."""

import re

# A colon also sets off a route or a tag (`x:free`, `llama3:8b`, `...-v1:0`), so only a provider counts.
_PROVIDERS = """
    alibaba amazon anthropic anthropic_bedrock aws azure azure_ai azure_openai baseten bedrock
    bedrock_converse cerebras cloudflare cohere databricks deepseek fireworks gemini github google
    google-cloud google-gla google-vertex google_anthropic_vertex google_genai google_vertexai grok groq
    heroku huggingface ibm litellm meta minimax mistral mistralai moonshotai nebius novita nvidia ollama
    openai openai-chat openai-responses openrouter ovhcloud perplexity sambanova together upstage vercel
    vertex_ai vertexai vllm voyageai x-ai xai zai
""".split()  # noqa: SIM905
_BEFORE_COLON = re.compile(rf"(?:gateway/)?({'|'.join(_PROVIDERS)}):(?=.)", re.IGNORECASE)
_BEDROCK_MAKERS = """
    ai21 amazon anthropic cohere deepseek google luma meta minimax mistral moonshot moonshotai nvidia
    openai qwen stability twelvelabs writer xai zai
""".split()  # noqa: SIM905
_BEDROCK_PREFIX = re.compile(
    rf"(?:[a-z-]{{2,6}}\.)?(?:{'|'.join(_BEDROCK_MAKERS)})\.(?=[a-z])", re.IGNORECASE
)
_ROUTE = re.compile(r":[a-z]+$")
_RELEASE = re.compile(
    r"([-@](\d{4}-\d\d-\d\d|\d{8}|\d{3,4}|\d\d-\d\d|latest|preview)|-v\d(?=[:@])|:\w+){1,6}$", re.ASCII
)


def split(model: str) -> tuple[str | None, str]:
    """What stands before the name in `provider:name` or `provider/name`, if anything, and the name."""
    if found := _BEFORE_COLON.match(model):
        return found[1], model[found.end() :]
    prefix, _, rest = model.partition("/")
    return (prefix, rest) if prefix and rest else (None, model)


def bare(model: str) -> str:
    """The name without any provider's prefix. Its letter case, version and route stay."""
    prefix, name = split(model)
    while prefix is not None:
        prefix, name = split(name)
    return name[found.end() :] if (found := _BEDROCK_PREFIX.match(name)) else name


def is_only_a_prefix(pattern: str) -> bool:
    """Whether a pattern names nothing but a provider, as `openai/*` and `us.anthropic.*` do."""
    return pattern != "*" and pattern.endswith("*") and bare(f"{pattern[:-1]}x") == "x"


def stem(model: str) -> str:
    """What two names of one model have in common, whatever their seller, region, release or route."""
    return _RELEASE.sub("", bare(model).lower()).replace(".", "-")


def is_free(model: str) -> bool:
    """Whether the name asks OpenRouter for a route that costs nothing."""
    return model.lower().endswith((":free", "openrouter/free"))


def says_more(asked: str, answered: str) -> bool:
    """Whether `asked` is the model that answered, with a region, release or route that `answered` lacks."""
    if stem(asked) != stem(answered):
        return False
    name, answer = bare(asked).lower(), bare(answered).lower()
    regional = _BEDROCK_PREFIX.search(asked) and len(asked) - len(name) > len(answered) - len(answer)
    routed = _ROUTE.search(name) and not _ROUTE.search(answer)
    longer = name != answer and name.startswith(answer) and not name.endswith("-latest")
    return bool(regional or routed or longer)
