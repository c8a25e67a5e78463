"""A store for one process."""

import threading

from redislimits.policy.who import identifier
from redislimits.store.contract import OMITTED, Cost, StoreReading, Windows
from redislimits.store.records import EMPTY_RECORD, Record, charge_record, read_record


class MemoryStore:
    """A thread-safe dict of records. It keeps every key that it has seen."""

    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._lock = threading.Lock()

    def charge(
        self, key: str, tokens: int, at: int, windows: Windows, cost_micro_usd: Cost = OMITTED
    ) -> None:
        """Add spend to `key` at `at`, in epoch milliseconds. Give all of the key's windows each time.

        If a window has `usd`, `cost_micro_usd` is required. It is None for spend that has no price.
        """
        key = identifier(key, "key")
        with self._lock:
            record = self._records.get(key, EMPTY_RECORD)
            self._records[key] = charge_record(record, tokens, at, windows, cost_micro_usd)

    def read(self, key: str, windows: Windows, now: int) -> list[StoreReading]:
        """A reading of each window for `key`, in order, as of `now` in epoch milliseconds."""
        return read_record(self._records.get(identifier(key, "key"), EMPTY_RECORD), windows, now)
