"""A count that has been emptied is like one that was never there, whatever the clock does."""

import pytest

from tests.support.timeline import resized


@pytest.mark.parametrize("verb", ["reset", "refund", "settle"])
async def test_it_does_not_hold_calls_back_after_the_clock_steps_back(make, clock, strategy, verb):
    limiter = make(resized(strategy, 1))
    permit = await limiter.acquire("k")
    match verb:
        case "reset":
            await limiter.reset("k")
        case "refund":
            await limiter.refund("k", cost=1)
        case "settle":
            await permit.settle(0)
    clock.advance(-10 * 86_400)
    for _ in range(3):
        assert await limiter.try_acquire("k")
        assert not await limiter.try_acquire("k")
        clock.advance(86_400)
