"""The figures of a run, as the tables in docs/guarantees.md."""

from collections import Counter

from tests.faults.audit import FINDINGS

_LOSSES = {
    "kill_replica": "Replica killed",
    "fail_over": "Failover",
    "fail_over_lagging": "Failover, replication cut 0.2 s earlier",
}


def _dollars(micro):
    return f"${micro / 1e6:,.6f}"


def _table(heading, rows):
    lines = [heading, ["---", *["---:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _totals(outcomes):
    def row(label, measure, show="{:,}".format):
        values = [measure(outcome) for outcome in outcomes]
        return [label, *map(show, [*values, sum(values)])]

    def claims(label, measure, **show):
        return row(label, lambda outcome: sum(map(measure, outcome.claims)), **show)

    rows = [
        claims("Turns run", lambda claim: claim.ran),
        claims("of which degraded", lambda claim: claim.degraded),
        claims("Charges outside a turn", lambda claim: not claim.is_turn),
        claims("Refused by a ceiling", lambda claim: claim.outcome == "refused"),
        claims("Refused by an outage", lambda claim: claim.outcome == "unavailable"),
        claims("Writes answered with `None`", lambda claim: claim.waited),
        row("Ceilings filled", lambda outcome: outcome.audit.full),
        row("Faults", lambda outcome: outcome.faults.total()),
        claims("Spent", lambda claim: claim.spent, show=_dollars),
        row("Booked", lambda outcome: outcome.audit.booked, _dollars),
    ]
    for name in FINDINGS:
        count = lambda outcome, name=name: len(outcome.audit.findings.get(name, ()))  # noqa: E731
        rows.append(row(f"**{name.capitalize()}**", count))
    rows.append(
        row("Overshoot from holds lost in a failover", lambda o: o.audit.overshot_by_failover, _dollars)
    )
    return _table(["", *(outcome.name for outcome in outcomes), "All"], rows)


def _losses(outcomes, faults):
    lost = sum((outcome.audit.lost for outcome in outcomes), Counter())
    short = sum((outcome.audit.short for outcome in outcomes), Counter())
    times = faults + Counter(kill_replica=faults["kill_replica_in_outage"])
    rows = [
        [label, str(times[name]), f"{short[name]:,}", _dollars(lost[name])] for name, label in _LOSSES.items()
    ]
    return _table(["Loss", "Times", "Turns and charges short", "Not booked"], rows)


def report(outcomes):
    faults = sum((outcome.faults for outcome in outcomes), Counter())
    listed = ", ".join(f"{count} `{name}`" for name, count in sorted(faults.items()))
    return f"{_totals(outcomes)}\n\n{_losses(outcomes, faults)}\n\nFaults: {listed}."
