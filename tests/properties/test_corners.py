"""Every strategy agrees with its model at the corners of the stated ranges, on every backend."""

from datetime import timedelta
from itertools import product

import pytest

from distlimit_async import (
    CalendarWindow,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from tests.properties.histories import MOST, YEAR
from tests.properties.model import micros, model_of
from tests.support.timeline import admitted

AMOUNTS = 1, MOST
PERIODS = timedelta(milliseconds=1), timedelta(days=365), timedelta(days=366)
CENTURY = timedelta(days=36_525)


def corners(kind, **options):
    return [kind(amount, period, **options) for amount, period in product(AMOUNTS, PERIODS)]


def buckets(stepwise):
    """With the least burst, and with the largest that refills within a century."""
    return [
        TokenBucket(amount, period, burst=burst, stepwise=stepwise)
        for amount, period in product((1, 7, MOST), PERIODS)
        for burst in (1, min(amount * (CENTURY // period), MOST))
    ]


CORNERS = {
    "bucket": buckets(stepwise=False),
    "stepwise": buckets(stepwise=True),
    "leaky": corners(LeakyBucket),
    "fixed": corners(FixedWindow),
    "first_call": corners(FixedWindow, start="first_call"),
    "calendar": [CalendarWindow(*each) for each in product(AMOUNTS, ("day", "month"))],
    "log": corners(SlidingWindowLog),
    "segments": corners(SlidingWindowLog, segments=1) + corners(SlidingWindowLog, segments=10_000),
    "counter": corners(SlidingWindowCounter),
}

pytestmark = pytest.mark.parametrize(
    "store", ["memory", "redis", "sqlite", "postgres"], indirect=True
)


async def call(limiter, model, clock, cost):
    """Make a call on both, and return its wait."""
    now, wait = clock.now(), model.retry_after(clock.now(), cost)
    decision = await limiter.try_acquire("k", cost=cost)
    if not wait:
        model.charge(now, cost)
    where = model.strategy, cost
    assert (decision.allowed, decision.remaining) == (not wait, model.remaining(now)), where
    assert decision.retry_after == wait / 10**6, where
    assert decision.reset_after == model.reset_after(now) / 10**6, where
    return wait


@pytest.mark.parametrize("kind", CORNERS)
async def test_a_limit_fills_and_refills(make, clock, kind):
    for number, strategy in enumerate(CORNERS[kind]):
        limiter, model, most = make(strategy, f"n{number}"), model_of(strategy), strategy.capacity
        for cost in most - 1, 1, most, 0:
            await call(limiter, model, clock, cost)
        wait = await call(limiter, model, clock, 1)
        assert 0 < wait <= 2 * YEAR
        for gap in wait - 1, 1:
            clock.advance(timedelta(microseconds=gap))
            assert await call(limiter, model, clock, 1) == (gap != 1)
        await call(limiter, model, clock, most)


async def test_a_bucket_that_takes_a_century_to_refill_admits_only_its_burst(make):
    assert await admitted(make(TokenBucket(1, timedelta(days=365), burst=100)), 120) == 100


@pytest.mark.parametrize("lease", [0.1, 86_400])
async def test_slots(make, lease):
    for limit in AMOUNTS:
        limiter = make(Concurrency(limit, lease=lease), f"n{limit}")
        async with (
            limiter.throttle("k", cost=limit - 1),
            limiter.throttle("k", cost=limit, max_wait=0) as last,
        ):
            assert (last.remaining, micros(last.reset_after)) == (0, micros(lease))
            assert not await limiter.peek("k")
        assert (await limiter.peek("k")).remaining == limit
