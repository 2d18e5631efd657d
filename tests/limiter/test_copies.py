"""Limiters and permits as objects: identity, copies, pickles, and what an import loads."""

import copy
import pickle
import subprocess
import sys

import pytest

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    FixedWindow,
    LocalFallback,
    MemoryBackend,
    RedisBackend,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async.testing import isolated


async def test_a_permit_equals_only_itself(make):
    limiter = make("5/minute")
    first, second = await limiter.acquire("a"), await limiter.acquire("b")
    permits = [first, second]
    permits.remove(second)
    assert permits[0] is first
    assert len({first, second}) == 2
    assert first != await limiter.try_acquire("c")


async def test_decisions_with_equal_figures_are_equal(make):
    limiter = make("5/minute")
    assert await limiter.try_acquire("a") == await limiter.try_acquire("b")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
async def test_a_copy_shares_the_count(make, duplicate):
    limiter = make("2/minute")
    twin = duplicate(limiter)
    assert [bool(await each.try_acquire()) for each in (limiter, twin, limiter)] == [1, 1, 0]
    twin.update("9/minute")
    assert limiter.limits["1m"].limit == 2


async def test_a_copy_can_be_isolated():
    twin = copy.deepcopy({"limiter": AsyncLimiter("1/minute")})["limiter"]
    await twin.acquire()
    with isolated():
        assert await twin.try_acquire()


async def test_a_pickled_limiter_on_redis_works(redis_url):
    limits = {"burst": TokenBucket(2, 3600), "quota": CalendarWindow(9, "month", tz="Asia/Tokyo")}
    options = {"max_wait": 0, "on_outage": LocalFallback(0.5)}
    async with RedisBackend(redis_url, prefix="app", timeout=30) as backend:
        limiter = AsyncLimiter(limits, backend, name="pickled", **options)
        await limiter.acquire("k")
        loaded = pickle.loads(pickle.dumps(limiter))
        async with loaded.backend:
            assert loaded.limits == limiter.limits
            assert (await loaded.acquire("k")).remaining == 0
        assert not await limiter.try_acquire("k")


def test_a_limiter_in_process_says_why_it_cannot_be_pickled():
    with pytest.raises(TypeError, match="another process would get counts of its own"):
        pickle.dumps(AsyncLimiter("5/s"))


def test_a_whole_float_is_read_as_that_number():
    assert repr(TokenBucket(4.0, 1, burst=8.0)) == "TokenBucket(4, 1, burst=8)"
    assert repr(SlidingWindowLog(4.0, 1, segments=2.0)) == "SlidingWindowLog(4, 1, segments=2)"
    assert type(CalendarWindow(4.0, "day").limit) is int
    assert MemoryBackend(max_keys=1e3).store.max_keys == 1000
    with pytest.raises(TypeError, match=r"4\.5"):
        FixedWindow(4.5, 1)


def test_counting_in_process_does_not_load_redis():
    program = """
import asyncio, sys, distlimit_async, distlimit_async.testing
asyncio.run(distlimit_async.AsyncLimiter("5/s").acquire())
assert not {"redis", "hiredis"} & set(sys.modules)
from distlimit_async import *
assert RedisBackend.__name__ == "RedisBackend" and "redis" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_tiers_are_told_apart_by_everything_that_they_are_given(make):
    limiter = make("5/minute")
    specs = [
        "5/minute",
        ["5/minute", "9/hour"],
        {"5/minute": "9/hour"},
        {"a": "5/minute"},
        {"b": "5/minute"},
        TokenBucket(5, 60),
        TokenBucket(5, 60, burst=6),
        TokenBucket(5, 60, stepwise=True),
    ]
    for spec in specs * 2:
        assert repr(limiter.with_limits(spec).limits) == repr(make(spec).limits)
    for _ in range(2):
        with pytest.raises(TypeError, match="not 5"):
            limiter.with_limits(["5/minute", 5])
