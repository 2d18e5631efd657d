"""What holds for every strategy on every backend. Each has a limit of 10."""

import asyncio

import pytest

from distlimit_async import CostTooLarge, LeakyBucket
from tests.support.timeline import KEY, allowed, denied, expect, move

FRESH = allowed(remaining=10, capacity=10, reset_after=0)
WEEK = 7 * 86_400


async def test_peeking_and_a_cost_of_zero_leave_a_key_fresh(play, strategy):
    await play(
        strategy,
        (1, "peek", 10, FRESH),
        (2, "try", 0, FRESH),
        (3, "charge", 0),
        (4, "peek", 10, FRESH),
    )


async def test_a_drained_key_is_denied_until_it_lapses(play, strategy):
    await play(
        strategy,
        (0, "try", 10, allowed(remaining=0, blocked=False, degraded=False, shadowed=False)),
        (1, "try", 1, denied(remaining=0, blocked=False, degraded=False, shadowed=False)),
        (WEEK, "peek", 1, FRESH),
    )


async def test_a_denied_call_costs_nothing(make, strategy):
    limiter = make(strategy)
    await limiter.try_acquire(KEY, cost=7)
    before = await limiter.peek(KEY, cost=4)
    expect(
        await limiter.try_acquire(KEY, cost=4),
        denied(remaining=before.remaining, retry_after=before.retry_after),
    )
    assert await limiter.peek(KEY, cost=4) == before


async def test_reset_forgets_one_key_only(make, strategy):
    limiter = make(strategy)
    await limiter.try_acquire("a", cost=10)
    await limiter.try_acquire("b", cost=10)
    await limiter.reset("a")
    await limiter.reset("never used")
    expect(await limiter.peek("a"), FRESH)
    expect(await limiter.peek("b"), denied())


async def test_a_cost_above_the_capacity_raises_and_changes_nothing(make, strategy):
    limiter = make(strategy)
    for verb in (limiter.acquire, limiter.try_acquire, limiter.peek):
        with pytest.raises(CostTooLarge, match=r"11.*10|10.*11"):
            await verb(KEY, cost=11)
    expect(await limiter.peek(KEY), FRESH)


async def test_calls_at_once_admit_exactly_the_limit(make, strategy):
    limiter = make(strategy)
    decisions = await asyncio.gather(*(limiter.try_acquire(KEY) for _ in range(80)))
    left = sorted(decision.remaining for decision in decisions if decision)
    assert left == ([0] if isinstance(strategy, LeakyBucket) else list(range(10)))


async def test_a_clock_that_steps_back_gains_nothing(make, strategy, clock):
    limiter = make(strategy)
    move(clock, WEEK)
    await limiter.try_acquire(KEY, cost=10)
    then = await limiter.peek(KEY)
    move(clock, 0)
    later = await limiter.try_acquire(KEY)
    assert not later
    assert later.retry_after == then.retry_after + WEEK
    assert later.reset_after == then.reset_after + WEEK


async def test_a_clock_that_steps_back_does_not_shut_a_key(play, strategy):
    if isinstance(strategy, LeakyBucket):  # Any call shuts its outlet, which has no remainder.
        left = [(0, "peek", 1, denied(retry_after=WEEK + 24))]
    else:
        left = [(0, "try", 6, allowed(remaining=0)), (WEEK, "try", 1, denied(remaining=0))]
    await play(strategy, (WEEK, "try", 4, allowed()), *left)


async def test_a_charge_may_overdraw_and_the_debt_lapses(play, strategy):
    await play(
        strategy,
        (0, "charge", 25),
        (0, "try", 0, denied(remaining=0)),
        (WEEK, "peek", 1, FRESH),
    )


async def test_a_refund_never_goes_beyond_a_fresh_key(play, strategy):
    await play(
        strategy,
        (0, "refund", 5),
        (0, "peek", 1, FRESH),
        (0, "try", 4, allowed()),
        (0, "refund", 1000),
        (0, "peek", 1, FRESH),
        (0, "try", 10, allowed(remaining=0)),
        (0, "try", 1, denied()),
    )


@pytest.mark.parametrize("total", [0, 3, 6, 9, 25])
async def test_settling_at_once_is_like_having_charged_the_total(make, strategy, total):
    limiter = make(strategy)
    permit = await limiter.acquire("settled", cost=6)
    await permit.settle(total)
    await permit.settle(total)
    await limiter.charge("charged", cost=total)
    assert await limiter.peek("settled") == await limiter.peek("charged")


async def test_a_late_settlement_frees_nothing_of_later_calls(play, strategy):
    await play(
        strategy,
        (0, "acquire", 10),
        (WEEK, "try", 10, allowed()),
        (WEEK, "settle", 0),
        (WEEK, "try", 1, denied(remaining=0)),
    )


async def test_a_settlement_after_a_reset_frees_nothing_of_later_calls(play, strategy):
    await play(
        strategy,
        (1, "acquire", 10),
        (2, "reset", None),
        (3, "try", 10, allowed()),
        (3, "settle", 0),
        (3, "try", 1, denied(remaining=0)),
    )


async def test_a_settlement_after_a_full_refund_frees_nothing_of_later_calls(play, strategy):
    await play(
        strategy,
        (1, "acquire", 10),
        (2, "refund", 10),
        (3, "try", 10, allowed()),
        (3, "settle", 0),
        (3, "try", 1, denied(remaining=0)),
    )


async def test_a_block_is_apart_from_usage(play, strategy):
    await play(
        strategy,
        (0, "block", 30),
        (10, "try", 1, denied(blocked=True, remaining=0, retry_after=20, reset_after=20)),
        (10, "try", 0, denied(blocked=True)),
        (30, "peek", 1, FRESH),
    )
