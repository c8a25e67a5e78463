from decimal import Decimal

import pytest

from redislimits import FirstUse, Limiter, LimitExceeded, Rolling, Total
from tests.limiter import trace

MINUTE, FIVE_MINUTES = Rolling("60s", tokens=400_000), FirstUse("5m", usd=6)


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([Total(usd=1000)], (19_366, 26_450_535, Decimal("96.796271"))),
        # MINUTE alone is in tests/reports/test_replay.py.
        ([FIVE_MINUTES], (13_906, 18_829_743, Decimal("69.933466"))),
        ([MINUTE, FIVE_MINUTES], (14_053, 18_763_016, Decimal("69.916277"))),
    ],
)
def test_the_trace_gives_its_known_totals(server, namespace, clock, windows, expected):
    witness = Total(usd=1000, id="all", enforce=False)  # so that the ledger itself does the adding
    options = {"prices": trace.PRICES, "namespace": namespace, "clock": clock, "timeout": 10}
    with Limiter(server.url, [*windows, witness], **options) as limiter:
        for moment, usage in trace.requests():
            clock.set(moment)
            try:
                with limiter.turn("anna", model="m") as turn:
                    turn.record(usage)
            except LimitExceeded:
                pass
        total = limiter.spending("anna")["all"]
    assert (total.spent_messages, total.spent_tokens, total.spent_usd) == expected
