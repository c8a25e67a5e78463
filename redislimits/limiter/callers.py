"""Works out who a call is for: the keys of their subjects, and the ceilings that apply to them."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from redislimits.ledger import keys
from redislimits.ledger.plans import Ceilings
from redislimits.ledger.steps import Steps
from redislimits.policy.policy import Policy, budget_ceilings, checked_ceiling
from redislimits.policy.validation import suggestion
from redislimits.policy.who import Id, Scopes, Who, identifier

log = logging.getLogger("redislimits")


def _ask(function: Callable[[Who], Any], who: Who) -> Steps[Any]:
    answer = function(who)
    return (yield answer) if inspect.isawaitable(answer) else answer


class Caller:
    __slots__ = ("ceilings", "chat", "chat_text", "scopes", "subjects", "user")

    def __init__(
        self, policy: Policy, user: Id | None, chat: Id | None, scopes: Scopes | None, *, spends: bool
    ) -> None:
        """A call that `spends` must name every custom scope, so that none goes uncounted by accident."""
        self.user, self.chat = user, chat
        self.chat_text = None if chat is None else identifier(chat, "chat")
        self.scopes = (
            _checked_scopes(policy, scopes, spends) if scopes is not None or policy.custom_scopes else {}
        )
        self.ceilings = Ceilings(False, (None,) * len(policy.functions))

        namespace = policy.options.namespace
        home = keys.user(namespace, None if user is None else identifier(user, "user"))
        self.subjects = {"user": home}
        for scope in policy.scopes:
            if scope == "service":
                self.subjects[scope] = keys.service(namespace)
            elif scope == "chat" and self.chat_text is not None:
                self.subjects[scope] = keys.chat(home, self.chat_text)
            elif self.scopes.get(scope) is not None:
                self.subjects[scope] = keys.custom(namespace, scope, identifier(self.scopes[scope], scope))

    @property
    def who(self) -> Who:
        return Who(self.user, self.chat, dict(self.scopes))

    def look_up_ceilings(self, policy: Policy) -> Steps[None]:
        """Ask the application's functions. They are asked on every check, so a plan change acts at once."""
        options, who = policy.options, self.who
        try:
            if options.exempt and (yield from _ask(options.exempt, who)):
                self.ceilings = self.ceilings._replace(exempt=True)
            elif options.budget is not None:
                budget = (
                    (yield from _ask(options.budget, who)) if callable(options.budget) else options.budget
                )
                self.ceilings = Ceilings(False, tuple(budget_ceilings(budget).values()))
            else:
                values = []
                for window, unit in policy.functions:
                    value = (
                        (yield from _ask(window.ceilings[unit], who))
                        if window.scope in self.subjects
                        else None
                    )
                    values.append(checked_ceiling(value, unit, window.id))
                self.ceilings = Ceilings(False, tuple(values))
        except Exception:
            log.exception("Could not work out the ceilings of user %r", self.user)
            raise


def _checked_scopes(policy: Policy, scopes: Scopes | None, spends: bool) -> dict[str, Id | None]:
    if not isinstance(scopes, Mapping | None):
        raise TypeError(f"scopes must be a mapping such as {{'org': 'acme'}}, got {type(scopes).__name__}")
    given = dict(scopes or {})
    for scope in given.keys() - policy.custom_scopes:
        raise ValueError(
            f"no window has the custom scope {scope!r}, {suggestion(scope, policy.custom_scopes)}"
        )
    for scope in policy.custom_scopes:
        if spends and scope not in given:
            raise ValueError(f"scopes must give an id for {scope!r}, or None to skip its windows")
    return given
