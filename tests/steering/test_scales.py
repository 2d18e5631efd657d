"""Every key's amounts, changed at once."""

import math

import pytest

from distlimit_async import Concurrency, Override, TokenBucket
from tests.steering.conftest import PLAN, capacities
from tests.steering.test_overrides import at
from tests.support.timeline import admitted, denied, expect


async def test_a_new_process_obeys_at_once_and_the_others_within_a_second(make, elsewhere, clock):
    api, running = make(PLAN), elsewhere(PLAN)
    await running.try_acquire("j")
    await api.scale(0.5)
    assert await admitted(api, 9, "a") == await admitted(elsewhere(PLAN), 9, "b") == 5
    clock.advance(1)
    assert await admitted(running, 9) == 5
    await api.scale(1)
    clock.advance(1)
    assert await admitted(running, 9) == 5


async def test_it_spares_a_calendar_unless_that_is_named(make):
    api = make({**PLAN, "running": Concurrency(4)})
    await api.scale(0.5)
    assert await capacities(api) == (5, 100, 2)
    await api.scale(2, limits=["quota", "running"])
    assert await capacities(api) == (5, 200, 8)
    await api.scale(1, limits="burst")
    assert await capacities(api) == (10, 200, 8)
    await api.scale(1)
    assert await capacities(api) == (10, 100, 4)
    assert await api.overrides() == []


@pytest.mark.parametrize(
    ("amount", "factor", "scaled"),
    [
        (100, 0.29, 29),
        (7, 0.5, 3),
        (7, 0.01, 1),
        (7, 0, 0),
        (0, 3, 0),
        (math.inf, 0.5, None),
        (math.inf, 0, None),
        (10**12, 2, 10**12),
    ],
)
async def test_rounding_over_a_tier_and_an_override(make, amount, factor, scaled):
    api = make("10/minute")
    await api.override("overridden", amount)
    await api.scale(factor)
    assert await capacities(api.with_amounts(amount)) == (scaled,)
    assert await capacities(api, "overridden") == (scaled,)


async def test_a_bucket_keeps_the_ratio_of_its_burst(make):
    api = make(TokenBucket(10, 60, burst=30))
    await api.scale(0.5)
    assert await admitted(api, 30) == 15
    assert (await api.peek("k")).retry_after == 12


async def test_when_a_named_one_ends_the_general_one_holds(make, elsewhere, clock):
    api = make(PLAN)
    await api.scale(0.5, seconds=900)
    await api.scale(0, limits=["burst"], seconds=30)
    other = elsewhere(PLAN)
    assert await other.overrides() == [
        Override(None, {}, 0.5, at(900)),
        Override(None, {}, 0, at(30), ("burst",)),
    ]
    expect(await other.try_acquire("k"), denied(retry_after=30, limit_name="burst"))
    expect(await other.try_acquire("k", cost={"burst": 6}), denied(retry_after=900))
    for seconds, burst in (30, 5), (869.999999, 5), (0.000001, 10):
        clock.advance(seconds)
        assert await capacities(other) == (burst, 100)


async def test_one_for_good_outlasts_the_secret_beside_it(make, elsewhere, clock):
    await make(PLAN).scale(0.5)
    clock.advance(400 * 86_400)
    await make("1/s", name="sweeper").try_acquire()
    assert (await elsewhere(PLAN).acquire("k")).capacity == 5


@pytest.mark.parametrize(
    ("factor", "options", "error", "message"),
    [
        (-1, {}, ValueError, "from 0 to"),
        (math.nan, {}, ValueError, "nan"),
        (math.inf, {}, ValueError, "inf"),
        ("0.5", {}, TypeError, "'0.5'"),
        (True, {}, TypeError, "True"),
        (0.5, {"limits": ["bust"]}, ValueError, "'bust', but the limits are"),
        (0.5, {"limits": []}, ValueError, "must name a limit"),
        (0.5, {"limits": 5}, TypeError, "a list"),
        (0.5, {"seconds": 0}, ValueError, "more than 0"),
    ],
)
async def test_a_mistake_stores_nothing(make, factor, options, error, message):
    api = make(PLAN)
    with pytest.raises(error, match=message):
        await api.scale(factor, **options)
    assert await api.overrides() == []
