"""Freed quota reaches this limiter's waiters at once."""

import asyncio
from functools import partial

import pytest

from distlimit_async import (
    BackendUnavailable,
    Concurrency,
    CostTooLarge,
    RateLimitExceeded,
    SlidingWindowLog,
    TokenBucket,
)
from tests.waiting.crowd import RealisticClock

HOURLY = SlidingWindowLog(2, 3600)


@pytest.mark.parametrize(
    "free",
    [
        lambda limiter, permit: limiter.refund("k", cost=2),
        lambda limiter, permit: permit.settle(0),
        lambda limiter, permit: limiter.reset("k"),
        lambda limiter, permit: limiter.with_limits("9/hour").refund("k", cost=2),
    ],
    ids=["refund", "settle", "reset", "tier"],
)
async def test_freed_quota(make, crowd, free):
    limiter = make(HOURLY)
    permit = await limiter.acquire("k", cost=2)
    await crowd.join("abc", limiter)
    await free(limiter, permit)
    await crowd.run()
    assert crowd.served == {"a": 0, "b": 0}


async def test_a_refund_of_the_shared_limit_by_another_user(make, crowd):
    limiter = make({"org": HOURLY, "user": HOURLY})
    await limiter.charge({"org": "acme"}, cost=2)
    await crowd.join("a", limiter, {"org": "acme", "user": "ann"})
    await limiter.refund({"org": "acme", "user": "bob"}, cost=1)
    await crowd.run()
    assert crowd.served == {"a": 0}


async def test_a_block_is_waited_out_or_lifted(make, crowd):
    limiter = make(HOURLY)
    for key in "ab":
        await limiter.block(key, 10)
        await crowd.join(key, limiter, key)
    await limiter.unblock("a")
    await crowd.run(10, step=1)
    assert crowd.served == {"a": 0, "b": 10}


async def test_a_block_on_one_user_does_not_hold_up_the_shared_limit(make, crowd):
    limiter = make({"org": HOURLY, "user": HOURLY})
    await limiter.block({"user": "ann"}, 10)
    await crowd.join("a", limiter, {"org": "acme", "user": "ann"})
    await crowd.join("b", limiter, {"org": "acme", "user": "bob"}, cost={"org": 2})
    assert crowd.served == {"b": 0}


async def test_a_raised_limit(drained, crowd):
    limiter = await drained(HOURLY)
    await crowd.join("abc", limiter)
    limiter.update(SlidingWindowLog(4, 3600))
    await crowd.run()
    assert crowd.served == {"a": 0, "b": 0}


async def test_a_lowered_limit_fails_only_those_who_no_longer_fit(drained, crowd):
    limiter = await drained(TokenBucket(10, 10))
    await crowd.join("a", limiter, cost=1)
    await crowd.join(["large"], limiter, cost=6)
    await crowd.join(["hurried"], limiter, max_wait=9)
    await crowd.join("b", limiter)
    limiter.update(TokenBucket(1, 10, burst=5))
    await crowd.run()
    assert {name: at for name, (at, _) in crowd.failed.items()} == {"large": 0, "hurried": 0}
    assert isinstance(crowd.failed["large"][1], CostTooLarge)
    await crowd.run(20, step=1)
    assert list(crowd.served) == ["a", "b"]


async def test_an_update_that_adds_a_limit_keeps_the_order(drained, crowd):
    limiter = await drained(TokenBucket(1, 1))
    await crowd.join("abc", limiter)
    limiter.update([TokenBucket(1, 1), SlidingWindowLog(2, 10)])
    await crowd.run(11)
    assert crowd.served == {"a": 1, "b": 2, "c": 11}


@pytest.mark.parametrize("tier_first", [False, True])
async def test_an_updated_limiter_does_not_queue_behind_its_old_limits(make, crowd, tier_first):
    limiter = make("1/hour")
    if not tier_first:
        limiter.update("100/second")
    await crowd.join("ab", limiter.with_limits("1/hour"))
    limiter.update("100/second")
    assert await limiter.try_acquire("k")
    assert (list(crowd.served), limiter.waiters) == (["a"], 0)


async def test_an_update_while_a_first_attempt_is_on_its_way(drained, crowd):
    limiter = await drained(HOURLY)
    crowd.add("patient", limiter)
    crowd.add("hurried", limiter, max_wait=0)
    await asyncio.sleep(0)
    limiter.update([SlidingWindowLog(3, 3600), TokenBucket(5, 1)])
    await crowd.run()
    assert crowd.served == {"patient": 0}
    _, error = crowd.failed["hurried"]
    assert isinstance(error, RateLimitExceeded)
    assert error.decision.limits[error.decision.limit_name].retry_after >= 3600


async def test_a_clock_that_steps_back_delays_but_does_not_strand(drained, crowd, clock):
    limiter = await drained(TokenBucket(1, 1))
    await crowd.join("ab", limiter)
    clock.advance(-5)
    await crowd.run(7)
    assert crowd.served == {"a": 1, "b": 2}


async def test_closing_the_backend_fails_its_waiters(drained, crowd, backend):
    limiter = await drained(HOURLY)
    await crowd.join("abc", limiter)
    await backend.aclose()
    assert [type(error) for _, error in crowd.failed.values()] == [BackendUnavailable] * 3
    assert limiter.waiters == 0


@pytest.mark.parametrize("clock", [RealisticClock], indirect=True)
async def test_an_answer_that_a_blocked_loop_holds_up_does_not_put_off_the_turn(
    drained, crowd, clock, monkeypatch
):
    limiter = await drained(TokenBucket(2, 10))
    await crowd.join("a", limiter, cost=2)
    gate = limiter._tier.gate

    async def take_and_block_the_loop(*arguments):
        monkeypatch.undo()
        answer = await gate.ask(*arguments)
        clock.advance(10)
        return answer

    monkeypatch.setattr(gate, "ask", take_and_block_the_loop)
    await limiter.refund("k", cost=1)  # The waiter asks again, and hears that it is due in 5 s.
    await crowd.run()
    assert crowd.served == {"a": 10}


@pytest.mark.parametrize("strategy", [HOURLY, Concurrency(2)], ids=["quota", "slots"])
async def test_a_wake_up_that_overtakes_the_refusal_is_not_lost(
    make, crowd, backend, monkeypatch, strategy
):
    """They come on two connections, and only the refusal tells the waiter which claim is its."""
    holder = make(strategy)
    permit, _ = [await holder.acquire(key, cost=2) for key in ("k", "other")]
    await crowd.join("z", holder, "other")  # So the backend is listening already.
    free = permit.release if strategy.is_leased else partial(permit.settle, 0)
    prepare, held_up = backend.prepare, asyncio.Event()

    def prepare_with_slow_answers(limits):
        counts = prepare(limits)

        async def slow_take(call, take=counts.take):
            answer = await take(call)
            await held_up.wait()
            return answer

        counts.take = slow_take
        return counts

    monkeypatch.setattr(backend, "prepare", prepare_with_slow_answers)
    await crowd.join("a", make(strategy))
    await free()
    await crowd.run()
    assert not crowd.served
    held_up.set()
    await crowd.run()
    assert crowd.served == {"a": 0}
