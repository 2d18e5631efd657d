"""Calls that wait for whichever of several choices has room."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from distlimit_async import AnyOf, Concurrency, LeakyBucket, Limiter, MemoryBackend, TokenBucket
from tests.support.servers import wait_until
from tests.waiting.crowd import BookingClock


def chosen(crowd):
    return {name: (crowd.tasks[name].result().key, at) for name, at in crowd.served.items()}


async def test_each_goes_to_whichever_fits_first_in_order(crowd, make):
    limiter = make(LeakyBucket(1, 10))
    choices = AnyOf("slow", (limiter.with_limits(LeakyBucket(1, 4)), "fast"))
    await crowd.join("abcdef", limiter, choices)
    assert limiter.waiters == 4
    await crowd.run(12)
    assert [*chosen(crowd).values()] == [
        *(("slow", 0), ("fast", 0), ("fast", 4), ("fast", 8), ("slow", 10), ("fast", 12))
    ]


@pytest.mark.parametrize("ending", ["admitted", "cancelled", "too late"])
async def test_it_leaves_no_claim_and_no_other_charge(crowd, make, ending):
    limiter = make(TokenBucket(2, 20))
    for key in "ab":
        await limiter.charge(key, cost=2)
    await crowd.join("w", limiter, AnyOf("a", "b"), cost=2, max_wait=21)
    await crowd.run(10)
    other = make(TokenBucket(2, 20))
    assert not await other.peek("b")  # What has refilled is kept for the waiter.
    if ending == "admitted":
        await limiter.reset("a")
    elif ending == "cancelled":
        await crowd.cancel("w")
    else:
        for key in "ab":
            await limiter.block(key, 60)
        await crowd.run(1)
        for key in "ab":
            await limiter.unblock(key)
    await crowd.run(1)
    assert crowd.tasks["w"].done() and limiter.waiters == 0
    assert await other.try_acquire("b")
    assert not limiter.backend.claimants


@pytest.mark.parametrize("clock", [BookingClock], indirect=True)
async def test_unequal_endpoints_are_all_filled_and_none_exceeded(crowd, process):
    rates, turns = {"a": 8, "b": 4, "c": 1}, Counter()

    async def calls(limiter):
        choices = AnyOf(*((limiter.with_amounts(n), key) for key, n in rates.items()))
        while True:
            turns[(await limiter.acquire(choices)).key] += 1

    for n in range(3):
        limiter = process(LeakyBucket(1, 1))
        for task in range(3):
            crowd.tasks[n, task] = asyncio.create_task(calls(limiter))
    await crowd.run(20, step=1 / 32)
    for key, rate in rates.items():
        assert 0.98 * 20 * rate <= turns[key] <= 20 * rate + 1


async def test_it_takes_a_fair_turn_against_those_on_one(crowd, process):
    rate = LeakyBucket(4, 1)
    for name, key in ("on a", "a"), ("on b", "b"), ("on both", AnyOf("a", "b")):
        await crowd.keep_calling(name, process(rate), key)
    await crowd.run(30, step=0.125)
    assert crowd.turns.total() >= 238
    assert min(crowd.turns.values()) >= 50, crowd.turns


async def test_a_freed_slot_goes_to_one_waiter(crowd, make):
    limiter = make(Concurrency(1))
    await crowd.join("abcd", limiter, AnyOf("x", "y"))
    for holder, successor, key in ("b", "c", "y"), ("a", "d", "x"):
        await crowd.tasks[holder].result().release()
        await crowd.run(1)
        assert chosen(crowd)[successor][0] == key
    for name in "cd":
        await crowd.tasks[name].result().release()


def test_threads_wait_likewise(clock):
    limiter = Limiter(LeakyBucket(1, 10), MemoryBackend(clock=clock), name="api")
    limiter.charge("a", cost=2)
    limiter.charge("b", cost=1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(limiter.acquire, AnyOf("a", "b"))
        wait_until(lambda: len(limiter.backend.claimants) == 2, "both claims")
        clock.advance(10)
        assert waiting.result(30).key == "b"
    assert limiter.usage("a")["10s"].used == 1
