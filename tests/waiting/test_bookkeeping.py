"""The queues in a process neither spin, nor leak, nor do work for each waiter on every call."""

import sys
import threading
from contextlib import contextmanager

import pytest

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend, RateLimitExceeded, TokenBucket
from tests.support.servers import wait_until


@pytest.fixture
def backend(clock):
    return MemoryBackend(clock=clock)


@pytest.fixture
def make(backend, crowd):
    return lambda limits, **options: AsyncLimiter(limits, backend, name="n", **options)


@contextmanager
def counting_steps():
    """Yields a list that gains an item for each line of Python that runs."""
    steps, before = [], sys.gettrace()

    def trace(frame, event, argument):
        steps.append(event)
        return trace

    sys.settrace(trace)
    try:
        yield steps
    finally:
        sys.settrace(before)


class FewCalls(list):
    """Turns a loop of backend calls that never yields into a failure, rather than a hang."""

    def append(self, verb):
        assert len(self) < 100, "it keeps calling the backend"
        super().append(verb)


async def test_a_blocked_call_that_costs_nothing_sleeps_behind_another(make, crowd):
    limiter = make(TokenBucket(5, 1))
    await limiter.block("k", 2)
    await crowd.join(["first"], limiter, tenant="a")
    crowd._tap.calls = FewCalls()
    await crowd.join(["free"], limiter, tenant="b", cost=0)
    await crowd.join(["tier"], limiter.with_limits(TokenBucket(6, 1)), tenant="c")
    await crowd.run(2)
    assert crowd.served == {"first": 2, "free": 2, "tier": 2}


async def test_a_light_call_passes_once_the_heavy_one_before_it_is_cancelled(make, crowd):
    limiter = make("1000/hour")
    await limiter.charge("k", cost=400)
    await crowd.join(["job"], limiter, tenant="a", cost=700)
    await crowd.join(["heavy"], limiter, tenant="b", cost=700)
    await crowd.join(["light"], limiter, tenant="b")
    await crowd.cancel("heavy")
    assert crowd.served == {"light": 0}


async def test_a_denial_takes_no_more_work_behind_many_tenants(drained, crowd):
    limiter, work = await drained(TokenBucket(1, 3600)), []
    for tenants in range(10), range(10, 300):
        for tenant in tenants:
            crowd.add(tenant, limiter, tenant=str(tenant))
        await crowd.run()
        with counting_steps() as steps:
            decision = await limiter.try_acquire("k")
        assert decision.retry_after == 3600 * (tenants.stop + 1)
        work.append(len(steps))
    assert work[1] < 1.5 * work[0]


@pytest.mark.parametrize("behind_a_tier", [False, True])
async def test_an_update_does_not_have_every_user_of_a_shared_limit_ask(make, crowd, behind_a_tier):
    limiter = make({"org": TokenBucket(1, 3600), "user": "10/second"})
    await limiter.acquire({"org": "o", "user": "first"})
    if behind_a_tier:
        tier = limiter.with_limits({"org": TokenBucket(2, 7000, burst=1), "user": "10/second"})
        await crowd.join(["tier"], tier, {"org": "o", "user": "first"})
    for user in range(100):
        crowd.add(user, limiter, {"org": "o", "user": str(user)})
    await crowd.run()
    calls = crowd.count_calls()
    limiter.update({"org": TokenBucket(2, 3600, burst=1), "user": "10/second"})
    await crowd.run()
    assert len(calls) < 10
    await crowd.run(4 * 3600, step=1800)
    assert list(crowd.served)[:3] == (["tier", 0, 1] if behind_a_tier else [0, 1, 2])


async def test_an_update_to_equal_limits_leaves_a_waiter_its_place(drained, make, crowd):
    strategy = TokenBucket(1, 1)
    first, second = await drained(strategy), make(strategy)
    await crowd.join(["first"], first)
    await crowd.join(["second"], second)
    first.update(TokenBucket(1, 1))
    await crowd.run(2)
    assert crowd.served == {"first": 1, "second": 2}


async def test_tenants_that_give_up_behind_a_far_turn_are_forgotten(drained, crowd):
    limiter = await drained(TokenBucket(1, 3600))
    await crowd.join("abc", limiter)
    for tenant in range(50):
        await crowd.join([tenant], limiter, tenant=str(tenant))
        await crowd.cancel(tenant)
    (by_priority,) = limiter._engine.scheduler._queues.by_count.values()
    assert by_priority[0].tenants == 1


def test_threads_that_arrive_together_do_not_exceed_max_waiters(clock):
    together, refused = threading.Barrier(4), []

    def pause_before_the_queue(event):
        if type(event).__name__ == "Queued":
            together.wait(10)

    backend = MemoryBackend(clock=clock)
    limiter = Limiter(
        "4/second", backend, name="n", max_waiters=1, observers=[pause_before_the_queue]
    )
    limiter.charge(cost=4)

    def call():
        try:
            limiter.acquire()
        except RateLimitExceeded as error:
            refused.append(error)

    threads = [threading.Thread(target=call, daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    wait_until(lambda: limiter.waiters + len(refused) == 4, "the threads wait or are refused")
    waiters = limiter.waiters
    clock.advance(1)
    for thread in threads:
        thread.join(10)
    assert (waiters, len(refused)) == (1, 3)


async def test_what_a_cancelled_urgent_call_saved_up_goes_to_the_next_urgent_one(drained, crowd):
    limiter = await drained(TokenBucket(1, 1, burst=10))
    await crowd.join(["cancelled", "urgent"], limiter, cost=10, priority=1)
    await crowd.join(["batch"], limiter, cost=5)
    await crowd.run(7)
    await crowd.cancel("cancelled")
    await crowd.run(8)
    assert crowd.served == {"urgent": 10, "batch": 15}
