"""To try a rule in shadow, or to update a limit, harms nothing that it does not name."""

import copy

import pytest

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    Concurrency,
    FixedWindow,
    RedisBackend,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async.events import Shadowed
from tests.support.timeline import admitted

PLAN = {"burst": "10/s", "quota": "100/day"}


def amounts(limiter):
    return {name: strategy.limit for name, strategy in limiter.limits.items()}


@pytest.mark.parametrize("first", ["live", "shadow"])
async def test_a_shadow_beside_a_live_limiter_counts_apart(make, first):
    events, made = [], {}
    for kind in sorted(["live", "shadow"], key=first.__ne__):
        options = {"shadow": True, "observers": [events.append]} if kind == "shadow" else {}
        made[kind] = make("6/minute" if options else "10/minute", **options)
    live, shadow = made["live"], made["shadow"]
    served = 0
    for _ in range(12):
        assert await shadow.try_acquire("k")
        served += bool(await live.try_acquire("k"))
    assert served == 10
    assert [each.limiter for each in events if isinstance(each, Shadowed)] == ["test"] * 6
    await shadow.with_amounts(7).reset("k")
    await shadow.block("other", 60)
    assert not await live.peek("k") and await live.peek("other")


async def test_so_it_does_through_another_backend_object_on_the_same_store(redis_url):
    async with (
        RedisBackend(redis_url, timeout=30) as one,
        RedisBackend(f"{redis_url}/0", timeout=30) as two,
    ):
        live = AsyncLimiter("5/hour", one, name="test")
        await admitted(AsyncLimiter("3/hour", two, name="test", shadow=True), 3)
        assert await admitted(live, 6) == 5


async def test_a_shadows_ticket_cannot_change_the_live_count(make):
    live, shadow = make("5/hour"), make("5/hour", shadow=True)
    ticket = (await shadow.acquire("k")).ticket
    with pytest.raises(ValueError, match="another limiter's"):
        await live.settle(ticket, 3)
    assert await shadow.settle(ticket, 3) and (await live.peek("k")).remaining == 5


async def test_a_plan_follows_an_update_except_in_the_amounts_that_it_names(make):
    free = make(PLAN)
    pro = free.with_amounts({"quota": 500})
    team, twin = pro.with_amounts({"burst": 50}), copy.copy(pro)
    other = free.with_limits(PLAN)
    free.update({"burst": "5/s", "quota": "200/day", "running": Concurrency(9)})
    assert amounts(pro) == amounts(twin) == {"burst": 5, "quota": 500, "running": 9}
    assert amounts(team) == {"burst": 50, "quota": 500, "running": 9}
    assert amounts(other) == {"burst": 10, "quota": 100}
    free.update({"quota": None, "running": None})
    assert await admitted(pro, 9) == 5


def test_what_a_plan_updates_itself_stays_its_own():
    free = AsyncLimiter(PLAN | {"hourly": "50/hour"})
    pro = free.with_amounts({"quota": 500})
    pro.update({"burst": "20/s"})
    free.update({"burst": "1/s", "hourly": "40/hour"})
    assert amounts(pro) == {"burst": 20, "quota": 500, "hourly": 40}
    assert amounts(free)["burst"] == 1


def test_a_plan_of_one_limit_follows_it_to_another_period():
    free = AsyncLimiter("10/minute")
    pro = free.with_amounts(100)
    free.update("10/hour")
    assert pro.limits == {"1h": SlidingWindowLog(100, 3600)}


@pytest.mark.parametrize(
    ("before", "update", "after"),
    [
        (PLAN, {"burst": "5/s"}, {"burst": 5, "quota": 100}),
        (PLAN, {"quota": None}, {"burst": 10}),
        (PLAN, {}, {"burst": 10, "quota": 100}),
        (PLAN, "5/s", {"burst": 5, "quota": 100}),
        ({"rate": "10/s"}, "5/minute", {"rate": 5}),
        ("10/s; 100/day", "5/s", {"1s": 5, "1d": 100}),
        ("10/s; 100/day", {"1d": None}, {"1s": 10}),
        ("10/s; 100/day", "5/s; 9/hour", {"1s": 5, "1h": 9}),
        ("10/s", "5/minute", {"1m": 5}),
    ],
)
def test_an_update_keeps_the_limits_that_it_does_not_name(before, update, after):
    (limiter := AsyncLimiter(before)).update(update)
    assert amounts(limiter) == after


@pytest.mark.parametrize(
    ("update", "rule"),
    [
        ("5/minute", "not clear which of 'burst', 'quota'"),
        ({"brust": None}, "names 'brust'"),
        ({"burst": None, "quota": None}, "remove them all"),
        ({"burst": "5/s", "quota": "5/fortnight"}, "fortnight"),
    ],
)
def test_an_unclear_update_changes_nothing(update, rule):
    limiter = AsyncLimiter(PLAN)
    with pytest.raises(ValueError, match=rule):
        limiter.update(update)
    assert amounts(limiter) == {"burst": 10, "quota": 100}


@pytest.mark.parametrize(
    ("before", "rate", "after"),
    [
        (TokenBucket(100, 60), "200/minute", TokenBucket(200, 60)),
        (TokenBucket(100, 60, burst=10), "200/minute", TokenBucket(200, 60, burst=20)),
        (
            CalendarWindow(100, "day", tz="Asia/Tokyo"),
            "200/day",
            CalendarWindow(200, "day", tz="Asia/Tokyo"),
        ),
        (
            FixedWindow(100, 60, start="first_call"),
            "200/minute",
            FixedWindow(200, 60, start="first_call"),
        ),
    ],
    ids=repr,
)
@pytest.mark.parametrize("named", [False, True])
async def test_a_rate_string_keeps_the_algorithm_and_the_usage(make, before, rate, after, named):
    limiter = make({"rate": before} if named else before)
    await limiter.acquire("k", cost=7)
    for update in "0/" + rate.partition("/")[2], rate:
        limiter.update({"rate": update} if named else update)
    assert [*limiter.limits.values()] == [after]
    assert [usage.used for usage in (await limiter.usage("k")).values()] == [7]


def test_it_keeps_the_algorithm_under_another_period_too():
    (limiter := AsyncLimiter(TokenBucket(100, 60))).update("5/s")
    assert limiter.limits == {"1s": TokenBucket(5, 1)}
