"""What a process keeps, and keeps doing, over many jobs."""

import asyncio
import gc
import weakref

from redislimits import AsyncLimiter, Total


def test_jobs_that_each_start_the_next_keep_no_chain_of_old_turns():
    limiter, turns = AsyncLimiter("memory://", []), []

    async def job(done):
        async with limiter.turn("anna") as turn:
            turns.append(weakref.ref(turn))
            if len(turns) < 50:
                tasks.append(asyncio.create_task(job(done)))
                del tasks[:-2]
            else:
                gc.collect()
                done.set_result(sum(each() is not None for each in turns))

    async def main():
        done = asyncio.get_running_loop().create_future()
        await job(done)
        return await done

    tasks = []
    assert asyncio.run(main()) <= 4


def test_a_turn_that_goes_on_in_another_event_loop_is_renewed_there():
    limiter = AsyncLimiter("memory://", [Total(usd=1)])
    turn = asyncio.run(limiter.begin("anna"))

    async def step():
        await turn.reserve("0.5")
        names = [task.get_name() for task in asyncio.all_tasks()]
        await turn.cancel()
        return names

    assert "redislimits-renewal" in asyncio.run(step())
