"""Times as they are typed on the command line."""

import re
from datetime import datetime

from redislimits.cli.output import Failure
from redislimits.errors import quoted
from redislimits.policy.durations import duration
from redislimits.reports.logs.times import Times


def moment(text: str, option: str, time_zone: str, now: datetime) -> datetime:
    """A date or a time, which is local unless it has a zone, or a duration before `now`."""
    text = text.strip()
    if text.lower() == "now":
        return now
    if re.fullmatch(r"([\d.]+ ?[a-z]+ ?)+(ago)?", text, re.IGNORECASE) and not re.search(
        r"\d{4} *$|\dT\d", text
    ):
        return now - duration(text.removesuffix("ago"), option)
    try:
        return Times(time_zone).read(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
    except ValueError:
        examples = "2026-10-07, '2026-10-07 14:30' or a duration such as 30d"
        raise Failure(f"{option} takes {examples}, got {quoted(text)}") from None
