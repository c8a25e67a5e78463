"""The responses that metered clients have billed, so that one recorded by hand as well counts once."""

import logging
from collections import OrderedDict
from typing import NamedTuple

from redislimits.pricing import Usage
from redislimits.pricing.report import joined

log = logging.getLogger("redislimits")

_REMEMBERED = 10_000

_NO_ID = (
    "Usage with no response id was recorded in a turn that has metered calls. If it is the usage of one of "
    "those, it now counts twice: record the whole response, or nothing."
)
_OTHER_TURN = (
    "A response was recorded in one turn, but a metered client had billed it to another, where it stays. "
    "Make the call inside the turn's `with` block, or inside turn.activate()."
)


class _Billed(NamedTuple):
    owner: object
    input_tokens: int | None  # unless they are an estimate


class MeteredResponses:
    """One limiter's latest. An `owner` is any object that stands for a turn."""

    def __init__(self) -> None:
        self._billed: OrderedDict[str, _Billed] = OrderedDict()
        self._warned: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._billed)

    def add(self, owner: object, usage: Usage) -> None:
        if usage._response_id:
            self._billed[usage._response_id] = _Billed(
                owner, None if usage._estimated else usage.input_tokens
            )
            if len(self._billed) > _REMEMBERED:
                self._billed.popitem(last=False)

    def others(self, owner: object, usage: Usage) -> Usage | None:
        """The responses in `usage` that are yet to be billed. A turn with no metered ones has no `owner`."""
        responses = usage._responses()
        new = [each for each in responses if not self._has(owner, each)]
        if len(new) == len(responses):
            return usage
        return Usage._from_report(joined([each._report for each in new if each._report])) if new else None

    def _has(self, owner: object, usage: Usage) -> bool:
        if usage._response_id is None:
            if owner:
                self._warn_once(_NO_ID)
            return False
        billed = self._billed.get(usage._response_id)
        if billed is None or billed.owner is owner:
            return billed is not None
        if billed.input_tokens not in (None, usage.input_tokens) and not usage._estimated:
            return False  # some servers have only a few ids, and use them again
        self._warn_once(_OTHER_TURN)
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)
