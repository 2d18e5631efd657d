"""A crowd of waiters leaves its event loop to others between parts of its work."""

import asyncio

import anyio
import pytest

from distlimit_async import AsyncLimiter, MemoryBackend, TokenBucket
from distlimit_async._engine.waiting import budget

CROWD, STEPS = 200, 20


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "_STEPS", STEPS)


async def largest_leap(measure, goal):
    """How much `measure` changed in one iteration of the loop, on its way to the goal."""
    largest, last = 0, measure()
    for _ in range(10 * CROWD):
        await asyncio.sleep(0)
        largest, last = max(largest, abs(measure() - last)), measure()
    assert last == goal
    return largest


@pytest.mark.parametrize("keys", [1, CROWD])
async def test_it_arrives_and_wakes_a_part_at_a_time_and_in_order(clock, keys):
    limit = CROWD // keys
    limiter = AsyncLimiter(f"{limit}/hour", MemoryBackend(clock=clock), name="n")
    for key in range(keys):
        await limiter.charge(str(key), cost=limit)
    served = []

    async def call(number):
        await limiter.acquire(str(number % keys), max_wait=7200)
        served.append(number)

    tasks = [asyncio.create_task(call(number)) for number in range(CROWD)]
    assert await largest_leap(lambda: limiter.waiters, CROWD) <= 2 * STEPS
    clock.advance(3600)
    assert await largest_leap(lambda: len(served), CROWD) <= 2 * STEPS
    await asyncio.gather(*tasks)
    assert (served if keys == 1 else sorted(served)) == list(range(CROWD))


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_those_that_are_put_off_can_be_cancelled_or_served(library):
    limiter, served = AsyncLimiter(TokenBucket(1, 3600, burst=CROWD)), []

    async def call():
        served.append(await limiter.acquire("k"))

    async def main():
        await limiter.charge("k", cost=CROWD)
        for is_cancelled in True, False:
            async with anyio.create_task_group() as group:
                for _ in range(CROWD):
                    group.start_soon(call)
                while not limiter.waiters:
                    await anyio.lowlevel.checkpoint()
                if is_cancelled:
                    group.cancel_scope.cancel()
                else:
                    await limiter.reset("k")
            assert (len(served), limiter.waiters) == (0 if is_cancelled else CROWD, 0)

    anyio.run(main, backend=library)


def test_trio_can_end_while_cancelled_calls_are_still_put_off(monkeypatch):
    monkeypatch.setattr(budget, "_STEPS", 2)
    limiter = AsyncLimiter("1/hour")

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(CROWD):
                group.start_soon(limiter.acquire)
            while not limiter.waiters:
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()

    anyio.run(main, backend="trio")
    assert limiter.waiters == 0
