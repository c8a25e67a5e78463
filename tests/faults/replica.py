"""A replica process: runs turns until its input closes, and records each step before or after taking it.

The work is written once, as coroutines. A blocking replica runs each on a thread of its own.
"""

import asyncio
import inspect
import itertools
import json
import logging
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import redis
import redis.asyncio

from redislimits import AsyncLimiter, LedgerUnavailable, Limiter, LimitExceeded, Usage
from tests.faults.workload import LEAST_STEP, PROMPT, RESERVATION, USERS_IN_AN_ORG, options

TIMEOUT = 0.5
WORKERS = 5


async def done(result):
    return await result if inspect.isawaitable(result) else result


def connect(face, target):
    if isinstance(target, str):
        return target
    sentinel = (redis if face == "sync" else redis.asyncio).Sentinel
    timeouts = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
    return sentinel([tuple(target["sentinel"])], **timeouts).master_for(target["service"])


class Replica:
    def __init__(self, face, target, name, seed, org, record):
        kind, client = Limiter if face == "sync" else AsyncLimiter, connect(face, target)
        self.strict = kind(client, **options(timeout=TIMEOUT))
        self.lenient = kind(client, **options(timeout=TIMEOUT, on_outage="admit"))
        self.face, self.name, self.seed, self.org = face, name, seed, org
        self.stopping = threading.Event()
        self._file = os.open(record, os.O_WRONLY | os.O_APPEND)

    def note(self, event, key=None, **fields):
        """One unbuffered write, so that a kill loses nothing of the record."""
        line = json.dumps({"event": event, "key": key, "at": time.monotonic(), **fields})
        os.write(self._file, f"{line}\n".encode())

    async def admit(self, limiter, user, org, reserve):
        """Returns the turn's key in the record, and the turn if it was admitted."""
        turn = limiter.turn(user, scopes={"org": org}, model="m", prompt=PROMPT, reserve_usd=reserve / 1e6)
        key = turn.id
        self.note("asking", key, user=user, org=org, org_number=self.org)
        try:
            await done(turn.__enter__() if self.face == "sync" else turn.__aenter__())
        except LimitExceeded as refusal:
            self.note("refused", key)
            if refusal.scope == "org" and org == f"capped{self.org}":
                self.org += 1
            return key, None
        except LedgerUnavailable:
            self.note("unavailable", key)
            await asyncio.sleep(0.02)
            return key, None
        self.note("admitted", key, id=turn.id, degraded=turn.degraded)
        return key, turn

    def spend(self, key, turn, dice):
        tokens = dice.randint(LEAST_STEP, RESERVATION // 2)
        self.note("spent", key, amount=tokens)
        turn.record(Usage(tokens))

    async def finish(self, key, write, event="settled"):
        landed = await done(write) is not None
        self.note(event, key, landed=landed)
        if not landed:
            await asyncio.sleep(0.02)

    async def chat(self, limiter, user, org, dice):
        key, turn = await self.admit(limiter, user, org, RESERVATION)
        if turn and dice.random() < 0.03:
            await self.finish(key, turn.cancel(), "cancelled")
        elif turn:
            self.spend(key, turn, dice)
            if dice.random() < 0.1:
                await done(turn.checkpoint())
            self.spend(key, turn, dice)
            if dice.random() < 0.5:  # as the end of a `with` block does; `settle` then only reads
                await done((turn.__exit__ if self.face == "sync" else turn.__aexit__)(None, None, None))
            await self.finish(key, turn.settle())

    async def work(self, number):
        """Every replica crowds into one capped org until it is full, and then moves on to the next."""
        dice = random.Random(f"{self.seed} {number}")
        for serial in itertools.count():
            if self.stopping.is_set():
                return
            member, choice = dice.randrange(USERS_IN_AN_ORG), dice.random()
            capped, free = f"capped{self.org}", f"free{self.org // 10}"
            if choice < 0.7:
                await self.chat(self.strict, f"{capped}.{member}", capped, dice)
            elif choice < 0.9:
                await self.chat(self.lenient, f"{free}.{member}", free, dice)
            else:
                key, user = f"{self.name}.{number}.{serial}", f"{free}.{member}"
                tokens = dice.randint(1, RESERVATION)
                self.note("charging", key, user=user, org=free, amount=tokens)
                who = {"user": user, "scopes": {"org": free}}
                await self.finish(key, self.lenient.charge(Usage(tokens), model="m", id=key, **who))

    async def linger(self):
        """Long turns, so that a kill finds one that has a checkpoint known to be saved, and more spend."""
        dice = random.Random(f"{self.seed} long")
        for serial in itertools.count():
            if self.stopping.is_set():
                return
            user = f"long-{self.name}.{serial}"
            key, turn = await self.admit(self.strict, user, user, 0)
            if turn:
                self.spend(key, turn, dice)
                await done(turn.checkpoint())
                try:
                    spending = await done(self.strict.spending(user, scopes={"org": user}))
                    self.note("saved", key, amount=int(spending["total"].held_usd * 10**6))
                except LedgerUnavailable:
                    pass
                self.spend(key, turn, dice)
                await asyncio.sleep(0.5)
                await self.finish(key, turn.settle())

    async def flush(self):
        since = time.monotonic()
        if empty := await done(self.strict.flush()) and await done(self.lenient.flush()):
            self.note("flushed", since=since)
        return empty

    async def keep_flushing(self):
        while not self.stopping.is_set():
            await self.flush()
            await asyncio.sleep(0.2)

    async def run(self):
        jobs = [*map(self.work, range(WORKERS)), self.linger(), self.keep_flushing()]
        if self.face == "sync":
            threads = ThreadPoolExecutor(len(jobs))
            jobs = [asyncio.wrap_future(threads.submit(asyncio.run, job)) for job in jobs]
        await asyncio.gather(*jobs)
        while not await self.flush():
            await asyncio.sleep(0.05)
        await done(self.strict.close())
        await done(self.lenient.close())


def main():
    logging.basicConfig(level=logging.ERROR)  # any error fails the run, but for this one from redis-py 6
    logging.getLogger("asyncio").addFilter(lambda record: "Unclosed ClusterNode" not in record.getMessage())
    replica = Replica(**json.loads(sys.argv[1]))
    threading.Thread(target=lambda: (os.read(0, 1), replica.stopping.set()), daemon=True).start()
    try:
        asyncio.run(replica.run())
    finally:
        replica.stopping.set()


if __name__ == "__main__":
    main()
