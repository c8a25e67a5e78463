"""Who sells the models at an address."""

import re
from functools import lru_cache


@lru_cache(1024)
def seller_at(url: str) -> str | None:
    """The price table's id for the provider, or None for a gateway or a server of one's own."""
    if not url.startswith("https:"):  # no seller is, and the table is slow to import
        return None
    from genai_prices.data_snapshot import get_snapshot

    return next((each.id for each in get_snapshot().providers if re.match(each.api_pattern, url)), None)
