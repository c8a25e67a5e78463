"""Who a call is for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias
from uuid import UUID

from redislimits.errors import quoted

Id: TypeAlias = str | int | UUID
Scopes: TypeAlias = Mapping[str, Id | None]

Tags: TypeAlias = Mapping[str, Id]

LONGEST_ID = 512
MOST_TAGS = 16


@dataclass(frozen=True, slots=True)
class Who:
    """What ceiling functions, `exempt` and `budget` are given: the ids as the caller passed them."""

    user: Id | None
    chat: Id | None
    scopes: Scopes


def identifier(value: object, name: str) -> str:
    """The text of an id. The number 42 and the text "42" are the same id."""
    if type(value) is str and 0 < len(value) <= LONGEST_ID and value.isascii():
        return value
    if isinstance(value, str):
        text = str.__str__(value)  # the value of a text enum, not its name
    elif isinstance(value, int | UUID) and not isinstance(value, bool):
        text = str(int(value) if isinstance(value, int) else value)
    else:
        raise TypeError(f"{name} must be text, an int or a UUID, got {type(value).__name__}")
    if not text:
        raise ValueError(f"{name} must not be empty")
    try:
        fits = len(text) <= LONGEST_ID and len(text.encode()) <= LONGEST_ID
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode text: {quoted(text)}") from None
    if not fits:
        raise ValueError(f"{name} must be at most {LONGEST_ID} bytes")
    return text


def checked_tags(tags: object) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise TypeError(f"tags must be a mapping such as {{'feature': 'search'}}, got {type(tags).__name__}")
    if len(tags) > MOST_TAGS:
        raise ValueError(f"tags can be at most {MOST_TAGS}, got {len(tags)}")
    return {
        identifier(name, "a tag's name"): identifier(value, "a tag's value") for name, value in tags.items()
    }
