import pytest

from redislimits.store import AsyncRedisStore, RedisStore
from tests.awaited import Awaited


@pytest.fixture
def connect(backend, face):
    """`connect()` makes a replica's store. Those of one test share a ledger."""
    made = []

    def connect(namespace=backend.namespace):
        kind = RedisStore if face == "sync" else AsyncRedisStore
        store = kind(backend.target(face), namespace, timeout=10)
        made.append(store if face == "sync" else Awaited(store))
        return made[-1]

    yield connect
    for store in made:
        store.close()
