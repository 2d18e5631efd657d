"""Waiters are judged again when amounts change, and when a change ends."""

import pytest

from distlimit_async import Concurrency, CostTooLarge, LocalFallback, RateLimitExceeded

pytestmark = pytest.mark.async_only


@pytest.fixture
def change(elsewhere):
    """Makes a change in another process."""
    return lambda verb, *args, **options: getattr(elsewhere("2/hour"), verb)(*args, **options)


@pytest.mark.parametrize("arguments", [("override", "k", 4), ("scale", 2)])
async def test_a_raise_lets_them_in_within_a_second(crowd, make, change, arguments):
    await crowd.join("abcde", make("2/hour"))
    await crowd.run(3)
    await change(*arguments)
    await crowd.run(1)
    assert [*crowd.served] == [*"abcd"]


async def test_that_holds_among_many_who_seldom_poll(crowd, make, change):
    api = make("2/hour")
    for n in range(60):
        await api.charge(f"k{n}", cost=2)
        await crowd.join([n], api, f"k{n}")
    await crowd.run(4)
    for n in 17, 0, 59, 58:  # Whichever of them looks out for changes, another takes over.
        await change("override", f"k{n}", 3)
        await crowd.run(1)
        assert n in crowd.served
    assert len(crowd.served) == 4


@pytest.mark.parametrize("amount", [0, 1])
async def test_they_go_as_a_lowering_ends(crowd, make, change, amount):
    await change("override", "k", amount, seconds=5)
    api = make("2/hour")
    await api.charge("k", cost=amount)
    await crowd.join("a", api, max_wait=6)
    await crowd.join("b", api, cost=1 - amount)
    calls = crowd.count_calls()
    await crowd.run(6)
    assert crowd.served == {"a": 5, "b": 5}
    assert len(calls) < 60


async def test_a_cost_that_is_too_large_for_now_waits(crowd, make, change):
    await change("scale", 0.5, seconds=5)
    await crowd.join("a", make("2/hour"), cost=2)
    await crowd.run(6)
    assert crowd.served == {"a": 5}


@pytest.mark.parametrize(("amount", "error"), [(0, RateLimitExceeded), (1, CostTooLarge)])
async def test_they_give_up_if_they_can_no_longer_fit(crowd, make, change, amount, error):
    await crowd.join("abc", make("2/hour"), cost=2)
    await change("override", "k", amount)
    await crowd.run(1)
    assert {name: type(why) for name, (_, why) in crowd.failed.items()} == dict.fromkeys(
        "bc", error
    )


async def test_more_slots(crowd, make, elsewhere):
    await crowd.join("abcd", make(Concurrency(1)))
    await elsewhere(Concurrency(1)).override("k", 3)
    await crowd.run(1)
    assert [*crowd.served] == [*"abc"]
    await crowd.cancel("d")
    for name in "abc":
        await crowd.tasks[name].result().release()


async def test_forget_lets_them_in(crowd, make, change):
    await crowd.join("abc", make("2/hour"))
    await change("forget", "k")
    await crowd.run(1)
    assert [*crowd.served] == [*"abc"]


@pytest.mark.parametrize("store", ["memory", "redis", "sqlite", "postgres"], indirect=True)
async def test_a_steady_call_is_one_step(crowd, make, clock):
    api = make("100/hour")
    await api.override("k", 200, seconds=3600)
    await api.scale(0.5, seconds=3600)
    calls = crowd.count_calls()
    for _ in range(5):
        await api.acquire("k")
        await api.try_acquire("j")
        clock.advance(0.6)
    assert calls == ["take"] * 10


async def test_in_an_outage_the_last_known_amounts_hold(crowd, make, change, clock):
    api = make("2/hour", on_outage=LocalFallback(0.5))
    await change("override", "k", 8)
    await change("override", "shut", 0, seconds=30)
    assert [bool(await api.peek(key)) for key in ("k", "shut")] == [True, False]
    with crowd.outage():
        assert sum([bool(await api.try_acquire("k")) for _ in range(9)]) == 4
        assert (await api.try_acquire("shut")).retry_after == 30
        clock.advance(30)
        assert await api.try_acquire("shut")
