"""Budgets for Starlette and FastAPI applications, and the notice that shows them in a browser."""

try:
    import starlette  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        'redislimits.web needs Starlette: install redislimits with its "web" extra, redislimits[web]'
    ) from error

from redislimits.web.routes import install
from redislimits.web.streaming import TurnResponse

__all__ = ["TurnResponse", "install"]
