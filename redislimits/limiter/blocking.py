"""The blocking face. Background work runs on threads, which exist only while there is some."""

import contextlib
import inspect
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from redislimits.ledger.steps import Steps, T, afresh_after_fork
from redislimits.ledger.wire_sync import SyncWire
from redislimits.limiter import admin
from redislimits.limiter.admin import JournalEntry, Limits, UserSettings
from redislimits.limiter.base import BaseLimiter
from redislimits.limiter.events import ThresholdEvent
from redislimits.limiter.stream import Chunk, Stream
from redislimits.limiter.turn import BaseTurn
from redislimits.policy.amounts import Money
from redislimits.policy.readings import Spending
from redislimits.policy.who import Id, Scopes

log = logging.getLogger("redislimits")


class Turn(BaseTurn):
    """One request's spend. As a context manager it settles on exit, whatever happened inside."""

    _wire: SyncWire
    _streams: tuple[Stream[Any], ...] = ()

    def stream(
        self,
        chunks: Iterable[Chunk],
        *,
        model: str | None = None,
        provider: str | None = None,
        prompt: object = None,
        kind: str = "reply",
    ) -> Stream[Chunk]:
        """Pass a provider's stream through unchanged, and record it as one step."""
        stream = self._meter(partial(Stream, chunks), model, provider, prompt, kind)
        self._streams += (stream,)
        return stream

    def checkpoint(self) -> None:
        """Renew the lease, and save the spend so far in case this replica dies."""
        self._wire.run(self._checkpoint())

    def settle(self) -> Spending | None:
        """Charge what was recorded and free the hold. None during an outage: the charge then waits."""
        return self._finish(self._settle())

    def cancel(self) -> Spending | None:
        """For a turn that never reached the model: free the hold and return the message."""
        return self._finish(self._settle(cancel=True))

    def _finish(self, steps: Steps[T]) -> T:
        try:
            return self._wire.run(steps)
        finally:
            streams, self._streams = self._streams, ()
            for stream in streams:
                with contextlib.suppress(Exception):  # another thread may still be reading it
                    stream.close()

    def __enter__(self) -> Self:
        self._wire.run(self._admit())
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._finish(self._settle(failed=kind is not None, quiet=True))


class _Threads:
    def __init__(self) -> None:
        afresh_after_fork(self)

    def start_afresh(self) -> None:
        self.lock, self.wake = threading.Lock(), threading.Event()
        self.keeper: threading.Thread | None = None
        self.callbacks: ThreadPoolExecutor | None = None


def _tell(callback: Callable[[ThresholdEvent], Any], event: ThresholdEvent) -> None:
    try:
        if inspect.iscoroutine(result := callback(event)):
            result.close()
            raise TypeError("on_threshold is a coroutine function, which only AsyncLimiter can await")
    except Exception:
        log.exception("on_threshold failed for %r", event)


class Limiter(BaseLimiter[Turn]):
    """Keeps turns inside their windows' ceilings. One instance serves all of a process's threads."""

    _turn_class = Turn

    def begin(
        self,
        user: Id | None = None,
        chat: Id | None = None,
        *,
        scopes: Scopes | None = None,
        model: str | None = None,
        provider: str | None = None,
        prompt: object = None,
        reserve_usd: Money = 0,
        reserve_tokens: int = 0,
        message: bool = True,
        check: bool = True,
    ) -> Turn:
        """Admit a turn now, or raise `LimitExceeded`."""
        turn = self.turn(
            user, chat, scopes=scopes, model=model, provider=provider, prompt=prompt,
            reserve_usd=reserve_usd, reserve_tokens=reserve_tokens, message=message, check=check,
        )  # fmt: skip
        return turn.__enter__()

    def charge(
        self,
        usage: object = None,
        *,
        user: Id | None = None,
        chat: Id | None = None,
        scopes: Scopes | None = None,
        model: str | None = None,
        provider: str | None = None,
        usd: Money | None = None,
        kind: str = "reply",
        id: Id | None = None,
    ) -> Spending | None:
        """Book finished spend, with no check and no message. An `id` counts once in `dedupe_for`."""
        return self._wire.run(self._charge(usage, user, chat, scopes, model, provider, usd, kind, id))

    def spending(
        self, user: Id | None = None, chat: Id | None = None, *, scopes: Scopes | None = None
    ) -> Spending:
        """Read every window that applies, without using any allowance."""
        return self._wire.run(self._desk.spending(user, chat, scopes))

    def set_user_settings(
        self, user: Id | None, *, limits: Limits | None = None, blocked: bool | None = None
    ) -> UserSettings:
        """Block a user or give them ceilings of their own. What is left out stays as it is."""
        return self._wire.run(admin.user_settings(self._desk, user, limits, blocked))

    def get_user_settings(self, user: Id | None) -> UserSettings:
        return self._wire.run(admin.user_settings(self._desk, user))

    def reset_window(
        self, window_id: str, *, user: Id | None = None, chat: Id | None = None, scopes: Scopes | None = None
    ) -> None:
        """Stop counting the spend and debt so far, in this window alone."""
        self._wire.run(admin.reset_window(self._desk, window_id, user, chat, scopes))

    def history(
        self, user: Id | None, *, chat: Id | None = None, limit: int | None = 100
    ) -> list[JournalEntry]:
        """The user's journal, newest first."""
        return self._wire.run(admin.history(self._desk, user, chat, limit))

    def flush(self) -> bool:
        """Try now to book the writes that an outage left waiting. True if none is left."""
        return self._wire.run(self._keeper.backlog.drain())

    def close(self) -> None:
        """Flush, log whatever is left, wait for threshold callbacks, and disconnect."""
        threads = self._threads
        self._wire.run(self._keeper.close())
        keeper = threads.keeper
        threads.wake.set()
        if keeper:
            keeper.join(self._wire.timeout)
        callbacks, threads.callbacks = threads.callbacks, None
        if callbacks:
            callbacks.shutdown()
        self._wire.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _connect(self, redis: Any, timeout: float) -> SyncWire:
        self._wire, self._threads = SyncWire(redis, timeout), _Threads()
        return self._wire

    def _last_try(self) -> None:
        with contextlib.suppress(RuntimeError):  # some Pythons start no thread at exit
            self.flush()

    def _announce(self, event: ThresholdEvent) -> None:
        threads, callback = self._threads, self._desk.policy.options.on_threshold
        assert callback
        with threads.lock:
            threads.callbacks = threads.callbacks or ThreadPoolExecutor(1, "redislimits-thresholds")
            try:
                threads.callbacks.submit(_tell, callback, event)
                return
            except RuntimeError:  # the process is exiting
                pass
        _tell(callback, event)

    def _rouse(self, now: bool) -> None:
        threads = self._threads
        if now:
            threads.wake.set()
        with threads.lock:
            if threads.keeper is None:
                keeper = threading.Thread(target=self._keep, name="redislimits-keeper", daemon=True)
                keeper.start()
                threads.keeper = keeper

    def _keep(self) -> None:
        threads = self._threads
        while True:
            threads.wake.wait(self._wire.run(self._keeper.round()))
            threads.wake.clear()
            with threads.lock:
                if not self._keeper.has_work:
                    threads.keeper = None
                    return
