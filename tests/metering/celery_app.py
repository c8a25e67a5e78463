"""A Celery worker whose broker and ledger are one Redis. `REDIS_URL` and `PROVIDER_URL` say where."""

import os

from celery import Celery

from redislimits import Limiter, Total, TurnClosed
from tests.metering.common import CHAT, HELLO, PRICES

REDIS_URL = os.environ["REDIS_URL"]

app = Celery(broker=REDIS_URL, backend=REDIS_URL)
limiter = Limiter(REDIS_URL, [Total(usd=1, messages=10)], prices=PRICES, timeout=10)
http = limiter.http_client(base_url=os.environ["PROVIDER_URL"], trust_env=False)


@app.task(name="finish")
def finish(ticket):
    try:
        turn = limiter.resume(ticket)
    except TurnClosed:
        return "already taken"
    with turn:
        return http.post(CHAT, json={"model": "m", "messages": HELLO}).json()["choices"][0]["message"][
            "content"
        ]
