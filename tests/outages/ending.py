"""Processes that end with a write still waiting: `python -m tests.outages.ending NAME`.

Each finds the server in LEDGER_URL. It refuses writes while the charge is made, and until the end unless
LEDGER_RETURNS is set. LEDGER_FACE says which kind of limiter is used. None of them closes it.
"""

import asyncio
import multiprocessing
import os
import signal
import sys

import redis.asyncio

from redislimits import AsyncLimiter, Limiter, Total
from tests.outages.common import documented

URL, FACE = os.environ["LEDGER_URL"], os.environ["LEDGER_FACE"]
ALERTS = {"thresholds": [0.01], "on_threshold": lambda event: print("alerted", file=sys.stderr)}
limiter = (Limiter if FACE == "sync" else AsyncLimiter)(URL, [Total(usd=100)], timeout=20, **ALERTS)


def refuse_writes(refuse):
    with redis.Redis.from_url(URL) as client:
        client.config_set("min-replicas-to-write", int(refuse))


async def charge():
    refuse_writes(True)
    spending = limiter.charge(usd=2, user="anna")
    assert (spending if FACE == "sync" else await spending) is None


def job():
    asyncio.run(charge())
    refuse_writes(not os.environ["LEDGER_RETURNS"])


def plain():
    job()


def terminated():
    exec(documented("import signal"), {})
    job()
    os.kill(os.getpid(), signal.SIGTERM)
    signal.pause()


def with_its_own_client():
    global limiter
    limiter = AsyncLimiter(redis.asyncio.Redis.from_url(URL), [Total(usd=100)], timeout=20)
    job()


def with_an_open_turn():
    global turn
    turn = limiter.begin("anna") if FACE == "sync" else asyncio.run(limiter.begin("anna"))
    turn.record(usd=2)


def child(method):
    process = multiprocessing.get_context(method).Process(target=job)
    process.start()
    process.join()
    assert process.exitcode == 0


def pool():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as workers:
        workers.submit(job).result()


def celery():
    import celery.signals

    app = celery.Celery(broker="memory://localhost", broker_transport_options={"polling_interval": 0.01})

    @app.task(name="work")
    def work():
        job()
        os.kill(os.getppid(), signal.SIGTERM)

    celery.signals.worker_ready.connect(lambda **_: work.delay(), weak=False)
    app.worker_main(["worker", "--pool=prefork", "--concurrency=1", "--without-mingle", "--without-gossip"])


def uvicorn():
    import socket

    import uvicorn
    from starlette.applications import Starlette

    from redislimits import web

    app = Starlette()
    web.install(app, limiter, spending_path=None)
    server = uvicorn.Server(uvicorn.Config(app, ws="none"))

    async def main(listener):
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            await asyncio.sleep(0.01)
        await charge()
        refuse_writes(not os.environ["LEDGER_RETURNS"])
        os.kill(os.getpid(), signal.SIGTERM)
        await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
