"""A short run of the harness, and proof that its audit can fail."""

import pytest

from redislimits import Limiter, Usage
from tests.faults.audit import HELD, MISSING, OVERSHOT, TWICE, audit
from tests.faults.claims import Claim, read_claims
from tests.faults.report import report
from tests.faults.run import run_stage
from tests.faults.stages import STAGES
from tests.faults.workload import USER_CEILING, options


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
def test_the_books_survive_one_fault_of_each_kind(needs_server, tmp_path, stage):
    outcome = run_stage(stage, tmp_path, seed=1, turns=500, faults=0)
    assert not outcome.problems, report([outcome])
    assert outcome.faults.keys() == set(stage.faults)
    assert outcome.audit.full > 0
    assert any(claim.outcome == "refused" for claim in outcome.claims)
    assert any(claim.waited for claim in outcome.claims)
    assert f"| Turns run | {sum(claim.ran for claim in outcome.claims):,} |" in report([outcome])


@pytest.fixture
def limiter(server, namespace):
    with Limiter(server.url, **options(namespace=namespace, timeout=20)) as limiter:
        yield limiter


@pytest.fixture
def findings(server, namespace):
    return lambda *claims: set(audit(server.url, list(claims), True, namespace=namespace).findings)


WHO = {"user": "capped0.0", "scopes": {"org": "capped0"}, "model": "m"}


def claim(key, spent, **fields):
    return Claim({key}, "capped0.0", "capped0", 0, spent=spent, **{"is_turn": False, **fields})


def test_the_audit_passes_a_true_ledger_and_finds_a_missing_charge(limiter, findings):
    limiter.charge(Usage(500), id="a", **WHO)
    assert findings(claim("a", 500)) == set()
    assert findings(claim("a", 500), claim("b", 1)) == {MISSING}


def test_the_audit_finds_a_doubled_charge_even_where_loss_is_excused(limiter, server, namespace, findings):
    for _ in range(2):
        limiter.charge(Usage(500), id="a", **WHO)
        server.client.delete(*server.client.keys(f"{namespace}:*:receipts"))
    assert findings(claim("a", 500)) == {TWICE}
    assert findings(claim("a", 500, excuse="fail_over")) == {TWICE}


def test_the_audit_finds_a_doubled_and_a_missing_charge_that_cancel_out(limiter, findings):
    limiter.charge(Usage(1000), id="a", **WHO)
    assert findings(claim("a", 500), claim("b", 500)) == {TWICE, MISSING}


def test_the_audit_finds_a_charge_that_only_a_shared_scope_took(limiter, findings):
    limiter.charge(Usage(500), id="a", **WHO)
    limiter.charge(Usage(500), id="a", **WHO | {"user": "another"})
    assert findings(claim("a", 500)) == {TWICE}


def test_the_audit_finds_a_hold_that_was_left(limiter, findings):
    turn = limiter.begin(**WHO, reserve_usd="0.001", message=False)
    assert findings(claim(turn.id, 0, is_turn=True, outcome="unavailable")) == {HELD}


def test_the_audit_finds_a_ceiling_that_was_passed(limiter, findings):
    limiter.charge(Usage(USER_CEILING + 1), id="a", **WHO)
    assert findings(claim("a", USER_CEILING + 1)) == {OVERSHOT}


def test_only_what_the_design_allows_to_be_lost_is_excused():
    def turn(key, at, *more):
        asking = {"event": "asking", "user": "u", "org": "o"}
        steps = [
            asking,
            {"event": "admitted", "id": key, "degraded": False},
            {"event": "spent", "amount": 500},
        ]
        return [{"key": key, "at": at, **step} for step in [*steps, *more]]

    events = [
        *turn("landed", 1, {"event": "settled", "landed": True}),
        *turn("flushed", 2, {"event": "settled", "landed": False}),
        {"event": "flushed", "key": None, "since": 3, "at": 3},
        *turn("unreplicated", 4, {"event": "settled", "landed": True}),
        *turn("waiting", 6, {"event": "settled", "landed": False}),
        *turn("open", 7, {"event": "saved", "amount": 500}, {"event": "spent", "amount": 200}),
    ]
    claims = read_claims(events, killed_at=8, failovers=[("fail_over", 3.5, 5)])
    bounds = [(each.least, each.most) for each in claims]
    assert bounds == [(500, 500), (500, 500), (0, 500), (0, 500), (500, 700)]
