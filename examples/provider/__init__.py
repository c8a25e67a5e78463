"""A stand-in for model providers, on loopback. It speaks their wire formats and keeps its own bill.

    with Provider(lambda request: Reply("Hello there.")) as provider:
        OpenAI(base_url=f"{provider.url}/v1", api_key="none").chat.completions.create(...)
        print(provider.usd)

Anthropic's, Gemini's and Azure's clients take `provider.url` itself. Nothing here imports redislimits, so
the bill is an independent check on the ledger.
"""

from examples.provider.bill import PRICES, Charge
from examples.provider.script import Reply, Request
from examples.provider.server import Provider

__all__ = ["PRICES", "Charge", "Provider", "Reply", "Request"]
