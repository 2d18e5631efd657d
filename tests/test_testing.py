"""The helpers for users' own tests."""

import math
from datetime import timedelta

import pytest

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend, RedisBackend
from distlimit_async.testing import ManualClock, isolated
from tests.blocking.test_processes import run
from tests.support.timeline import admitted, remaining


@pytest.fixture
def production(tmp_path):
    """An application's limiter, on a Redis that the tests cannot reach."""
    return AsyncLimiter("2/hour", RedisBackend(f"unix://{tmp_path}/absent"), name="app")


def test_a_manual_clock_moves_only_when_told():
    clock = ManualClock(1000)
    assert clock() == 1000
    clock.advance(timedelta(minutes=1))
    clock.advance(-0.5)
    assert clock() == 1059.5


def test_small_advances_do_not_drift():
    clock = ManualClock(1_800_000_000)
    for _ in range(1000):
        clock.advance(0.001)
    assert clock() == 1_800_000_001


@pytest.mark.parametrize("seconds", [math.nan, math.inf, "1", None])
def test_a_bad_advance_is_refused(seconds):
    clock = ManualClock(1000)
    with pytest.raises((TypeError, ValueError), match=repr(seconds)):
        clock.advance(seconds)
    assert clock() == 1000


async def test_an_isolated_limiter_counts_in_memory_on_a_manual_clock(production):
    @production.throttle("k")
    async def work():
        pass

    with isolated(production) as clock:
        await work()
        assert await admitted(production, 3) == 1
        clock.advance(3600)
        assert await admitted(production, 3) == 2
    with isolated(production):
        assert await admitted(production, 3) == 2


async def test_the_backend_and_its_counts_come_back_even_after_an_error():
    limiter = AsyncLimiter("5/hour")
    backend = limiter.backend
    await limiter.try_acquire("k")
    with pytest.raises(ZeroDivisionError), isolated(limiter):
        await limiter.try_acquire("k", cost=5)
        raise ZeroDivisionError
    assert limiter.backend is backend
    assert await remaining(limiter) == {"1h": 4}


async def test_only_the_limiters_given_are_isolated(production, clock):
    other = AsyncLimiter("1/hour")
    await other.try_acquire()
    with isolated(production, clock=clock) as given:
        assert given is clock
        assert not await other.try_acquire()


async def test_all_limiters_are_isolated_and_share_as_they_did(production):
    twin = AsyncLimiter("2/hour", production.backend, name="app")
    local = [AsyncLimiter("2/hour", name="app") for _ in range(2)]
    with isolated():
        assert [await admitted(each, 3) for each in (production, twin, *local)] == [2, 0, 2, 2]


async def test_tiers_of_an_isolated_limiter_are_isolated_with_it(production):
    with isolated(production):
        await admitted(production, 2)
        paid = production.with_limits("5/hour")
        assert await admitted(paid, 5) == 3


async def test_isolation_nests(production):
    with isolated(production):
        await production.try_acquire("k")
        with isolated():
            assert await admitted(production, 3) == 2
        assert await admitted(production, 3) == 1


def test_a_limiter_that_is_made_meanwhile_is_isolated_too(redis_url, server):
    with RedisBackend(redis_url, timeout=30) as backend:
        with isolated() as clock:
            made, twin = (Limiter("1/hour", backend, name="test") for _ in range(2))
            assert made.try_acquire() and not twin.try_acquire()
            clock.advance(3600)
            assert made.try_acquire()
            with isolated() as inner_clock:
                inner = Limiter("1/hour", backend, name="test")
                assert inner.backend.clock is inner_clock and inner.try_acquire()
            assert not inner.try_acquire()
        assert server.cli("DBSIZE") == 0
        assert made.backend is inner.backend is backend


def test_one_that_a_test_gives_a_manual_clock_of_its_own_keeps_that():
    own = MemoryBackend(clock=ManualClock())
    with isolated():
        assert Limiter("1/hour", own, name="test").backend is own


def test_a_blocking_wait_that_nobody_could_end_is_an_error():
    program = """
        from distlimit_async.testing import isolated
        with isolated():
            limiter.acquire(cost=100)
            try:
                limiter.acquire()
            except Deadlock as error:
                print("ManualClock" in str(error), limiter.waiters)
    """
    assert run(program) == ["True", "0"]


def test_an_update_made_in_isolation_ends_with_it():
    free = Limiter({"rate": "2/minute", "quota": "10/day"})
    pro = free.with_amounts({"quota": 50})
    with isolated():
        free.update({"rate": "5/minute"})
        assert pro.peek().remaining == 5
    assert free.peek().remaining == pro.peek().remaining == 2
    free.update({"rate": "3/minute"})
    assert pro.peek().remaining == 3
