import asyncio

import pytest

from distlimit_async import AsyncLimiter, BackendUnavailable, RateLimitExceeded, RedisBackend
from distlimit_async.events import (
    Allowed,
    Degraded,
    Denied,
    OutageEnded,
    OutageStarted,
    Queued,
    Shadowed,
    Waited,
)
from tests.observing.steps import recover
from tests.support.servers import Server, until


def kinds(events):
    return [type(event) for event in events]


async def test_each_verdict_is_one_event(make):
    events = []
    limiter = make("2/minute", observers=[events.append])
    decisions = [await limiter.try_acquire("a"), await limiter.acquire("a")]
    decisions.append(await limiter.try_acquire("a"))
    with pytest.raises(RateLimitExceeded) as refusal:
        await limiter.acquire("a", max_wait=0)
    assert kinds(events) == [Allowed, Allowed, Denied, Denied]
    assert [event.decision for event in events] == [*decisions, refusal.value.decision]
    assert {(event.limiter, event.key) for event in events} == {("test", "a")}
    assert all(event.backend_seconds > 0 for event in events)


async def test_other_verbs_are_silent_and_a_block_is_a_denial(make):
    events = []
    limiter = make("2/minute", observers=[events.append])
    await limiter.peek("a")
    await limiter.charge("a", cost=1)
    await limiter.refund("a", cost=1)
    await limiter.reset("a")
    await limiter.block("a", 5)
    assert events == []
    await limiter.try_acquire("a")
    assert kinds(events) == [Denied] and events[0].decision.blocked


async def test_shadow(make):
    events = []
    limiter = make("1/minute", shadow=True, observers=[events.append])
    await limiter.acquire()
    await limiter.acquire()
    await limiter.try_acquire()
    assert kinds(events) == [Allowed, Shadowed, Shadowed]


async def test_a_wait_comes_before_its_verdict(make, clock):
    events = []
    limiter = make("1/minute", observers=[events.append])
    await limiter.acquire("a")
    waiter = asyncio.create_task(limiter.acquire("a"))
    await until(lambda: limiter.waiters)
    assert events[1:] == [Queued("test", "a")]
    clock.advance(60)
    await waiter
    assert kinds(events) == [Allowed, Queued, Waited, Allowed]
    assert events[2] == Waited("test", "a", 60, admitted=True)


@pytest.mark.async_only
async def test_a_cancelled_wait_has_no_verdict(make):
    events = []
    limiter = make("1/minute", observers=[events.append])
    await limiter.acquire("a")
    waiter = asyncio.create_task(limiter.acquire("a"))
    await until(lambda: limiter.waiters)
    waiter.cancel()
    await asyncio.wait([waiter])
    assert events[1:] == [Queued("test", "a"), Waited("test", "a", 0, admitted=False)]


async def test_a_wait_that_gives_up_ends_in_a_denial(make, clock):
    events = []
    limiter = make("1/minute", observers=[events.append])
    await limiter.acquire("a")
    waiter = asyncio.create_task(limiter.acquire("a", max_wait=90))
    await until(lambda: limiter.waiters)
    await limiter.block("a", 3600)
    clock.advance(60)
    with pytest.raises(RateLimitExceeded):
        await waiter
    assert kinds(events) == [Allowed, Queued, Waited, Denied]
    assert not events[2].admitted


async def test_tiers_report_to_the_same_observers(make):
    events, key = [], {"org": "acme", "user": "42"}
    tier = make("1/s", observers=[events.append]).with_limits({"org": "5/s", "user": "2/s"})
    await tier.try_acquire(key)
    assert [(event.key, event.decision.limit_name) for event in events] == [(key, "user")]


async def test_an_observer_that_raises_harms_neither_the_call_nor_the_next(caplog):
    events = []
    limiter = AsyncLimiter("1/minute", observers=[lambda event: 1 / 0, events.append])
    assert await limiter.acquire()
    assert kinds(events) == [Allowed]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


@pytest.mark.parametrize("observers", [print, ["print"], [asyncio.sleep]])
def test_observers_are_a_list_of_plain_functions(observers):
    with pytest.raises(TypeError, match="observer"):
        AsyncLimiter("1/s", observers=observers)


@pytest.mark.parametrize("on_outage", ["allow", "deny"])
async def test_an_outage_starts_and_ends_once(on_outage):
    events = []
    with Server() as server:
        async with RedisBackend(server.url, timeout=30) as backend:
            limiter = AsyncLimiter(
                "9/hour", backend, name="n", on_outage=on_outage, observers=[events.append]
            )
            await limiter.try_acquire()
            server.stop()
            for _ in range(3):
                await limiter.try_acquire()
            assert kinds(events) == [Allowed, OutageStarted, Degraded, Degraded, Degraded]
            assert server.address in events[1].reason
            assert events[2].decision.allowed == (on_outage == "allow")
            await recover(server, limiter)
    assert [kind for kind in kinds(events[5:]) if kind is not Degraded] == [OutageEnded, Allowed]
    assert events[-2].seconds > 0


async def test_an_outage_that_is_raised_is_no_verdict():
    events = []
    with Server() as server:
        server.stop()
        async with RedisBackend(server.url, timeout=30) as backend:
            limiter = AsyncLimiter("9/hour", backend, name="n", observers=[events.append])
            with pytest.raises(BackendUnavailable):
                await limiter.try_acquire()
    assert kinds(events) == [OutageStarted]
