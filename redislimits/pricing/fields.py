"""One way to read SDK objects and plain dicts, so that no SDK is imported."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

Fields: TypeAlias = Mapping[str, Any]

_NOTHING: Fields = {}


class _Attributes(Mapping[str, Any]):
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __iter__(self) -> Iterator[str]:
        return (name for name in dir(self._owner) if not name.startswith("_"))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def view(value: Any, *path: str) -> Fields:
    """The fields of `value`, or of what `path` leads to. A missing link has none."""
    for name in path:
        value = view(value).get(name)
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, str | bytes | int | float | list):
        return _NOTHING
    if hasattr(value, "__pydantic_extra__"):
        # Stored fields only: a missed attribute is slow, and some SDK properties log or raise.
        stored: Fields = vars(value)
        extra = value.__pydantic_extra__
        return {**stored, **extra} if extra else stored
    return value if isinstance(value, Mapping) else _Attributes(value)


def each(value: object) -> Sequence[Fields]:
    """The fields of every item of a list. Anything else has no items."""
    return [view(item) for item in value] if isinstance(value, list | tuple) else ()


def label(value: object) -> str | None:
    """A name or an enum's value as plain text, or `None`."""
    if type(value) is not str:
        value = getattr(value, "value", value)
    return value if isinstance(value, str) and value else None


@cache
def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def either_case(fields: Fields, name: str) -> Any:
    """Gemini's fields are snake_case in its SDK and camelCase on the wire."""
    value = fields.get(name)
    return fields.get(camel_case(name)) if value is None else value
