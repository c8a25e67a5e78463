"""The parts of a limiter that its turns use."""

from collections.abc import Callable

from redislimits.ledger.steps import Steps
from redislimits.limiter.background import Job, Worker
from redislimits.limiter.backlog import Backlog
from redislimits.limiter.booking import Booker
from redislimits.limiter.engine import Engine
from redislimits.limiter.metered_responses import MeteredResponses
from redislimits.limiter.renewal import Renewer
from redislimits.limiter.waiting import Waiters


class Runtime:
    def __init__(self, engine: Engine, worker: Callable[[Job, str], Worker]) -> None:
        self.engine = engine
        # Each has its own worker, so that renewal never waits for the backlog.
        self.backlog, self.renewer = Backlog(engine, worker), Renewer(engine, worker)
        self.booker = Booker(engine, self.backlog)
        self.metered = MeteredResponses()
        self.waiters = Waiters(engine.ledger.now, engine.policy.options.clock is not None)

    def keep_working(self) -> None:
        """Background tasks end with their event loop, so each call starts them again if there is work."""
        for job in self.backlog, self.renewer:
            if job.has_work:
                job.worker.wake()

    def wind_up(self, why: str = "the limiter closed while Redis was unavailable") -> Steps[None]:
        """Saves what open turns have spent, books what waits, and logs what cannot be booked."""
        wire = self.engine.ledger.wire
        wire.is_closing = True
        try:
            yield from self.renewer.save()
            yield from self.backlog.drain()
        finally:
            wire.is_closing = False
            self.backlog.abandon(why)
