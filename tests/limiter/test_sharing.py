"""Who shares a count, and what a change of limits keeps."""

import pytest

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    FixedWindow,
    LeakyBucket,
    RateLimitExceeded,
    SlidingWindowLog,
    TokenBucket,
)
from tests.support.timeline import STRATEGIES, admitted, allowed, denied, expect, remaining, resized

AWKWARD = [
    *["", " ", "a", "A", "a ", "a:b", "a%3Ab", "a\\:b", "{}", "{a}b", "%7Ba%7Db", "*", "a\r\nb"],
    *["\x00", "\u00e9", "e\u0301", "\U0001f511", "\ud800", "\udc80", "?", "'\"]]--"],
    *["x" * 100_000 + "1", "x" * 100_000 + "2"],
]


async def test_any_text_is_a_key_of_its_own(make):
    limiter = make("1/minute")
    assert [await admitted(limiter, 2, key) for key in AWKWARD] == [1] * len(AWKWARD)


async def test_any_text_is_a_name_of_its_own(make):
    names = [text for text in AWKWARD if 0 < len(text) < 100]
    limiters = [make("1/minute", name=name) for name in names]
    limiters += [make({name: "1/minute"}) for name in names]
    assert [await admitted(limiter, 2) for limiter in limiters] == [1] * len(limiters)


@pytest.mark.parametrize("glue", [":", "|", "/", " ", "}", "}:", "\x00"])
async def test_names_and_keys_do_not_run_together(make, glue):
    for name, limit, key in [
        (f"a{glue}b", "c", "d"),
        ("a", f"b{glue}c", "d"),
        ("a", "b", f"c{glue}d"),
        ("a", "c", f"b{glue}d"),
    ]:
        limiter = make({limit: "1/minute"}, name=name)
        assert await limiter.try_acquire(key)
        await limiter.block(key, 60)


async def test_limiters_without_a_backend_share_nothing():
    assert [await admitted(AsyncLimiter("1/day", name="same"), 2) for _ in range(2)] == [1, 1]


async def test_each_strategy_period_and_option_counts_apart(make):
    variants = [
        *STRATEGIES.values(),
        TokenBucket(10, 61),
        SlidingWindowLog(10, 60, segments=5),
        CalendarWindow(10, "week"),
        CalendarWindow(10, "day", tz="Asia/Tokyo"),
    ]
    for strategy in variants:
        assert await make({"same": strategy}).try_acquire("k", cost=10), strategy


async def test_a_count_is_shared_whatever_other_limits_stand_beside_it(make):
    await make("5/s; 100/day").try_acquire("k", cost=3)
    assert await remaining(make("100/day; 50/hour")) == {"1d": 97, "1h": 50}


async def test_usage_carries_over_between_tiers(make, strategy):
    free = make(strategy)
    paid = free.with_limits(resized(strategy, limit=100))
    await free.try_acquire("k", cost=10)
    left = 0 if isinstance(strategy, LeakyBucket) else 90
    expect(await paid.peek("k"), {"remaining": left, "capacity": 100})
    expect(await free.peek("k"), denied(capacity=10))


async def test_a_lowered_limit_holds_no_longer_than_the_last_write_promised(make, strategy, clock):
    limiter = make(strategy)
    last = await limiter.try_acquire("k", cost=10)
    limiter.update(resized(strategy, limit=1))
    decision = await limiter.try_acquire("k")
    expect(decision, denied(remaining=0, capacity=1))
    assert decision.retry_after <= decision.reset_after <= last.reset_after
    clock.advance(last.reset_after)
    expect(await limiter.peek("k"), allowed(remaining=1, reset_after=0))


async def test_a_raised_rate_reads_the_old_state(play):
    await play(
        TokenBucket(1, 2, burst=16),
        (0, "try", 3),
        (0, "update", TokenBucket(30, 2, burst=16)),
        (0, "try", 1, allowed(remaining=12)),
    )


async def test_with_limits_keeps_the_name_backend_and_options(make):
    events = []
    free = make("1/minute", strategy=FixedWindow, max_wait=0, observers=[events.append])
    paid = free.with_limits("2/minute")
    assert (paid.name, paid.backend) == (free.name, free.backend)
    assert paid.limits == {"1m": FixedWindow(2, 60)}
    assert free.limits == {"1m": FixedWindow(1, 60)}
    await paid.acquire(cost=2)
    with pytest.raises(RateLimitExceeded):
        await paid.acquire()
    assert len(events) == 2


async def test_an_update_reaches_functions_that_were_decorated_before(make):
    limiter = make("1/minute", max_wait=0)

    @limiter.throttle("k")
    async def work():
        pass

    await work()
    limiter.update("3/minute")
    await work()
    assert await remaining(limiter) == {"1m": 1}


async def test_a_permit_settles_the_limits_that_it_was_charged_to(make):
    limiter = make("10/minute")
    permit = await limiter.acquire("k", cost=8)
    limiter.update("20/minute; 50/hour")
    await limiter.acquire("k", cost=5)
    await permit.settle(2)
    assert await remaining(limiter) == {"1m": 13, "1h": 45}
