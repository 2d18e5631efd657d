"""Listing a limiter's keys, and erasing one."""

import asyncio
import hashlib
from datetime import date, datetime

import pytest

from distlimit_async import CalendarWindow, Concurrency, SlidingWindowLog
from tests.steering.conftest import PLAN, capacities, scanned


async def test_each_key_with_a_count_a_block_or_an_override_comes_once(make, elsewhere, clock):
    api = make(PLAN)
    await api.charge("lapsed", cost={"burst": 1})
    await api.override("ended", {"burst": 1}, seconds=60)
    clock.advance(60)
    await api.acquire("both", cost={"burst": 2, "quota": 3})
    await api.charge({"quota": "one"}, cost=4)
    await api.block("blocked", 60)
    await api.override("overridden", {"quota": 5})
    await api.with_limits("1/day").try_acquire("of a tier")
    await make(PLAN, name="test2").try_acquire("another's")
    idle = dict.fromkeys(["blocked", "overridden", "of a tier"], (0, 0))
    assert await scanned(elsewhere(PLAN)) == {"both": (2, 3), "one": (0, 4), **idle}


async def test_it_shows_the_amounts_in_force(make, elsewhere):
    api = make(PLAN)
    for key in "abc":
        await api.try_acquire(key)
    await api.override("b", {"burst": 40, "quota": 7})
    await api.scale(0.5)
    found = {key: usage async for key, usage in elsewhere(PLAN).scan()}
    assert found == {key: await api.usage(key) for key in "abc"}
    assert [each.capacity for each in found["b"].values()] == [20, 7]


async def test_any_key_comes_back_as_it_was(make):
    api = make("10/hour", name="n?[:{x}|*")
    keys = ["", " a", "a}:block", "a|b", "100%25", "%#1", "#", "*", "\n", "é\u202e", "\ud800"]
    for key in [*keys, "k" * 201]:
        await api.try_acquire(key)
    hashed = "sha256:" + hashlib.sha256(b"k" * 201).hexdigest()
    assert await scanned(api) == dict.fromkeys([*keys, hashed], (1,))
    for key in [*keys[1:], "k" * 201]:
        await api.forget(key)
    assert await scanned(api) == {"": (1,)}


@pytest.mark.async_only
async def test_many_pages(make):
    api = make(PLAN)
    await asyncio.gather(*(api.charge(f"k{n}", cost={"burst": 1, "quota": n}) for n in range(1200)))
    assert await scanned(api) == {f"k{n}": (1, n) for n in range(1200)}


async def test_forget_erases_what_any_limits_wrote(make, elsewhere, clock):
    api, log = make(PLAN), make({"log": SlidingWindowLog(500, 3600)})
    trial = make(PLAN, shadow=True)
    for key in "k", "k2":
        for _ in range(40):
            await log.try_acquire(key)
            clock.advance(0.001)
        await api.settle((await api.acquire(key)).ticket, {"quota": 9})
        await trial.try_acquire(key)
        await log.block({"log": key}, 600)
        await api.block(key, 600)
        await api.override(key, {"quota": 7})
    await elsewhere("1/s").forget("k")
    for limiter in api, log, trial:
        assert [*await scanned(limiter)] == ["k2"]
        assert await limiter.peek("k")
    assert await capacities(api) == (10, 100)
    assert await scanned(log) == {"k2": (40,)}


async def test_forget_frees_slots(make):
    api = make(Concurrency(1))
    permit = await api.acquire("k")
    await api.forget("k")
    assert await api.peek("k")
    await permit.release()
    assert await scanned(api) == {}


@pytest.mark.parametrize("key", [42, {"burst": "k"}, None])
async def test_forget_takes_one_key(make, key):
    with pytest.raises(TypeError, match="needs a str"):
        await make(PLAN).forget(key)


@pytest.mark.parametrize("unit", ["day", "week", "month", "year"])
async def test_each_customer_is_read_in_their_own_cycle(make, elsewhere, unit):
    plan = {"burst": "10/minute", "quota": CalendarWindow(100, unit)}
    cycles = {
        "usual": {},
        "leap": {"anchor": datetime(2024, 2, 29, 9, 30, 1, 250)},
        "last": {"anchor": date(2026, 1, 31), "tz": "America/Port-au-Prince"},
        "local": {"tz": "Etc/GMT-3"},
    }
    api, expected = make(plan), {}
    for cost, (key, options) in enumerate(cycles.items(), 1):
        own = api.with_limits({**plan, "quota": CalendarWindow(100, unit, **options)})
        await own.acquire(key, cost={"quota": cost})
        await own.override(key, {"quota": 50 + cost})
        expected[key] = await own.usage(key)
    assert {key: usage async for key, usage in elsewhere(plan).scan()} == expected
