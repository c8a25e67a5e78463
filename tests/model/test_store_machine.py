from tests.model.running import run
from tests.model.store_machine import StoreMachine


def test_the_store_agrees_with_the_pure_functions_on_one_server(server, capsys):
    run(lambda tally: StoreMachine([server], tally), 2500, capsys)


def test_the_store_agrees_with_the_pure_functions_on_a_cluster(cluster, capsys):
    run(lambda tally: StoreMachine(cluster.nodes, tally), 200, capsys)
