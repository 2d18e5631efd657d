"""A rate that is learned from refusals."""

import pickle
from datetime import timedelta
from random import Random

import pytest

from distlimit_async import AsyncLimiter, LearnedRate, MemoryBackend, RateLimitExceeded
from distlimit_async.testing import ManualClock
from scripts.learning.hidden import KINDS, Flaky
from scripts.learning.simulation import Case, learned
from tests.support.timeline import START, denied, expect


async def rate(limiter, key="k"):
    """As `usage` gives it, which a decision must agree with."""
    by_usage = (await limiter.usage(key))["1s"].rate
    assert (await limiter.peek(key)).limits["1s"].rate == by_usage
    return by_usage


async def at_full_pace(limiter, clock, calls):
    permits = []
    for _ in range(calls):
        clock.advance((await limiter.peek("k")).retry_after)
        permits.append(await limiter.acquire("k", max_wait=0))
    return permits


async def test_it_paces_evenly_from_its_first_guess(make, clock):
    limiter = make(LearnedRate(0.5, 1))
    assert await rate(limiter) == 0.5
    assert (await limiter.try_acquire("k")).limits["1s"].rate == 0.5
    denial = await limiter.try_acquire("k")
    expect(denial, denied(retry_after=2))
    assert pickle.loads(pickle.dumps(denial)).as_dict()["limits"]["1s"]["rate"] == 0.5
    usage = (await limiter.usage("k"))["1s"]
    assert (usage.used, usage.resets_at.timestamp()) == (1, START + 2)


async def test_it_rises_only_while_it_holds_calls_up(make, clock):
    limiter = make(LearnedRate(10, 1, maximum=15))
    for gap in [0.2] * 10 + [3600, 0.2]:
        await limiter.acquire("k", max_wait=0)
        clock.advance(gap)
    assert await rate(limiter) == 10
    await at_full_pace(limiter, clock, 11)
    assert await rate(limiter) == pytest.approx(12, abs=0.001)
    await at_full_pace(limiter, clock, 20)
    assert (await rate(limiter), await rate(limiter, "j")) == (15, 10)


@pytest.mark.parametrize("order", [[7], [0, 1, 2, 3, 4, 5, 6, 7], [5, 7, 7, 0, 3]])
async def test_the_refusals_of_one_overload_count_once(make, clock, order):
    limiter = make(LearnedRate(10, 1, maximum=10))
    permits = await at_full_pace(limiter, clock, 9)
    for number in order:
        await permits[number].refused()
    assert await rate(limiter) == 9
    await at_full_pace(limiter, clock, 2)  # a probe, and the call that finds it not refused
    reopened = await rate(limiter)
    await permits[8].refused()
    assert await rate(limiter) == reopened


async def test_while_probes_are_refused_they_get_rarer(make, clock):
    limiter, waits = make(LearnedRate(10, 1)), []
    for _ in range(30):
        (probe,) = await at_full_pace(limiter, clock, 1)
        await probe.refused()
        waits.append((await limiter.peek("k")).retry_after)
    assert waits[1:] == sorted(waits[1:]) and waits[-1] == 60
    await at_full_pace(limiter, clock, 2)
    assert await rate(limiter) == pytest.approx(0.45, rel=0.11)


async def test_it_never_falls_below_its_minimum(make, clock):
    limiter = make(LearnedRate(10, 1, minimum=8))
    for _ in range(8):
        await (await at_full_pace(limiter, clock, 3))[-1].refused()
    assert await rate(limiter) == 8


@pytest.mark.parametrize("limits", [LearnedRate(10, 1), "100/minute"], ids=["learned", "plain"])
async def test_retry_after_is_obeyed_whenever_it_comes(make, clock, limits):
    limiter = make(limits)
    first, second = await at_full_pace(limiter, clock, 2)
    await first.refused(5)
    await second.refused(timedelta(seconds=30))
    with pytest.raises(RateLimitExceeded) as refusal:
        await limiter.acquire("k", max_wait=10)
    assert refusal.value.retry_after == 30
    with pytest.raises(TypeError, match="retry_after"):
        await first.refused("5")


async def test_it_is_kept_for_a_day_and_until_a_reset(make, clock):
    limiter = make(LearnedRate(10, 1))
    await (await limiter.acquire("k")).refused()
    clock.advance(86_400)
    assert await rate(make(LearnedRate(10, 1))) == 9
    assert [key async for key, _ in limiter.scan()] == ["k"]
    clock.advance(1)
    assert await rate(limiter) == 10
    permit = await limiter.acquire("k")
    await limiter.reset("k")
    await permit.refused()
    assert await rate(limiter) == 10


async def test_an_amount_is_a_ceiling_on_the_same_count(make, clock):
    limiter = make(LearnedRate(10, 1, maximum=40))
    assert await rate(limiter.with_limits(LearnedRate(0.5, 1, maximum=0.5))) == 0.5
    await limiter.with_amounts(4).try_acquire("k")
    expect(await limiter.peek("k"), denied(retry_after=0.25))
    await limiter.override("j", 2)
    await limiter.scale(0.125)
    assert (await rate(limiter, "i"), await rate(limiter, "j")) == (5, 1)


async def test_it_combines_with_other_limits(make, clock):
    limiter = make({"1s": LearnedRate(10, 1), "day": "2/day"})
    permits = await at_full_pace(limiter, clock, 2)
    await permits[1].refused()
    denial = await limiter.try_acquire("k")
    assert (denial.limit_name, denial.limits["day"].rate) == ("day", None)
    assert denial.limits["1s"].rate == pytest.approx(9.18)
    assert await limiter.settle(permits[0].ticket, 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("guess", [(10, 1), (700, 1), (0.003, 86_400), (10**7, 0.001)], ids=str)
async def test_every_store_learns_the_same(make, clock, seed, guess):
    dice, strategy = Random(seed), LearnedRate(*guess)
    own_clock = ManualClock(START)
    limiters = (
        make({"a": strategy}),
        AsyncLimiter({"a": strategy}, MemoryBackend(clock=own_clock), name="t"),
    )
    permits, share_refused = [], 0
    for step in range(300):
        share_refused = dice.choice([0, 0, 0.03, 0.9]) if step % 30 == 0 else share_refused
        ours, theirs = [await each.peek("k") for each in limiters]
        assert ours == theirs, step
        gap = ours.retry_after * dice.choice([1, 1, 1, 1.1, 3])
        for each in clock, own_clock:
            each.advance(min(gap, 10**7))
        if await limiters[1].peek("k"):
            permits.append([await each.acquire("k", max_wait=0) for each in limiters])
        chosen, retry_after = dice.choice(permits[-3:]), dice.choice([None] * 9 + [2])
        is_refused, is_given_back = dice.random() < share_refused, dice.random() < 0.05
        for permit in chosen:
            if is_refused:
                await permit.refused(retry_after)
            elif is_given_back:
                await permit.settle(0)


@pytest.mark.parametrize("title", KINDS)
@pytest.mark.parametrize(("trip", "guess"), [(0.02, 10), (0.5, 0.1)])
def test_it_finds_a_hidden_limit(title, trip, guess):
    outcome = learned(Case(KINDS[title], 20, trip, 8, guess))
    assert outcome.used >= 0.9
    assert outcome.refused < 0.02 or KINDS[title] is Flaky


@pytest.mark.parametrize("title", ["A token bucket", "A one-second window"])
def test_it_has_settled_after_a_minute(title, monkeypatch):
    monkeypatch.setattr("scripts.learning.simulation.SECONDS", 120)
    assert learned(Case(KINDS[title], 100, 0.1, 8, 0.1)).used >= 0.9


@pytest.mark.wide
def test_stray_errors_do_not_hold_a_fast_rate_down():
    assert learned(Case(Flaky, 1000, 0.1, 8, 10)).used >= 0.5


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((0, 1), {}, ValueError, "initial must be a number from 1e-06"),
        (("2", 1), {}, TypeError, "'2'"),
        ((float("nan"), 1), {}, ValueError, "nan"),
        ((2, 0), {}, ValueError, "period"),
        ((2, 1), {"minimum": 3}, ValueError, "minimum must be a number from 1e-06 to 2, not 3"),
        ((2, 1), {"maximum": 1}, ValueError, "maximum must be a number from 2 to"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        LearnedRate(*arguments, **options)


def test_it_is_a_value():
    strategy = LearnedRate(2, 1, maximum=200)
    assert repr(strategy) == "LearnedRate(2, 1, maximum=200)"
    assert (
        pickle.loads(pickle.dumps(strategy))
        == strategy
        == LearnedRate(2, 1)
        != LearnedRate(3, 1, maximum=200)
    )
