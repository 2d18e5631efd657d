"""When time leaps past both a waiter's turn and its deadline, the turn came first."""

import pytest

from distlimit_async import RateLimitExceeded, SlidingWindowLog
from distlimit_async.testing import ManualClock
from tests.waiting.crowd import RealisticClock

pytestmark = pytest.mark.parametrize("clock", [ManualClock, RealisticClock], indirect=True)


@pytest.mark.parametrize("seconds", [7.5, 10])
async def test_all_whose_turn_came_in_time_are_admitted(drained, crowd, seconds):
    limiter = await drained(SlidingWindowLog(3, 5))
    await crowd.join("abc", limiter, max_wait=7)
    await crowd.run(seconds, step=seconds)
    assert crowd.served == dict.fromkeys("abc", seconds)


async def test_those_behind_one_that_must_go_on_waiting_give_up_at_once(drained, crowd):
    limiter = await drained(SlidingWindowLog(3, 5))
    await crowd.join("ab", limiter, max_wait=12)
    await crowd.join(["patient"], limiter, cost=2)
    await crowd.join("c", limiter, max_wait=12)
    await crowd.run(20, step=20)
    assert crowd.served == {"a": 20, "b": 20}
    when, error = crowd.failed["c"]
    assert (when, type(error)) == (20, RateLimitExceeded)
