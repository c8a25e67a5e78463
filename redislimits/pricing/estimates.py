"""Token estimates from the length of text, for calls whose usage never arrives."""

from collections.abc import Mapping

from redislimits.pricing.fields import Fields, camel_case, either_case, view

_BYTES_PER_TOKEN = 4

# Only fields known to lead to text are followed. Counting the rest would bill one base64 image, file or
# signature as a million tokens.
_TEXT_NAMES = """
    content text parts message refusal summary output transcript document source
    thinking reasoning reasoning_content reasoning_text tool_plan
    tool_calls tool_use tool_result function function_call function_response custom
    name arguments partial_json executable_code code code_execution_result
""".split()  # noqa: SIM905
_TEXT_FIELDS = frozenset([*_TEXT_NAMES, *map(camel_case, _TEXT_NAMES)])
# Tool arguments and results, which reach the model as JSON whatever their keys are.
_JSON_FIELDS = frozenset({"input", "args", "response", "json"})


def estimate_tokens(prompt: object) -> int:
    """Estimate text, or a list of any provider's messages. Images, audio and files count as nothing."""
    if prompt is None:
        return 0
    if isinstance(prompt, Mapping):
        texts = ("messages", "contents", "content", "input", "prompt", "system", "instructions", "requests")
        size = text_size([*map(prompt.get, texts), either_case(prompt, "system_instruction")])
        return tokens_for(size + _json_size(prompt.get("tools")))
    if not isinstance(prompt, str | list | tuple):
        raise TypeError(f"prompt must be text or a list of messages, got {type(prompt).__name__}")
    try:
        return max(tokens_for(text_size(prompt)), 1) if prompt else 0
    except RecursionError:
        raise ValueError("prompt is nested too deeply, or contains itself") from None


def tokens_for(size: int) -> int:
    """The tokens in `size` bytes of text, rounded up."""
    return -(-size // _BYTES_PER_TOKEN)


def text_size(value: object) -> int:
    """The bytes of text in a string, message, content part, stream delta, or list of them."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode("utf-8", "surrogatepass"))
    if isinstance(value, list | tuple):
        return sum(map(text_size, value))
    if value is None:
        return 0
    fields = view(value)
    size = 0
    for name in fields:
        if name in _TEXT_FIELDS:
            size += text_size(fields[name])
        elif name in _JSON_FIELDS or (name == "data" and _data_is_text(fields)):
            size += _json_size(fields[name])
    return size


def _data_is_text(fields: Fields) -> bool:
    """`data` is base64, except in Anthropic's plain-text documents and in Cohere's documents."""
    return fields.get("type") == "text" or isinstance(fields["data"], Mapping)


def _json_size(value: object) -> int:
    """Roughly the length of `value` as JSON, without writing it out."""
    if isinstance(value, str):
        return text_size(value)
    if isinstance(value, Mapping):
        return sum(_json_size(key) + _json_size(item) + len('"":,') for key, item in value.items())
    if isinstance(value, list | tuple):
        return sum(_json_size(item) + len(",") for item in value)
    return _BYTES_PER_TOKEN if isinstance(value, int | float) else 0
