"""Lowering a count to what a provider reports, for every strategy and store."""

import asyncio
import math
from itertools import permutations

import pytest

from distlimit_async import (
    AsyncLimiter,
    FixedWindow,
    LeakyBucket,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async._engine.following import Report
from distlimit_async.events import ThresholdCrossed
from distlimit_async.strategies import Strategy
from tests.support.following import follow

pytestmark = pytest.mark.async_only  # The clients' tests follow from blocking code.


async def report(permit, remaining, tolerance=0, headroom=0):
    await follow(permit, dict.fromkeys(permit.limits, Report(remaining, tolerance)), headroom)


async def outlook(limiter, key):
    """All that callers can tell of a count of 10."""
    decisions = [await limiter.peek(key, cost=cost) for cost in (1, 5, 10)]
    return [(each.remaining, each.retry_after) for each in decisions]


@pytest.mark.parametrize("late", [0, 12, 30, 59, 61, 90, 130, 90_000])
async def test_a_late_report_does_what_a_prompt_charge_would_have(make, clock, strategy, late):
    limiter = make(strategy)
    permit = await limiter.acquire("followed")
    await limiter.charge("charged", cost=8)
    clock.advance(late)
    for step in 0, 6, 24, 30:
        clock.advance(step)
        await report(permit, 2)
        assert await outlook(limiter, "followed") == await outlook(limiter, "charged")


async def test_a_count_is_never_raised(make, strategy):
    limiter = make(strategy)
    permit = await limiter.acquire("k", cost=6)
    before = await outlook(limiter, "k")
    for remaining in 4, 5, 10, 10**14:
        await report(permit, remaining)
    assert await outlook(limiter, "k") == before


async def test_reports_in_any_order_or_all_at_once_take_one_shortfall(make, strategy):
    if isinstance(strategy, LeakyBucket):
        pytest.skip("it admits one call at a time")
    for number, order in enumerate(permutations(range(3))):
        key = str(number)
        permits = [await make(strategy).acquire(key) for _ in range(3)]
        await asyncio.gather(*(report(permits[n], 5 - n) for n in order * 2))
        assert (await make(strategy).peek(key)).remaining == 3


@pytest.mark.parametrize(
    "kind",
    [
        SlidingWindowLog(10, 60),
        SlidingWindowCounter(10, 60),
        FixedWindow(10, 60, start="first_call"),
    ],
)
async def test_our_own_usage_that_has_lapsed_since_is_not_taken_again(make, clock, kind):
    limiter = make(kind)
    for key in "followed", "charged":
        await limiter.charge(key, cost=6)
    clock.advance(59)
    permit = await limiter.acquire("followed")
    await limiter.charge("charged", cost=3)
    for step in 0, 2, 30:
        clock.advance(step)
        await report(permit, 1)
        assert await outlook(limiter, "followed") == await outlook(limiter, "charged")


async def test_what_a_settlement_gave_back_is_lowered_too(make, strategy):
    limiter = make(strategy)
    permit = await limiter.acquire("followed", cost=9)
    await permit.settle(0)
    await report(permit, 4)
    await limiter.charge("charged", cost=6)
    assert await outlook(limiter, "followed") == await outlook(limiter, "charged")


async def test_a_call_that_cost_nothing_is_followed_as_of_now(make, strategy):
    limiter = make(strategy)
    permit = await limiter.acquire("followed", cost=0)
    await report(permit, 4)
    await report(permit, 4)
    await limiter.charge("charged", cost=6)
    assert await outlook(limiter, "followed") == await outlook(limiter, "charged")


async def test_a_shortfall_that_rounding_explains_is_left(make):
    limiter = make(TokenBucket(10_000, 60))
    permit = await limiter.acquire("k", cost=500)
    await report(permit, 9000, tolerance=500)
    assert (await limiter.peek("k")).remaining == 9500
    await report(permit, 8000, tolerance=500)
    assert (await limiter.peek("k")).remaining == 8000


async def test_headroom_holds_back_a_count_that_is_spent_already(make):
    limiter = make(TokenBucket(10, 60))
    permit = await limiter.acquire("k", cost=10)
    await report(permit, 1)
    assert (await limiter.peek("k")).retry_after == 6
    await report(permit, 1, headroom=0.3)
    assert (await limiter.peek("k")).retry_after == 18


async def test_a_report_that_crosses_a_threshold_warns_once(make, strategy):
    events = []
    permit = await make(strategy, warn_at=0.8, observers=[events.append]).acquire("k")
    for remaining in 5, 1, 1, 0:
        await report(permit, remaining)
    assert [each.used for each in events if isinstance(each, ThresholdCrossed)] == [9]


async def test_an_unlimited_amount_is_not_followed(make):
    limiter = make("10/minute")
    await report(await limiter.with_amounts(math.inf).acquire("k"), 3)
    assert (await limiter.peek("k")).remaining == 9


async def test_a_strategy_from_outside_needs_nothing_new(backend):
    class Outside(FixedWindow):
        lua = FixedWindow.lua.replace("function window.used", "function window.unused")
        used = Strategy.used

    limiter = AsyncLimiter(Outside(10, 60), backend, name="outside")
    await report(await limiter.acquire("k"), 3)
    assert (await limiter.peek("k")).remaining == 3
