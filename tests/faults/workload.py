"""The policy that replicas run and the audit reads. Amounts are micro-dollars, and a token costs one."""

from redislimits import Price, Rolling, Total, TurnRules

RESERVATION = 1000
USER_CEILING, ORG_CEILING = 8_000, 20_000
USERS_IN_AN_ORG = 3
LEASE = 30
PROMPT = "Tell me a story about a ledger. " * 4
LEAST_STEP = 100  # more than the prompt's estimate


def is_capped(name):
    """Capped users and orgs only run turns that keep to a reservation. The others may overshoot."""
    return name.startswith("capped")


def options(**overrides):
    def ceiling(amount):
        return lambda who: amount / 1e6 if is_capped(who.scopes["org"]) else None

    windows = [
        Total(usd=ceiling(USER_CEILING), messages=10**9),
        Rolling("7d", tokens=10**12, messages=10**9),
        Total(usd=ceiling(ORG_CEILING), scope="org"),
        Total(usd=10**6, messages=10**9, scope="service"),
    ]
    prices = {"m": Price(input=1, output=1)}
    return {"windows": windows, "prices": prices, "turn": TurnRules(lease=f"{LEASE}s"), **overrides}
