"""A process lets go of the amounts that are no longer in force."""

import gc

import pytest

from distlimit_async._engine.in_force import Period


@pytest.mark.parametrize(
    "change",
    [
        lambda limiter: limiter.override("k", 500, seconds=30),
        lambda limiter: limiter.scale(0.5, seconds=30),
    ],
    ids=["override", "scale"],
)
async def test_memory_does_not_grow_with_the_number_of_changes(make, clock, change):
    limiter = make("1000/second")
    for _ in range(40):
        await change(limiter)
        assert await limiter.try_acquire("k")
        clock.advance(20)
    gc.collect()
    periods = [each for each in gc.get_objects() if type(each) is Period]
    assert 0 < sum(each.own_tier is limiter._tier for each in periods) < 20
