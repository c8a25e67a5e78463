"""A status as a person reads it: the bars, the verdict, and the commands that lift a refusal."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from rich.text import Text

from redislimits import Reading
from redislimits.cli.output import Line, amount, columns, console, local, quantity, shell, span, styled
from redislimits.cli.session import Session
from redislimits.cli.status import Gauge, Refusal, Status
from redislimits.cli.subject import Subject, options_for
from redislimits.policy.policy import Policy, Spec

_BAR = 12


def bar(gauge: Gauge, warn_at: float) -> Text:
    """Spent, held and free, and the share that is spent."""
    if gauge.limit is None:
        return styled("no ceiling", "dim")
    taken = float((gauge.spent + gauge.held) / gauge.limit) if gauge.limit else 1
    spent, used = (min(_BAR, max(int(share * _BAR), share > 0)) for share in (gauge.share, taken))
    marks = "#+." if console().options.ascii_only else "█▒░"
    colour = "red" if gauge.share >= 1 else "yellow" if gauge.share >= warn_at else "green"
    return Text.assemble(
        (marks[0] * spent, colour),
        (marks[1] * (used - spent), "cyan"),
        (marks[2] * (_BAR - used), "dim"),
        f" {int(round(gauge.share * 100, 9)):>3}%",  # rounded down: 100% means full
    )


def spent_text(reading: Reading, gauge: Gauge) -> str:
    return amount(gauge.spent, gauge.unit) + ("+" if reading.cost_unknown and gauge.unit == "usd" else "")


def ceiling_text(gauge: Gauge) -> str:
    return "none" if gauge.limit is None else quantity(gauge.limit, gauge.unit)


def _resets(window: Spec, reading: Reading, now: datetime) -> str:
    if reading.resets_at:
        return f"in {span((reading.resets_at - now).total_seconds())}"
    return {"rolling": "rolling", "first_use": "not open"}.get(window.kind, "by hand")


def _table(policy: Policy, readings: Iterable[Reading], now: datetime) -> list[Text]:
    rows: list[list[Line]] = []
    for reading in readings:
        window = policy.by_id[reading.id]
        for gauge in (Gauge.of(reading, unit) for unit in window.ceilings):
            rows.append(
                [
                    reading.id,
                    bar(gauge, policy.options.warn_at),
                    spent_text(reading, gauge),
                    ceiling_text(gauge),
                    amount(gauge.held, gauge.unit) if gauge.held else "",
                    amount(gauge.carried, gauge.unit) if gauge.carried else "",
                    _resets(window, reading, now),
                    "" if window.enforce else "not enforced",
                ]
            )
    return columns(["window", "", ">spent", "ceiling", ">held", ">debt", "resets", ""], rows)


def _cause(policy: Policy, status: Status, refusal: Refusal) -> str:
    if refusal.reason == "blocked":
        return "an operator blocked this user."
    if refusal.window_id is None or refusal.unit is None:
        running = quantity(status.running or 0, "turns")
        return f"{running} running, and max_concurrent is {status.max_concurrent}."
    reading = next(each for each in status.windows if each.id == refusal.window_id)
    gauge = Gauge.of(reading, refusal.unit)
    cause = f"{reading.id} has spent {amount(gauge.spent, gauge.unit)} of {ceiling_text(gauge)}"
    if gauge.carried:
        cause += f", of which {amount(gauge.carried, gauge.unit)} is debt"
    if refusal.reason == "reserve" and gauge.held:
        cause += f", and running turns hold {amount(gauge.held, gauge.unit)}"
    if refusal.reason == "reserve" and gauge.remaining:
        cause += f"; a turn needs {amount(policy.rules.min_remaining_usd)} left"
    return cause + "."


def _outlook(policy: Policy, status: Status, refusal: Refusal) -> str | None:
    if refusal.reason == "blocked":
        return None
    reading = next((each for each in status.windows if each.id == refusal.window_id), None)
    if reading is None or reading.reason is None:
        lease = span(policy.rules.lease.total_seconds())
        return f"It lifts as those turns settle, or {lease} after their replica dies."
    if (
        reading.period == "first_use"
        and reading.start is None
        and (reading.carried_usd or reading.carried_tokens)
    ):
        return "The next request opens a window, which pays off some of the debt."
    if refusal.resets_at is None:
        return "Waiting will not lift it."
    return f"It resets at {local(refusal.resets_at, policy.by_id[reading.id].time_zone)}."


def _fixes(session: Session, subject: Subject, status: Status, refusal: Refusal) -> Iterator[str]:
    def command(name: str, arguments: list[str], options: list[str]) -> str:
        if any(word.startswith("-") for word in arguments):
            return shell("redislimits", name, *options, *session.options, "--", *arguments)
        return shell("redislimits", name, *arguments, *options, *session.options)

    if refusal.reason == "blocked":
        named = subject.user is not None
        yield command("unblock", [subject.user or ""] if named else [], [] if named else ["--anonymous"])
    reading = next((each for each in status.windows if each.id == refusal.window_id), None)
    if reading is None or reading.reason is None or refusal.unit is None:
        return
    window, gauge = session.policy.by_id[reading.id], Gauge.of(reading, refusal.unit)
    if gauge.spent and gauge.limit:
        yield command("reset", [window.id], subject.within(window).options())
    if (
        subject.user is not None
        and window.scope in ("user", "chat")
        and session.policy.options.budget is None
    ):
        unit = ["--unit", refusal.unit] if len(window.ceilings) > 1 else []
        yield command("limit", [subject.user, window.id, "VALUE"], unit)


def _room(policy: Policy, status: Status) -> Iterator[str]:
    """A refusal can also come from the size of a reservation, which only the application knows."""
    for unit in ("usd", "tokens"):
        enforced = [reading for reading in status.windows if policy.by_id[reading.id].enforce]
        left = {each.id: room for each in enforced if (room := Gauge.of(each, unit).remaining) is not None}
        if left:
            least = min(left, key=left.__getitem__)
            yield f"{quantity(left[least], unit)} ({least})"


def verdict(session: Session, subject: Subject, status: Status) -> list[Line]:
    policy = session.policy
    lines: list[Line] = []
    for refusal in status.refusals:
        label = styled(f"Refused ({refusal.reason}): ", "bold red")
        lines.append(Text.assemble(label, styled(_cause(policy, status, refusal))))
        if outlook := _outlook(policy, status, refusal):
            lines.append(f"  {outlook}")
        lines += [styled(f"  {fix}", "cyan") for fix in _fixes(session, subject, status, refusal)]
    if not lines:
        room = " and ".join(_room(policy, status))
        admitted = "A turn would be admitted" if subject.is_person else "These windows would admit a turn"
        lines.append(
            Text.assemble(
                (admitted, "bold green"), styled(f", if it reserves at most {room}." if room else ".")
            )
        )
    for window in policy.windows if subject.is_person else ():
        if window.scope not in subject.reach:
            needed = options_for(window).removeprefix("--user USER ")
            lines.append(styled(f"Not read: {window.id}, which needs {needed}.", "yellow"))
    return lines


def status_page(session: Session, subject: Subject, status: Status) -> list[Line]:
    notes: list[Line] = []
    if subject.is_person and not session.has_keys(subject.user):
        notes.append(styled("Nothing is stored for this user. Are the id and the namespace right?", "yellow"))
    if status.running:
        most = f" of {status.max_concurrent}" if status.max_concurrent else ""
        notes.append(f"Running turns: {status.running}{most}.")
    if status.limits:
        notes.append(f"Personal ceilings: {', '.join(status.limits)}.")
    if any(reading.cost_unknown for reading in status.windows):
        notes.append("Dollars marked + are a lower bound: some of the spend had no price.")
    heading = Text.assemble(styled(str(subject), "bold"), styled(f"  {session.where()}", "dim"))
    table = _table(session.policy, status.windows, session.now()) if status.windows else []
    return [heading, "", *table, "", *notes, *verdict(session, subject, status)]
