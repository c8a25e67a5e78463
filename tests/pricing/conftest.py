import os

import pytest

from redislimits.pricing import Pricer
from tests.pricing.helpers import make_pricer
from tests.pricing.provider import serving

# LiteLLM would otherwise fetch these from GitHub.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"


@pytest.fixture
def pricer() -> Pricer:
    return make_pricer()


@pytest.fixture(scope="session")
def url():
    with serving() as address:
        yield address
