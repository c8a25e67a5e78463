"""Programs that fork, run in processes of their own: `python -m tests.outages.forking NAME URL NAMESPACE`."""

import asyncio
import gc
import os
import sys
import traceback

from redislimits import AsyncLimiter, Limiter, TurnRules
from tests.outages.common import WINDOWS
from tests.servers import wait_until


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
        gc.collect()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def join(*children):
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)


def blocking(url, namespace):
    """$61 over 61 turns, one of which is open during the forks."""
    limiter = Limiter(url, WINDOWS, namespace=namespace, timeout=20, turn=TurnRules(lease="3s"))

    def turns():
        for _ in range(20):
            with limiter.turn("anna", reserve_usd=1) as turn:
                turn.record(usd=1)

    def child():
        turns()
        turn = limiter.begin("bob")
        turn.record(usd=7)
        wait_until(lambda: limiter.spending("bob")["total"].held_usd == 7, "a background checkpoint")

    with limiter, limiter.turn("anna") as open_turn:
        open_turn.record(usd=1)
        children = fork(turns), fork(child)
        turns()
        join(*children)


def from_a_running_loop(url, namespace):
    """$3, the last of it on a connection that was open during the fork."""
    limiter = AsyncLimiter(url, WINDOWS, namespace=namespace, timeout=5)

    async def charge():
        assert await limiter.charge(usd=1, user="anna") is not None

    async def main():
        await charge()
        join(fork(lambda: asyncio.run(charge())))
        await charge()
        await limiter.close()

    asyncio.run(main())


def with_a_backlog(url, namespace):
    """The child must neither book nor log its parent's $1."""
    with Limiter(url, WINDOWS, namespace=namespace, timeout=20) as limiter:
        assert limiter.charge(usd=1, user="anna") is None
        join(fork(lambda: limiter.flush() or sys.exit("the child inherited the backlog")))
        assert not limiter.flush()


def wsgi(url, namespace):
    """For gunicorn's --preload: the limiter has connections and a thread before the workers fork."""
    limiter = Limiter(url, WINDOWS, namespace=namespace, timeout=20)
    open_turn = limiter.begin("the master")

    def application(environ, start_response):
        with limiter.turn(environ["QUERY_STRING"], reserve_usd=1) as turn:
            turn.record(usd=1)
            spent = turn.settle()["total"].spent_usd
        start_response("200 OK", [])
        return [f"{os.getpid()} {spent} {open_turn.degraded}".encode()]

    return application


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
