"""Decisions, permits and errors as values, and shadow mode."""

import asyncio
import pickle

import pytest

import distlimit_async
from distlimit_async import AsyncLimiter, CostTooLarge, RateLimitExceeded, TokenBucket
from tests.support.timeline import allowed, denied, expect, move, remaining


async def test_a_decision_is_true_when_allowed(make):
    limiter = make("1/s")
    assert [bool(await limiter.try_acquire()) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("field", ["allowed", "remaining", "retry_after", "limits", "blocked"])
async def test_results_are_immutable(field):
    limiter = AsyncLimiter("5/s")
    for result in (await limiter.try_acquire(), await limiter.acquire()):
        with pytest.raises(AttributeError):
            setattr(result, field, 0)


async def test_a_decision_does_not_change_afterwards(make, clock):
    limiter = make(TokenBucket(5, 5))
    decision = await limiter.try_acquire(cost=2)
    move(clock, 1)
    await limiter.try_acquire(cost=4)
    limiter.update(TokenBucket(50, 5))
    expect(
        decision.limits["5s"],
        {"remaining": 3, "capacity": 5, "reset_after": 2, "strategy": TokenBucket(5, 5)},
    )


async def test_reprs_help():
    limiter = AsyncLimiter(TokenBucket(17, 60), name="search")
    assert "search" in repr(limiter)
    assert "TokenBucket" in repr(limiter)
    assert "remaining=16" in repr(await limiter.try_acquire())


async def test_rate_limit_exceeded_carries_its_decision_also_when_pickled(make):
    limiter = make({"sms": "1/minute"})
    await limiter.acquire()
    with pytest.raises(RateLimitExceeded, match="sms") as caught:
        await limiter.acquire(max_wait=0)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error) == str(caught.value)
        assert error.retry_after == error.decision.limits["sms"].retry_after == 60
        expect(error.decision, denied(limit_name="sms", remaining=0))


async def test_cost_too_large_pickles():
    with pytest.raises(CostTooLarge) as caught:
        await AsyncLimiter("100/s").acquire(cost=101)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "name", ["RateLimitExceeded", "CostTooLarge", "BackendUnavailable", "BackendMisconfigured"]
)
def test_errors_share_a_base(name):
    assert issubclass(getattr(distlimit_async, name), distlimit_async.LimiterError)


async def test_a_shadow_counts_as_usual_but_lets_every_call_through(make):
    shadow = make("2/minute", name="tried", shadow=True)  # No other test leaves it a live twin.
    decisions = [await shadow.try_acquire("k") for _ in range(3)]
    assert [(bool(each), each.shadowed) for each in decisions] == [
        (True, False),
        (True, False),
        (True, True),
    ]
    real = make("2/minute", name="tried")  # It takes over what the shadow has stored.
    await real.refund("k", cost=1)
    assert await remaining(real) == {"1m": 1}  # The third call was not charged.


async def test_a_shadow_never_waits_even_on_a_block(make):
    limiter = make("2/minute", shadow=True)
    await limiter.block("k", 60)
    async with asyncio.timeout(30):
        expect(await limiter.acquire("k"), {"allowed": True, "shadowed": True, "waited": 0})
    expect(await limiter.peek("k"), {"allowed": True, "shadowed": True})


async def test_a_shadowed_permit_has_nothing_to_give_back(make):
    limiter = make("2/minute", shadow=True)
    expect(await limiter.acquire("k", cost=2), allowed(shadowed=False))
    permit = await limiter.acquire("k", cost=2)
    await permit.settle(0)
    assert await remaining(limiter) == {"1m": 0}


async def test_an_observer_that_raises_is_logged_and_harms_no_call(make, caplog):
    events = []
    limiter = make("1/minute", observers=[lambda event: 1 / 0, events.append])
    assert [bool(await limiter.try_acquire()) for _ in range(2)] == [True, False]
    assert len(events) == 2
    assert "ZeroDivisionError" in caplog.text
