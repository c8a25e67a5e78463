"""One operation on its way to an answer."""

from typing import Any, Generic

from redislimits.errors import LedgerUnavailable
from redislimits.ledger.calls import Operation, Reply, Request
from redislimits.ledger.jobs import Job

TRY_LIFE = 30_000  # ms for which Redis accepts one try of a write


class Expired(LedgerUnavailable):
    """A write came after its deadline, when Redis could no longer tell whether an earlier try had landed."""


class Submission(Generic[Reply]):
    """One operation on one job. Once it `is_done`, it has a `reply` or an `error`."""

    __slots__ = ("error", "force", "is_done", "job", "operation", "reply", "request", "restamps", "unswept")
    reply: Reply

    def __init__(
        self, operation: Operation[Request, Reply], job: Job, request: Request, force: bool = False
    ) -> None:
        self.operation, self.job = operation, job
        self.request: Any = request
        self.force = force  # try even a server that is known to hang
        self.error: Exception | None = None
        self.is_done = False
        self.restamps = self.unswept = 0

    def may_restamp(self, now: int, seconds: float) -> bool:
        """A try came too late, and Redis has no receipt for it."""
        job, left_at = self.job, now - seconds * 1000
        if now < job.deadline:  # so no try landed, and none can any more
            return self.operation.ends_turn or seconds * 1000 < TRY_LIFE
        return not job.in_doubt and left_at >= job.deadline  # our guess at the time was wrong
