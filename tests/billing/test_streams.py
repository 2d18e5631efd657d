"""One call that is settled again and again, as a stream grows."""

import asyncio
from random import Random

import pytest

from distlimit_async import AsyncLimiter, MemoryBackend, SlidingWindowLog
from tests.billing.conftest import used
from tests.support.timeline import STRATEGIES, resized

either_account = pytest.mark.parametrize("by_ticket", [False, True], ids=["permit", "ticket"])


async def settler(limiter, by_ticket):
    permit = await limiter.acquire("k", cost=1)
    if by_ticket:
        assert permit.ticket  # From now on the store keeps the account.
    return permit


@either_account
async def test_a_lower_total_gives_back_all_of_a_long_stream(make, clock, strategy, by_ticket):
    limiter = make(resized(strategy, 60))  # A bucket refills by less than 1 during the test.
    permit = await settler(limiter, by_ticket)
    for total in range(2, 41):
        clock.advance(0.001)
        assert await permit.settle(total)
    assert await used(limiter) == 40
    assert len(permit.ticket) < 1000
    for total in 25, 30, 3:
        assert await permit.settle(total)
        assert await used(limiter) == total


@either_account
async def test_a_stream_among_other_calls_gives_back_only_its_own(make, clock, by_ticket):
    limiter = make(SlidingWindowLog(10**6, 60))
    permit = await settler(limiter, by_ticket)
    for total in range(2, 60):
        clock.advance(0.5)
        await limiter.charge("k", cost=1000)
        clock.advance(0.5)
        await permit.settle(total)
    assert await used(limiter) == 58_000 + 59
    await permit.settle(0)
    assert await used(limiter) == 58_000


@either_account
async def test_what_a_stream_has_used_leaves_a_log_at_most_a_slice_late(clock, by_ticket):
    limiter = AsyncLimiter(SlidingWindowLog(10**6, 160), MemoryBackend(clock=clock), name="n")
    permit = await settler(limiter, by_ticket)
    for second in range(1, 800):
        clock.advance(1)
        await permit.settle(1 + second)
        exact = min(1 + second, 160)
        assert exact <= await used(limiter) <= exact + 10


@pytest.mark.parametrize("kind", STRATEGIES)
async def test_the_account_stays_short_however_long_the_stream(clock, kind):
    limiter = AsyncLimiter(STRATEGIES[kind], MemoryBackend(clock=clock), name="n")
    permit, dice = await limiter.acquire("k"), Random(kind)
    for total in range(2, 2000):
        clock.advance(dice.choice([0, 0.01, 0.3]))
        await permit.settle(total - dice.choice([0, 0, 0, 2]))
    assert len(permit.ticket) < 2500


@pytest.mark.parametrize("kind", STRATEGIES)
async def test_a_store_keeps_a_long_account_as_a_permit_does(make, clock, kind):
    strategy = resized(STRATEGIES[kind], 100)
    limiters = make(strategy), AsyncLimiter(strategy, MemoryBackend(clock=clock), name="n")
    permits = [await settler(limiters[0], True), await settler(limiters[1], False)]
    dice, total = Random(kind), 1
    for step in range(70):
        clock.advance(dice.choice([0, 0.1, 1, 5]))
        total = max(total + dice.choice([1, 2, 3, 3, 5, 5, 8, -4]), 0) if step < 65 else total // 2
        other = dice.choice([0, 0, 3])
        for limiter, permit in zip(limiters, permits, strict=True):
            await limiter.charge("k", cost=other)
            await permit.settle(total)
        assert await limiters[0].usage("k") == await limiters[1].usage("k"), step


@pytest.mark.async_only
async def test_a_settlement_that_is_cancelled_can_still_be_given_back(make, clock, strategy):
    limiter = make(resized(strategy, 60))
    permit = await limiter.acquire("k")
    for total in range(2, 41):
        clock.advance(0.001)
        settling = asyncio.create_task(permit.settle(total))
        await asyncio.sleep(0)
        if total % 3 == 1:
            settling.cancel()
        await asyncio.wait([settling])
    assert await permit.settle(3)
    assert await used(limiter) == 3


@pytest.mark.async_only
async def test_settlements_that_overlap_are_all_confirmed_and_keep_the_account_short(make, clock):
    limiter = make(SlidingWindowLog(10**6, 60))
    permit, settling = await limiter.acquire("k"), []
    for total in range(2, 301):
        clock.advance(0.001)
        settling.append(asyncio.create_task(permit.settle(total)))
        await asyncio.sleep(0)
    assert all(await asyncio.gather(*settling))
    assert await used(limiter) == 300
    assert len(permit.ticket) < 1000
    assert await limiter.settle(permit.ticket, 10)
    assert await used(limiter) == 10
