from tests.model.limiter_machine import LimiterMachine
from tests.model.running import run


def test_the_limiter_agrees_with_the_model_on_one_server(server, capsys):
    run(lambda tally: LimiterMachine([server], tally), 4000, capsys)


def test_the_limiter_agrees_with_the_model_on_a_cluster(cluster, capsys):
    run(lambda tally: LimiterMachine(cluster.nodes, tally), 500, capsys)
