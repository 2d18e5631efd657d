"""One key's amounts, changed while the limiter runs."""

import asyncio
import math
from datetime import UTC, datetime, timedelta

import pytest

from distlimit_async import (
    AdaptiveCost,
    AsyncLimiter,
    Concurrency,
    CostTooLarge,
    Deadlock,
    Limiter,
    MemoryBackend,
    Override,
    RateLimitExceeded,
    TokenBucket,
    events,
)
from distlimit_async.backends import register
from distlimit_async.integrations import headers_for
from distlimit_async.testing import isolated
from tests.steering.conftest import PLAN, capacities
from tests.support.timeline import START, admitted, denied, expect, resized


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC)


async def test_it_holds_from_the_next_call_in_any_process(make, elsewhere, strategy):
    api, other = make(strategy), elsewhere(strategy)
    model = make(strategy, name="model")
    for limiter in other, model:
        await limiter.try_acquire("k", cost=10)
    await api.override("k", 25)
    model.update(resized(strategy, 25))
    for cost in 12, 12, 1:
        assert await other.try_acquire("k", cost=cost) == await model.try_acquire("k", cost=cost)
    assert await capacities(other, "j") == (10,)
    await api.reset("k")
    assert await capacities(other) == (25,)
    await api.remove_override("k")
    assert await capacities(other) == (10,)


async def test_it_ends_at_its_instant(make, elsewhere, clock):
    api, other = make(PLAN), elsewhere(PLAN)
    await api.override("k", {"quota": 500}, seconds=timedelta(days=2))
    await api.override("k", {"burst": math.inf}, seconds=5)
    assert await other.overrides() == [
        Override("k", {"burst": math.inf}, None, at(5)),
        Override("k", {"quota": 500}, None, at(2 * 86_400)),
    ]
    for seconds, expected in (4.999999, (None, 500)), (0.000001, (10, 500)), (172_795, (10, 100)):
        clock.advance(seconds)
        assert await capacities(other) == await capacities(api) == expected
    assert await api.overrides() == []


async def test_it_is_over_whichever_tier_calls(make):
    api = make(PLAN)
    await api.with_amounts({"burst": 3}).override("k", {"quota": 7})
    assert await capacities(api.with_amounts({"burst": 20, "quota": math.inf})) == (20, 7)
    assert await capacities(api.with_limits({"quota": "5/hour"})) == (7,)


async def test_a_mapping_key_touches_only_the_limits_that_it_names(make, elsewhere):
    limits = {"org": "100/hour", "user": "10/hour"}
    api, other = make(limits), elsewhere(limits)
    await api.override({"org": "42"}, 300)
    await api.override({"org": "acme", "user": "ann"}, {"user": 2})
    assert await capacities(other, {"org": "42", "user": "42"}) == (300, 10)
    assert await admitted(other, 5, {"org": "acme", "user": "ann"}) == 2
    await api.override("42", {"user": 4})
    await api.remove_override({"org": "42"})
    assert await capacities(other, "42") == (100, 4)


async def test_lowering_takes_nothing_back(make, clock):
    api = make("10/minute")
    await api.try_acquire("k", cost=4)
    clock.advance(20)
    await api.try_acquire("k", cost=4)
    await api.override("k", 5)
    expect(await api.try_acquire("k"), denied(remaining=0, capacity=5, retry_after=40))
    assert (await api.usage("k"))["1m"].used == 8


async def test_slots_that_are_held_stay_held(make):
    api = make(Concurrency(3))
    permits = [await api.acquire("k") for _ in range(3)]
    await api.override("k", 2)
    for permit in permits[:2]:
        assert not await api.peek("k")
        await permit.release()
    assert await api.peek("k") and not permits[2].lost
    await permits[2].release()


async def test_a_caller_may_wait_for_a_second_slot_that_an_override_gives(make):
    api = make(Concurrency(1))
    await api.override("k", 2)
    limiter = getattr(api, "_inner", api)
    if isinstance(limiter, Limiter):
        with limiter.throttle("k"):
            limiter.acquire("k").release()
            with pytest.raises(Deadlock):
                limiter.acquire("k", cost=2)
    else:
        async with api.throttle("k"):
            await (await api.acquire("k")).release()
            with pytest.raises(Deadlock):
                await api.acquire("k", cost=2)


async def test_a_raise_lets_in_a_cost_that_was_too_large(make, elsewhere):
    api, other = make("10/minute"), elsewhere("10/minute")
    with pytest.raises(CostTooLarge, match="capacity is 10"):
        await other.try_acquire("k", cost=15)
    await api.override("k", 20)
    assert (await other.acquire("k", cost=15)).remaining == 5
    with pytest.raises(CostTooLarge, match="capacity is 20"):
        await other.acquire("k", cost=21)


async def test_a_cost_is_too_large_only_if_it_can_never_fit(make):
    api = make("10/minute")
    await api.try_acquire("k", cost=1)
    await api.override("k", 3, seconds=20)
    expect(await api.try_acquire("k", cost=5), denied(retry_after=20, capacity=3, remaining=2))
    expect(await api.peek("k", cost=10), denied(retry_after=60))
    for amount, seconds, cost in (3, 20, 11), (3, None, 5):
        await api.override("k", amount, seconds=seconds)
        with pytest.raises(CostTooLarge):
            await api.try_acquire("k", cost=cost)


@pytest.mark.parametrize(
    ("amount", "seconds", "used", "wait"),
    [
        (0, None, 0, math.inf),
        (0, 25, 0, 25),
        (0, 25, 10, 60),
        (2, 25, 2, 25),
        (2, 90, 2, 60),
        (20, 25, 20, 60),
    ],
)
async def test_retry_after_allows_for_its_end(make, clock, amount, seconds, used, wait):
    api = make("10/minute")
    await api.charge("k", cost=used)
    await api.override("k", amount, seconds=seconds)
    with pytest.raises(RateLimitExceeded) as refusal:
        await api.acquire("k", max_wait=5)
    assert refusal.value.retry_after == (await api.try_acquire("k")).retry_after == wait
    clock.advance(min(wait, 999) - 0.000001)
    assert not await api.peek("k")
    clock.advance(0.000001)
    assert bool(await api.peek("k")) == (wait < math.inf)


async def test_a_bucket_is_charged_and_refunded_at_the_rate_in_force(make, elsewhere):
    await make(TokenBucket(10, 60, burst=20)).override("k", 60)
    await elsewhere(TokenBucket(10, 60, burst=20)).charge("k", cost=30)
    await (other := elsewhere(TokenBucket(10, 60, burst=20))).refund("k", cost=10)
    (usage,) = (await other.usage("k")).values()
    assert (usage.used, usage.capacity, usage.resets_at) == (20, 120, at(20))


async def test_a_cancelled_charge_is_made_though_its_amounts_were_outdated(make, elsewhere):
    api, other = make("10/minute"), elsewhere("10/minute")
    await other.peek("k")
    await api.override("k", 20)
    charging = asyncio.create_task(other.charge("k", cost=4))
    await asyncio.sleep(0)
    charging.cancel()
    await asyncio.wait([charging])
    for _ in range(3):  # Each follows whatever was sent before it.
        usage = await other.usage("k")
    assert usage["1m"].used == 4


async def test_thresholds_tickets_and_headers_go_by_it(make, elsewhere):
    seen = []
    api = make(PLAN, observers=[seen.append], warn_at={"quota": 0.5})
    await api.override("k", {"quota": 1000})
    permit = await api.acquire("k", cost={"quota": 400})
    assert '"quota";q=1000' in headers_for(await api.peek("k"))["ratelimit-policy"]
    assert await elsewhere(PLAN).settle(permit.ticket, {"quota": 450})
    await api.charge("k", cost={"quota": 49})
    await api.try_acquire("k")
    crossed = [each for each in seen if isinstance(each, events.ThresholdCrossed)]
    assert [(each.used, each.capacity) for each in crossed] == [(500, 1000)]


async def test_an_estimate_is_cut_to_the_amount_in_force(make, elsewhere):
    cost = AdaptiveCost(1).named("slow")
    cost.record("slow", 8)
    await make("10/minute").override("k", 3)
    async with (other := elsewhere("10/minute")).throttle("k", cost=cost) as permit:
        assert (permit.capacity, permit.remaining) == (3, 0)
    await permit.settle(1)
    assert (await other.usage("k"))["1m"].used == 1


async def test_a_shadow_goes_by_it_and_lets_calls_through(make):
    trial = make("10/minute", shadow=True)
    await trial.override("k", 1)
    decisions = [await trial.try_acquire("k") for _ in range(2)]
    assert [(each.allowed, each.shadowed) for each in decisions] == [(True, False), (True, True)]


async def test_one_that_outlives_its_limit_is_ignored_and_listed(make, elsewhere):
    await make(PLAN).override("k", {"quota": 0})
    deployed = elsewhere({"burst": "10/minute"})
    assert await admitted(deployed, 11) == 10
    assert await deployed.overrides() == [Override("k", {"quota": 0}, None, None)]
    await deployed.remove_override("k")
    assert await deployed.overrides() == []


async def test_edits_of_one_key_at_once_all_hold(elsewhere):
    limits = dict.fromkeys("abcdef", "10/minute")
    limiters = [elsewhere(limits) for _ in limits]
    pairs = enumerate(zip(limiters, limits, strict=True))
    await asyncio.gather(*(each.override("k", {name: n}) for n, (each, name) in pairs))
    assert await capacities(limiters[0]) == (0, 1, 2, 3, 4, 5)


async def test_a_process_keeps_few_and_still_obeys_all(make, monkeypatch):
    monkeypatch.setattr(register, "MOST_OVERRIDES", 4)
    api = make("10/minute")
    for n in range(12):
        await api.override(f"k{n}", 20 + n)
    assert [(await api.try_acquire(f"k{n}")).capacity for n in range(12)] == [*range(20, 32)]
    assert len(api._tier.register.overrides) <= 4


@pytest.mark.parametrize(
    ("key", "amounts", "seconds", "error", "message"),
    [
        ("k", {"qouta": 5}, None, ValueError, "'qouta', but the limits are 'burst', 'quota'"),
        ("k", 5, None, ValueError, "must be a mapping"),
        ("k", {}, None, ValueError, "must name a limit"),
        ("k", {"burst": 5, "quota": -1}, None, ValueError, "from 0 to"),
        ("k", {"quota": 1.5}, None, ValueError, "1.5"),
        ("k", {"quota": "5"}, None, TypeError, "'5'"),
        ("k", {"quota": True}, None, TypeError, "True"),
        ("k", {"quota": 5}, 0, ValueError, "remove_override"),
        ("k", {"quota": 5}, -1, ValueError, "-1"),
        ("k", {"quota": 5}, "1h", TypeError, "'1h'"),
        (42, {"quota": 5}, None, TypeError, "str\\(42\\)"),
        ({"burst": "k"}, {"quota": 5}, None, ValueError, "does not"),
    ],
)
async def test_a_mistake_stores_nothing(make, key, amounts, seconds, error, message):
    api = make(PLAN, observers=[(seen := []).append])
    with pytest.raises(error, match=message):
        await api.override(key, amounts, seconds=seconds)
    assert await api.overrides() == seen == []


async def test_each_change_is_an_event(make):
    api = make(PLAN, observers=[(seen := []).append])
    await api.override("k", {"quota": 5.0}, seconds=60)
    await api.remove_override("k")
    await api.remove_override("k")
    await api.scale(0.5, limits=["burst"])
    await api.forget("k")
    assert seen == [
        events.OverrideSet("test", "k", {"quota": 5}, at(60)),
        events.OverrideRemoved("test", "k"),
        events.Scaled("test", 0.5, ("burst",), None),
        events.KeyForgotten("test", "k"),
    ]


async def test_a_full_memory_store_keeps_it(clock):
    api = AsyncLimiter("10/minute", MemoryBackend(max_keys=10, clock=clock), name="api")
    await api.override("k", 3)
    for n in range(500):
        await api.try_acquire(f"other{n}")
        clock.advance(1)
    assert await admitted(api, 5) == 3


def test_isolated_has_changes_of_its_own():
    api = Limiter("10/minute")
    api.override("k", 3)
    with isolated(api) as clock:
        assert api.peek("k").capacity == 10
        api.scale(0.5, seconds=60)
        assert api.peek("k").capacity == 5
        clock.advance(60)
        api.override("k", 7)
        assert api.peek("k").capacity == 7
    assert api.peek("k").capacity == 3
