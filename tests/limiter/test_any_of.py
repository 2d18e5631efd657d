"""Whichever choice has room, for calls that need not wait."""

import asyncio
import math
import pickle

import pytest

from distlimit_async import (
    AnyOf,
    AsyncLimiter,
    Concurrency,
    CostTooLarge,
    RateLimitExceeded,
    RedisBackend,
    TokenBucket,
    events,
)
from distlimit_async.backends.sql.batch import Batch
from tests.backends.test_redis import commands
from tests.support.timeline import denied, expect


async def used(limiter, keys="abc"):
    return [next(iter((await limiter.usage(key)).values())).used for key in keys]


@pytest.mark.parametrize("verb", ["try_acquire", "acquire"])
async def test_the_first_that_fits_is_charged_and_no_other(make, verb):
    limiter = make("2/hour")
    choices = AnyOf("a", (limiter.with_amounts(1), "b"), (limiter.with_amounts(math.inf), "c"))
    assert (await limiter.peek(choices)).key == "a"
    assert [(await getattr(limiter, verb)(choices)).key for _ in range(5)] == [*"aabcc"]
    assert await used(limiter) == [2, 1, 2]


async def test_a_denial_is_of_the_one_that_fits_soonest(make, clock):
    limiter = make("1/minute", observers=[(seen := []).append])
    for key in "bca":
        await limiter.charge(key, cost=1)
        clock.advance(10)
    denial = await limiter.try_acquire(AnyOf(*"abc"))
    expect(denial, denied(key="b", retry_after=30))
    with pytest.raises(RateLimitExceeded) as refusal:
        await limiter.acquire(AnyOf(*"abc"), max_wait=29)
    expect(pickle.loads(pickle.dumps(refusal.value)).decision, denied(key="b", retry_after=30))
    assert [each.key for each in seen if isinstance(each, events.Decided)] == ["b", "b"]


async def test_one_that_is_blocked_or_too_small_is_passed_over(make):
    limiter = make("10/hour")
    await limiter.block("a", 60)
    await limiter.override("c", 0, seconds=60)
    choices = AnyOf("a", (limiter.with_amounts(3), "b"), "c", "d")
    assert (await limiter.acquire(choices, cost=5)).key == "d"
    with pytest.raises(CostTooLarge, match="capacity is 10"):
        await limiter.acquire(AnyOf((limiter.with_amounts(3), "b"), "d"), cost=11)


async def test_overrides_and_scales_hold_for_each(make, store, clock):
    limiter = make("4/hour")
    await limiter.override("b", 6, seconds=600)
    await limiter.scale(0.5)
    if store is not None:  # It knows of neither, as a new process would not.
        vars(limiter._tier.register).update(overrides={}, text="", scales=(), checked_at=-(10**9))
    decisions = [await limiter.try_acquire(AnyOf("a", "b")) for _ in range(6)]
    assert [(each.key, each.allowed) for each in decisions[:5]] == [(key, True) for key in "aabbb"]
    assert not decisions[5]


async def test_a_permit_settles_and_releases_its_own_choice(make):
    limiter = make({"tokens": TokenBucket(10, 60), "running": Concurrency(1)})
    large = limiter.with_amounts({"tokens": 60})
    choices = AnyOf({"tokens": "a", "running": "a"}, (large, "b"))
    first = await limiter.acquire(choices)
    second = await limiter.acquire(choices, cost={"tokens": 8})
    assert (first.key["tokens"], second.key) == ("a", "b")
    assert await limiter.settle(second.ticket, {"tokens": 30})
    await second.release()
    assert [each.used for each in (await large.usage("b")).values()] == [30, 0]
    await first.release()
    with pytest.raises(TypeError, match="slots must be released"):
        await limiter.try_acquire(choices)


@pytest.mark.async_only
async def test_a_throttle_inside_another_shares_its_slot(make):
    limiter = make(Concurrency(1))

    @limiter.throttle(lambda: AnyOf("a", "b"))
    async def inner():
        return await used(limiter, "ab")

    async with limiter.throttle(AnyOf("a", "b")) as permit:
        assert (permit.key, await inner()) == ("a", [1, 0])
        assert await asyncio.create_task(inner()) == [1, 1]
    assert await used(limiter, "ab") == [0, 0]


async def test_a_shadow_lets_it_through(make):
    limiter = make("1/hour", shadow=True)
    permits = [await limiter.acquire(AnyOf("a", "b")) for _ in range(3)]
    assert [(each.key, each.shadowed) for each in permits] == [
        ("a", False),
        ("b", False),
        ("a", True),
    ]


@pytest.mark.async_only
async def test_many_at_once_are_exact(make):
    limiter = make("5/hour")
    calls = (limiter.try_acquire(AnyOf(*order)) for order in ["abc", "cab", "b"] * 20)
    assert sum(map(bool, await asyncio.gather(*calls))) == 15
    assert await used(limiter) == [5, 5, 5]


@pytest.mark.async_only
async def test_a_call_that_is_cancelled_at_any_step_costs_nothing(make):
    limiter = make(TokenBucket(1, 3600))
    await limiter.acquire("a")
    choices, admitted = AnyOf("a", (large := limiter.with_amounts(1000), "b")), 0
    for steps in range(12):
        call = asyncio.create_task(limiter.acquire(choices))
        for _ in range(steps):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        admitted += not call.cancelled()
        for _ in range(2):  # Each follows whatever was sent before it.
            await used(large, "b")
    assert await used(large, "b") == [admitted]


@pytest.mark.parametrize("store", ["redis", "sqlite", "postgres"], indirect=True)
async def test_the_last_choice_takes_one_round_trip(make, store, request, monkeypatch, clock):
    limiter, batches, start = make("1/hour"), [], Batch.__init__
    choices = AnyOf(*((limiter.with_amounts(n + 1), f"k{n}") for n in range(32)))
    for n in range(31):
        await limiter.charge(f"k{n}", cost=n + 1)
    await limiter.acquire("first")
    server = store.startswith("redis") and request.getfixturevalue("server")
    monkeypatch.setattr(Batch, "__init__", lambda *args: batches.append(start(*args)))
    if server:
        commands(server)
    clock.advance(5)  # so that the limiter's record is compared too
    assert (await limiter.acquire(choices)).key == "k31"
    assert (commands(server)["evalsha"] if server else len(batches)) == 1


async def test_on_a_cluster(cluster):
    async with RedisBackend(cluster.url, timeout=30) as backend:
        limiter = AsyncLimiter("1/hour", backend, name="api")
        decisions = [await limiter.try_acquire(AnyOf(*"abcdef")) for _ in range(7)]
    assert [each.key for each in decisions if each] == [*"abcdef"]


async def test_mistakes(make):
    limiter = make("1/hour")
    for choices in [], [*map(str, range(33))]:
        with pytest.raises(ValueError, match=f"1 to 32 choices, not {len(choices)}"):
            AnyOf(*choices)
    for choice in ["a", "b"], ("a", "b"), 5, AnyOf("a"):
        with pytest.raises(TypeError, match=r"AnyOf\(\*choices\)"):
            AnyOf(choice)
    with pytest.raises(ValueError, match="with_amounts or with_limits"):
        await limiter.acquire(AnyOf("a", (make("1/hour", name="other"), "b")))
    with pytest.raises(TypeError, match=r"not AnyOf\('a'\)"):
        await limiter.charge(AnyOf("a"), cost=1)
    assert await used(limiter) == [0, 0, 0]
