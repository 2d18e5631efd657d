"""Fairness between processes. Limiters that are built apart share nothing but the store."""

import asyncio
from collections import Counter

import pytest

from distlimit_async import AsyncLimiter, LeakyBucket, RedisBackend, TokenBucket
from tests.support.timeline import START, denied, expect
from tests.waiting.crowd import BookingClock, Crowd


async def test_a_heavy_waiter_is_served_while_others_send_light_calls(drained, make, crowd):
    bucket = TokenBucket(10, 10)
    here, there = await drained(bucket), make(bucket)
    await crowd.join(["heavy"], here, cost=10)
    for second in range(11):
        assert not await there.try_acquire("k")
        await crowd.join([second], there)
        await crowd.run(1)
    assert crowd.served == {"heavy": 10, 0: 11}


async def test_processes_take_turns(make, crowd, strategy):
    """Each call takes the whole limit, so the calls are served one at a time."""
    if strategy.period:  # A short one, so that the clock can move in steps that claims outlive.
        strategy = type(strategy)(10, 3, **strategy.options)
    step = 0.5 if strategy.period else 86_400
    for process in "abc":
        await crowd.join([(process, n) for n in range(3)], make(strategy), cost=10)
    while len(crowd.served) < 9:
        await crowd.run(step, step=step)
    # The first call finds the limit unused. From then on, each round serves every process once.
    assert "".join(process for process, _ in crowd.served) == "a" + "abc" + "abc" + "bc"


async def test_equal_processes_get_equal_shares(make, crowd):
    for process, waiters in ("a", 40), ("b", 12), ("c", 12):
        await crowd.join([(process, n) for n in range(waiters)], make(LeakyBucket(4, 1)))
    await crowd.run(9)
    assert len(crowd.served) == 37
    shares = Counter(process for process, _ in crowd.served)
    assert max(shares.values()) - min(shares.values()) <= 2


async def test_a_dead_process_holds_up_the_others_for_less_than_two_seconds(drained, make, crowd):
    bucket = TokenBucket(100, 10)
    dead, living = await drained(bucket), make(bucket)
    await crowd.join(["doomed"], dead, cost=100)
    await crowd.run(3)
    await crowd.join("a", living)
    await crowd.kill("doomed")
    assert not crowd.served
    await crowd.run(2)
    assert 3 < crowd.served["a"] < 5


async def test_quota_freed_elsewhere_is_noticed_at_once(redis_url, clock):
    async with (
        RedisBackend(redis_url, clock=clock, timeout=30) as here,
        RedisBackend(redis_url, clock=clock, timeout=30) as there,
    ):
        crowd, limiter = Crowd(here), AsyncLimiter("1/hour", here, name="test")
        await crowd.join("ab", limiter)
        assert crowd.served == {"a": 0}
        await AsyncLimiter("1/hour", there, name="test").reset("k")
        # The clock stands still, so only the server's message can wake it.
        await asyncio.wait_for(crowd.tasks["b"], 30)
        assert crowd.served == {"a": 0, "b": 0}


class TestBookingAhead:
    @pytest.fixture
    def clock(self):
        return BookingClock(START)

    async def test_a_booked_waiter_returns_at_its_instant(self, make, crowd):
        limiter = make(LeakyBucket(100, 1))
        await crowd.join(range(30), limiter)
        calls = crowd.count_calls()
        await crowd.run(0.3, step=0.005)
        assert list(crowd.served.items()) == [(n, n / 100) for n in range(30)]
        assert len(calls) <= 30

    async def test_a_booked_count_admits_nobody_sooner(self, drained, make, crowd):
        bucket = TokenBucket(100, 1)
        await crowd.join("a", await drained(bucket), cost=8)
        await crowd.run(0.05, step=0.05)
        expect(await make(bucket).try_acquire("k"), denied(retry_after=0.04))

    async def test_a_cancelled_booking_is_given_back(self, drained, crowd):
        limiter = await drained(TokenBucket(100, 1))
        await crowd.join("a", limiter, cost=8)
        await crowd.cancel("a")
        await crowd.run(0.1, step=0.1)
        assert (await limiter.peek("k")).remaining == 10

    async def test_nothing_is_booked_beyond_max_wait(self, drained, crowd):
        limiter = await drained(TokenBucket(100, 1))
        await crowd.join("a", limiter, cost=8, max_wait=0.079)
        assert crowd.failed["a"][1].retry_after == 0.08

    async def test_a_booking_on_a_users_own_limit_leaves_the_shared_one_open(self, make, crowd):
        limiter = make({"org": TokenBucket(1000, 1), "user": LeakyBucket(20, 1)})
        await crowd.join(range(5), limiter, {"org": "acme", "user": "ann"})
        for step in range(20):
            assert await limiter.try_acquire({"org": "acme", "user": f"user {step}"})
            await crowd.run(0.01, step=0.01)
        assert crowd.served == {n: n / 20 for n in range(5)}

    async def test_processes_book_in_rotation(self, make, crowd):
        for process in "abcd":
            await crowd.join([(process, n) for n in range(60)], make(LeakyBucket(100, 1)))
        await crowd.run(1.6, step=0.005)
        assert sorted(crowd.served.values()) == [n / 100 for n in range(161)]
        shares = Counter(process for process, _ in crowd.served)
        assert all(0.2 <= share / 161 <= 0.3 for share in shares.values()), shares
