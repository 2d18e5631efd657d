"""`usage` tells what is stored."""

import json
import math
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    CalendarWindow,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    LocalFallback,
    RateLimitExceeded,
    RedisBackend,
    Usage,
)
from tests.properties.histories import (
    KINDS,
    YEAR,
    each_kind,
    history,
    in_own_loop,
    player_on,
    randoms,
)
from tests.properties.model import first, model_of
from tests.support.servers import HOST, free_port
from tests.support.timeline import START

EPOCH, NOW = datetime.fromtimestamp(0, UTC), datetime.fromtimestamp(START, UTC)


def modelled(model, now):
    if isinstance(model.strategy, LeakyBucket):
        return first(lambda cost: now + math.ceil(model.time_for(cost)) >= model.free_at)
    return math.ceil(model.used(now))


@each_kind
@settings(max_examples=5)
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_usage_agrees_with_the_model(store, kind, data, random):
    limits = {"a": data.draw(KINDS[kind])}
    model = model_of(limits["a"])
    async with player_on(store, limits) as player:
        for step in history(random, limits, ["charge", "charge", "refund", "peek"], length=25):
            player.advance(step.gap)
            await player.take(step)
            if step.verb != "peek" and step.amount["a"]:
                getattr(model, step.verb)(player.now, step.amount["a"])
            if (reset_after := model.reset_after(player.now)) > 99 * YEAR:
                return  # The models do not cap a debt.
            tier = random.choice([player.limiter, player.limiter.with_amounts(0)])
            usage = (await tier.usage("k"))["a"]
            assert usage.used == modelled(model, player.now), step
            if usage.used:
                assert usage.resets_at == EPOCH + timedelta(microseconds=player.now + reset_after)


async def test_a_block_hides_nothing(make, clock):
    limiter = make({"burst": "10/s", "quota": CalendarWindow(100, "month")})
    await limiter.charge("k", cost={"quota": 130})
    await limiter.block("k", 60)
    await limiter.block({"quota": "k"}, 90)
    february, second = datetime(2027, 2, 1, tzinfo=UTC), timedelta(seconds=1)
    assert await limiter.usage("k") == {
        "burst": Usage(0, 10, 10, None, NOW + 60 * second),
        "quota": Usage(130, 100, 0, february, NOW + 90 * second),
    }
    clock.advance(90)
    (usage,) = (await limiter.usage({"quota": "k"})).values()
    assert json.loads(json.dumps(usage.as_dict())) == {
        "used": 130,
        "capacity": 100,
        "remaining": 0,
        "resets_at": "2027-02-01T00:00:00+00:00",
        "blocked_until": None,
    }


async def test_only_a_window_on_the_clock_resets_when_unused(make):
    limiter = make({"clock": FixedWindow(5, 60), "own": FixedWindow(5, 60, start="first_call")})
    usage = await limiter.with_amounts({"clock": math.inf}).usage("k")
    assert usage["clock"] == Usage(0, None, None, NOW + timedelta(minutes=1), None)
    assert usage["own"].resets_at is None


@pytest.mark.parametrize("amount", [4, math.inf])
async def test_slots_are_counted_on_every_plan(make, amount):
    free = make({"running": Concurrency(1), "quota": "9/hour"})
    tier = free.with_amounts({"running": amount})
    permits = [await tier.acquire("k", cost={"running": n}, max_wait=0) for n in (1, 2)]
    assert (await free.usage("k"))["running"] == Usage(3, 1, 0, None, None)
    with pytest.raises(RateLimitExceeded, match="amount of 0"):
        await free.with_amounts({"running": 0}).acquire("k")
    with pytest.raises(TypeError, match="slots"):
        await tier.try_acquire("k")
    with pytest.raises(TypeError, match="slots"):
        await free.settle(permits[0].ticket, {"running": 0})
    assert await free.settle(permits[0].ticket, 0)
    await permits[1].release()
    assert {name: each.used for name, each in (await free.usage("k")).items()} == {
        "running": 1,
        "quota": 1,
    }
    await permits[0].release()


async def test_usage_writes_nothing(server, redis_url, strategy):
    async with RedisBackend(redis_url, timeout=30) as backend:
        await AsyncLimiter(strategy, backend, name="test").usage("k")
    assert server.cli("DBSIZE") == 0


@pytest.mark.parametrize("on_outage", ["allow", LocalFallback(1)], ids=str)
async def test_an_outage_is_never_taken_for_no_usage(on_outage):
    async with RedisBackend(f"redis://{HOST}:{free_port()}") as backend:
        with pytest.raises(BackendUnavailable):
            await AsyncLimiter("9/s", backend, name="test", on_outage=on_outage).usage()
