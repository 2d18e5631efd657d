"""When time leaps past both a waiter's turn and its deadline, the turn came first."""

import asyncio

import pytest

from distlimit_async import RateLimitExceeded, SlidingWindowLog
from distlimit_async.events import Queued
from distlimit_async.testing import ManualClock
from tests.support.servers import until
from tests.waiting.crowd import RealisticClock

on_both_clocks = pytest.mark.parametrize("clock", [ManualClock, RealisticClock], indirect=True)


@on_both_clocks
@pytest.mark.parametrize("seconds", [7.5, 10])
async def test_all_whose_turn_came_in_time_are_admitted(drained, crowd, seconds):
    limiter = await drained(SlidingWindowLog(3, 5))
    await crowd.join("abc", limiter, max_wait=7)
    await crowd.run(seconds, step=seconds)
    assert crowd.served == dict.fromkeys("abc", seconds)


@on_both_clocks
async def test_those_behind_one_that_must_go_on_waiting_give_up_at_once(drained, crowd):
    limiter = await drained(SlidingWindowLog(3, 5))
    await crowd.join("ab", limiter, max_wait=12)
    await crowd.join(["patient"], limiter, cost=2)
    await crowd.join("c", limiter, max_wait=12)
    await crowd.run(20, step=20)
    assert crowd.served == {"a": 20, "b": 20}
    when, error = crowd.failed["c"]
    assert (when, type(error)) == (20, RateLimitExceeded)


@pytest.mark.parametrize("seconds", [2, 5])
async def test_a_leap_as_it_begins_to_wait_does_not_count_against_it_twice(make, clock, seconds):
    def leap(event):
        if isinstance(event, Queued):
            clock.advance(seconds)

    limiter = make(SlidingWindowLog(1, 5), observers=[leap])
    await limiter.try_acquire("k")
    waiter = asyncio.create_task(limiter.acquire("k", max_wait=5))
    await until(lambda: limiter.waiters or waiter.done())
    clock.advance(5 - seconds)
    assert await waiter
