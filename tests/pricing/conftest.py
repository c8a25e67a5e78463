import pytest

from redislimits.pricing import Pricer
from tests.pricing.helpers import make_pricer


@pytest.fixture
def pricer() -> Pricer:
    return make_pricer()
