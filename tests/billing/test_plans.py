"""`with_amounts`: a customer moves between plans, and keeps the usage."""

import asyncio
import gc
import json
import math
import pickle
import weakref
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    LeakyBucket,
    LocalFallback,
    RateLimitExceeded,
    RedisBackend,
    TokenBucket,
)
from distlimit_async._engine import tiers
from tests.billing.conftest import used
from tests.support.servers import HOST, free_port
from tests.support.timeline import denied, expect

PLAN = {"burst": "10/s", "quota": CalendarWindow(1000, "month")}


async def test_every_change_of_plan_keeps_the_usage(make, strategy):
    free = make(strategy)
    await free.acquire("k", cost=6)
    # A leaky bucket stores time, which is worth more calls at a higher rate.
    for amount in (math.inf, 0, 10) if isinstance(strategy, LeakyBucket) else (50, 4, math.inf, 0):
        (usage,) = (await free.with_amounts(amount).usage("k")).values()
        capacity = None if amount == math.inf else amount
        remaining = None if amount == math.inf else max(amount - 6, 0)
        assert (usage.used, usage.capacity, usage.remaining) == (6, capacity, remaining)
    assert not await free.with_amounts(4).try_acquire("k")


async def test_unlimited_is_counted_and_never_denies(make, strategy):
    free = make(strategy)
    unlimited = free.with_amounts(math.inf)
    permit = await unlimited.acquire("k", cost=7, max_wait=0)
    assert await permit.settle(5)
    assert await used(free) == 5
    assert all([await unlimited.try_acquire("k", cost=1000) for _ in range(3)])
    assert await used(free) == (10 if isinstance(strategy, LeakyBucket) else 3005)
    assert not await free.try_acquire("k")
    assert await unlimited.try_acquire("k", cost=10**12)


@pytest.mark.parametrize("bucket", [TokenBucket(10, 60), LeakyBucket(10, 60)])
async def test_an_unlimited_bucket_leaves_no_long_debt(make, bucket):
    free = make(bucket)
    await free.with_amounts(math.inf).acquire("k", cost=10**6)
    expect(await free.try_acquire("k"), denied(retry_after=60))


async def test_zero_denies_whatever_costs_anything(make, strategy):
    suspended = make(strategy).with_amounts(0)
    for cost in 1, 10**12:
        verdict = denied(retry_after=math.inf, remaining=0, capacity=0)
        expect(await suspended.try_acquire("k", cost=cost), verdict)
        expect(await suspended.peek("k", cost=cost), verdict)
    with pytest.raises(RateLimitExceeded, match="amount of 0") as error:
        await suspended.acquire("k")
    assert pickle.loads(pickle.dumps(error.value)).retry_after == math.inf
    assert await suspended.acquire("k", cost=0)
    await suspended.charge("k", cost=3)
    assert await used(suspended) == 3
    assert (await suspended.with_amounts(10).peek("k")).capacity == 10


async def test_only_the_limit_named_changes(make):
    suspended = make(PLAN).with_amounts({"quota": 0})
    decision = await suspended.try_acquire("k")
    assert (decision.limit_name, decision.limits["burst"].remaining) == ("quota", 10)
    assert await suspended.try_acquire("k", cost={"quota": 0})


@pytest.mark.async_only
async def test_a_suspended_call_does_not_queue_behind_waiters(make):
    free = make(PLAN)
    await free.charge("k", cost={"burst": 10})
    waiting = asyncio.create_task(free.acquire("k"))
    while not free.waiters:
        await asyncio.sleep(0.001)
    with pytest.raises(RateLimitExceeded, match="amount of 0"):
        await free.with_amounts({"quota": 0}).acquire("k")
    free.update(free.with_amounts({"quota": 0}).limits)
    with pytest.raises(RateLimitExceeded, match="amount of 0"):
        await waiting


@pytest.mark.parametrize("on_outage", ["raise", "allow", "deny", LocalFallback(0.5)], ids=str)
async def test_an_outage_does_not_lift_a_suspension(on_outage):
    async with RedisBackend(f"redis://{HOST}:{free_port()}") as backend:
        suspended = AsyncLimiter("9/s", backend, name="t", on_outage=on_outage).with_amounts(0)
        expect(await suspended.try_acquire(), denied(retry_after=math.inf))
        with pytest.raises(RateLimitExceeded):
            await suspended.acquire()


async def test_a_block_holds_on_an_unlimited_plan(make):
    unlimited = make("5/s").with_amounts(math.inf)
    await unlimited.block("k", 9)
    expect(await unlimited.try_acquire("k"), denied(blocked=True, retry_after=9))


def test_a_burst_keeps_its_ratio():
    free = AsyncLimiter(TokenBucket(100, 60, burst=20, stepwise=True))
    assert free.with_amounts(500.0).limits["1m"] == TokenBucket(500, 60, burst=100, stepwise=True)
    assert free.with_amounts(0).with_amounts(2).limits["1m"].capacity == 1


async def test_a_decision_is_strict_json(make):
    free = make(PLAN)
    tier = free.with_amounts({"burst": math.inf, "quota": 0})
    plain = json.loads(json.dumps((await tier.try_acquire("k")).as_dict(), allow_nan=False))
    assert [plain[name] for name in ("allowed", "retry_after", "capacity")] == [False, None, 0]
    assert plain["limits"]["burst"]["remaining"] is plain["limits"]["burst"]["capacity"] is None
    plain = (await free.acquire("k")).as_dict()
    assert plain.pop("limits")["quota"]["remaining"] == 999
    assert plain == {
        "allowed": True,
        "remaining": 9,
        "capacity": 10,
        "limit_name": "burst",
        "retry_after": 0,
        "reset_after": 16 * 86_400,
        "blocked": False,
        "degraded": False,
        "shadowed": False,
    }


@pytest.mark.parametrize(
    "amount", [-1, 1.5, 10**12 + 1, -math.inf, math.nan, True, "5", None, [1], Decimal(1)], ids=repr
)
def test_a_bad_amount_is_refused(amount):
    free = AsyncLimiter(PLAN)
    free.with_amounts({"quota": 1})  # which is remembered, and equals True
    with pytest.raises((TypeError, ValueError), match=r"'quota' must be .* or math\.inf") as error:
        free.with_amounts({"quota": amount})
    assert repr(amount) in str(error.value)


def test_amounts_must_say_which_limit():
    with pytest.raises(ValueError, match="names 'qouta', but the limits are 'burst', 'quota'"):
        AsyncLimiter(PLAN).with_amounts({"qouta": 5})
    with pytest.raises(ValueError, match=r"like \{'quota': 5\}"):
        AsyncLimiter(PLAN).with_amounts(5)


def test_tiers_are_remembered_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(tiers, "_MOST_TIERS", 20)
    free = AsyncLimiter("5/s")
    assert free.with_amounts(7).limits["1s"] is free.with_amounts(7).limits["1s"]
    strategies = [weakref.ref(free.with_amounts(n).limits["1s"]) for n in range(1, 200)]
    gc.collect()
    assert sum(each() is not None for each in strategies) <= 21


def test_most_tiers_stay_ready_when_a_few_too_many_come_round_in_turn(monkeypatch):
    monkeypatch.setattr(tiers, "_MOST_TIERS", 1000)
    free, rounds = AsyncLimiter("5/s"), []
    for _ in range(2):
        rounds.append([free.with_amounts(n).limits["1s"] for n in range(1, 1101)])
    assert sum(first is second for first, second in zip(*rounds, strict=True)) > 550


def test_thousands_of_customers_with_a_cycle_each_are_remembered():
    free = AsyncLimiter(PLAN)

    def tier_of(customer):
        cycle = CalendarWindow(1000, "month", anchor=datetime(2026, 1, 1) + timedelta(0, customer))
        return free.with_limits({"quota": cycle}).with_amounts(5000)

    first = tier_of(0).limits["quota"]
    for customer in range(1, 2000):
        tier_of(customer)
    assert tier_of(0).limits["quota"] is first


@pytest.mark.parametrize("strategy", [LeakyBucket(100, 3600), TokenBucket(100, 3600)], ids=repr)
async def test_an_unlimited_call_gives_back_none_of_what_was_never_counted(make, strategy):
    free = make({"quota": strategy})
    await free.charge("k", cost=50)
    permit = await free.with_amounts(math.inf).acquire("k", cost=5000)
    await permit.settle(4000)
    assert (await free.peek("k")).retry_after > 0
