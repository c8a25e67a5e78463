"""What the scripts are told about the policy. It is packed once, not on every call."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgpack

from redislimits.ledger import keys
from redislimits.ledger.ledger import Job, Keys
from redislimits.policy.amounts import to_micro
from redislimits.policy.durations import DAY, MILLISECOND
from redislimits.policy.policy import Policy, Spec


class Ceilings(NamedTuple):
    """What the application's functions said about one caller, in the order of `Policy.functions`."""

    exempt: bool
    values: tuple[int | None, ...]


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


class Plan:
    """The windows of some scopes, as lua/lib/books.lua reads them."""

    def __init__(self, policy: Policy, scopes: tuple[str, ...], ceilings: Ceilings) -> None:
        self._policy, self._scopes, self._ceilings = policy, scopes, ceilings
        self.windows = tuple(window for scope in scopes for window in policy.windows if window.scope == scope)
        self._cached = (1.0, 0.0, b"")  # from when, until when, and the bytes

    def packed(self, now: int) -> bytes:
        since, until, data = self._cached
        if not since <= now < until:
            calendars = [window.periods for window in self.windows if window.periods]
            since = max((periods.start(now) for periods in calendars), default=float("-inf"))
            until = min((periods.start(now, 1) for periods in calendars), default=float("inf"))
            data = msgpack.packb(self._describe(now))
            self._cached = since, until, data
        return data

    def _describe(self, now: int) -> dict[str, Any]:
        options, rules = self._policy.options, self._policy.rules
        return _present(
            {
                "subjects": [self._subject(scope, now) for scope in self._scopes],
                "home": self._scopes[0] == "user",
                "carries": any(window.carry for window in self.windows),
                "exempt": self._ceilings.exempt,
                "dedupe": options.dedupe_for // MILLISECOND,
                "lease": rules.lease // MILLISECOND,
                "journal_for": options.journal_for and options.journal_for // MILLISECOND,
                "journal_max": options.journal_max,
                "min_remaining": to_micro(rules.min_remaining_usd),
                "max_concurrent": rules.max_concurrent,
                "thresholds": [repr(share) for share in self._policy.thresholds],
            }
        )

    def _subject(self, scope: str, now: int) -> dict[str, Any]:
        windows = [window for window in self.windows if window.scope == scope]
        spans = [each.periods.mean_length + DAY if each.periods else each.width or 0 for each in windows]
        optional = {
            "width": max((each.width or 0 for each in windows if each.kind == "rolling"), default=0),
            "lasting": any(each.carry or each.kind == "total" for each in windows),
            "limits_messages": any("messages" in each.ceilings for each in windows),
            "personal": scope in ("user", "chat") and self._policy.options.budget is None,
        }
        described = [self._window(window, now) for window in windows]
        return {"windows": described, "span": max(spans, default=0), **_present(optional)}

    def _window(self, window: Spec, now: int) -> dict[str, Any]:
        fields = _present(
            {
                "name": keys.counters(window),
                "kind": window.kind,
                "width": window.periods.mean_length if window.periods else window.width,
                # The neighbouring periods too, in case Redis's clock is in one of them.
                "bounds": window.periods and [window.periods.start(now, later) for later in (-1, 0, 1, 2)],
                "carry": window.carry,
                "shadow": not window.enforce,
            }
        )
        for unit, limit in window.ceilings.items():
            if callable(limit):
                limit = self._ceilings.values[self._policy.functions.index((window, unit))]
            fields[unit] = False if limit is None or self._ceilings.exempt else limit
        return fields


@lru_cache(1024)  # a turn's settle finds what its admission made
def _keys(subjects: tuple[str, ...], home: bool) -> Keys:
    names = [subjects[0] + keys.RECEIPTS]
    names += [subject + suffix for subject in subjects for suffix in ("", *keys.SIBLINGS)]
    if home:
        names += subjects[0] + keys.JOURNAL, subjects[0] + keys.SETTINGS
    return Keys(names)


class Part(Job):
    """The subjects of a call that one script covers."""

    __slots__ = ("subjects",)
    plan: Plan

    def __init__(self, plan: Plan, subjects: dict[str, str]) -> None:
        names = _keys(tuple(subjects.values()), "user" in subjects)
        Job.__init__(self, plan, names, len(subjects) > 1 + ("chat" in subjects))
        self.subjects = subjects


class Planner:
    def __init__(self, policy: Policy) -> None:
        self._plan = lru_cache(1024)(lambda scopes, ceilings: Plan(policy, scopes, ceilings))

    def parts(self, subjects: dict[str, str], ceilings: Ceilings, clustered: bool) -> list[Part]:
        """One part on a single server; on a cluster, one per hash tag. The user's comes first.

        `subjects` gives the hash key of each scope, starting with the user's if that is among them.
        """
        if not clustered:
            return [Part(self._plan(tuple(subjects), ceilings), subjects)]
        by_tag: dict[str, dict[str, str]] = {}
        for scope, key in subjects.items():
            by_tag.setdefault(key[: key.index("}")], {})[scope] = key
        return [Part(self._plan(tuple(group), ceilings), group) for group in by_tag.values()]
