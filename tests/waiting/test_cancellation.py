"""A waiter that is cancelled is not charged, and the queue moves on."""

import asyncio
import itertools

import anyio
import pytest

from distlimit_async import SlidingWindowLog, TokenBucket
from tests.support.timeline import remaining


async def by_task(call, hand_over):
    hand_over(asyncio.current_task().cancel)
    await call()


async def by_timeout(call, hand_over):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            hand_over(lambda: timeout.reschedule(0))
            await call()
            await asyncio.Event().wait()


async def by_scope(call, hand_over):
    with anyio.CancelScope() as scope:
        hand_over(scope.cancel)
        await call()


async def test_the_first_waiter_is_cancelled(drained, crowd):
    await crowd.join("abc", await drained(TokenBucket(1, 1)))
    await crowd.run(0.5)
    await crowd.cancel("a")
    await crowd.run(1.5)
    assert crowd.served == {"b": 1, "c": 2}


async def test_the_first_waiter_is_cancelled_in_the_tick_that_wakes_it(drained, crowd, clock):
    await crowd.join("abc", await drained(TokenBucket(1, 1)))
    clock.advance(1)
    await crowd.cancel("a")
    await crowd.run(1)
    assert crowd.served == {"b": 1, "c": 2}


async def test_a_cancelled_heavy_waiter_lets_light_ones_through_at_once(drained, crowd):
    limiter = await drained(TokenBucket(10, 10))
    await crowd.join(["heavy"], limiter, cost=10)
    await crowd.join("abc", limiter)
    await crowd.run(2)
    await crowd.cancel("heavy")
    assert crowd.served == {"a": 2, "b": 2}


async def test_the_last_waiter_to_go_leaves_no_claim(drained, make, crowd):
    limiter = await drained(TokenBucket(10, 10))
    await crowd.join(["heavy"], limiter, cost=10)
    await crowd.run(2)
    await crowd.cancel("heavy")
    assert await make(TokenBucket(10, 10)).try_acquire("k", cost=2)
    assert await limiter.try_acquire("other")


@pytest.mark.parametrize("means", [by_task, by_timeout, by_scope])
@pytest.mark.parametrize("limits", [1, 2])
@pytest.mark.parametrize("moment", ["on arrival", "at its turn"])
async def test_cancellation_at_every_await(make, crowd, clock, means, limits, moment):
    """Cancel after 0, 1, 2... ticks, until the call has finished before the cancellation."""
    strategies = [SlidingWindowLog(10, 60), TokenBucket(100, 3600)][:limits]
    for ticks in itertools.count():
        limiter, cancels, passed = make(strategies, name=f"after {ticks}"), [], []

        async def call(limiter=limiter, passed=passed):
            passed.append(await limiter.acquire("k", cost=4, max_wait=100))

        if moment == "at its turn":
            await limiter.charge("k", cost=10)
        task = asyncio.create_task(means(call, cancels.append))
        await asyncio.sleep(0)
        crowd.add(ticks, limiter, cost=3)
        if moment == "at its turn":
            await crowd.run()
            clock.advance(60)
        for _ in range(ticks):
            if not passed:
                await asyncio.sleep(0)
        too_late = bool(passed)
        cancels[0]()
        await asyncio.wait([task])
        await crowd.run()

        assert task.cancelled() or task.exception() is None
        assert ticks in crowd.served
        assert (await remaining(limiter))["1m"] == 7 - 4 * len(passed)
        assert limiter.waiters == 0
        if too_late:
            break
