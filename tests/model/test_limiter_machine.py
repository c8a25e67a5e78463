from tests.model.limiter_machine import LimiterMachine, OrdinaryMachine
from tests.model.running import run

# Without these, a run that passes would say little.
MUST_COME_UP = [
    "a refusal opened a window",
    "booked across a reset",
    "charge repeated",
    "debt changed late",
    "estimate refunded",
    "hold revived",
    "lease lapsed that very millisecond",
    "read: a day that is not 24 hours long",
    "refused: reserve",
    "settled after its estimate was billed",
    "threshold events",
    "wait: admitted at its end",
]


def test_the_limiter_agrees_with_the_model_on_one_server(server, capsys):
    tally = run(lambda tally: LimiterMachine([server], tally), 4000, capsys)
    assert [case for case in MUST_COME_UP if not tally[case]] == []


def test_the_limiter_agrees_with_the_model_on_ordinary_turns(server, capsys):
    tally = run(lambda tally: OrdinaryMachine([server], tally), 1200, capsys)
    assert tally["admitted"] > 50


def test_the_limiter_agrees_with_the_model_on_a_cluster(cluster, capsys):
    run(lambda tally: LimiterMachine(cluster.nodes, tally), 500, capsys)
