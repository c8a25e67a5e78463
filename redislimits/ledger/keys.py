"""The name of every key, and of the counters in a subject's hash."""

import re
from urllib.parse import quote, unquote

from redislimits.policy.durations import MILLISECOND, short_form
from redislimits.policy.policy import Spec

# What follows a subject's hash in a script's KEYS; see lua/lib/books.lua.
SIBLINGS = HOLDS, LEASES, LOG, RETURNED = ":holds", ":leases", ":log", ":returned"
RECEIPTS, JOURNAL, SETTINGS = ":receipts", ":journal", ":settings"

# Letters of any alphabet stay readable. Separators, globs, quotes and control characters do not.
_UNSAFE = re.compile(r"[^\w.@+=,~-]")


def escape(text: str) -> str:
    return text if text.isalnum() else _UNSAFE.sub(lambda match: quote(match[0], safe=""), text)


def user(namespace: str, user_id: str | None) -> str:
    return f"{namespace}:{{anonymous}}" if user_id is None else f"{namespace}:{{user:{escape(user_id)}}}"


def chat(user_key: str, chat_id: str) -> str:
    return f"{user_key}:chat:{escape(chat_id)}"


def service(namespace: str) -> str:
    return f"{namespace}:{{service}}"


def custom(namespace: str, scope: str, scope_id: str) -> str:
    return f"{namespace}:{{{scope}:{escape(scope_id)}}}"


def store(namespace: str, key: str) -> str:
    return f"{namespace}:{{@store:{escape(key)}}}"  # no scope's name starts with @


def subject_of(namespace: str, key: str) -> tuple[str, str | None, str | None] | None:
    """The (scope, id, chat) whose hash this key is, or None for any other key."""
    match = re.fullmatch(re.escape(namespace) + r":\{(\w[^:]*?)(?::([^:]+))?\}(?::chat:([^:]+))?", key)
    if not match:
        return None
    scope, subject_id, chat_id = (part and unquote(part) for part in match.groups())
    if chat_id:
        return "chat", subject_id, chat_id
    return "user" if scope == "anonymous" and not subject_id else scope, subject_id, None


def shape(kind: str, width: int) -> str:
    return f"{kind}-{short_form(width * MILLISECOND)}"


def counters(window: Spec) -> str:
    """A window's counters are named by its id and shape, so a reshaped window starts empty."""
    if window.periods:
        first_day = window.periods.week_starts_on if window.period == "week" else ""
        name = f"{window.period}{first_day}-{window.time_zone}"
    else:
        name = shape(window.kind, window.width) if window.width else window.kind
    return f"{escape(window.id)}/{name}"


def charge_receipt(user_key: str, charge_id: str) -> str:
    """A caller's id counts per user, and on a cluster it is also kept on slots that users share."""
    return f"{user_key[user_key.index('{') :]}:{escape(charge_id)}"
