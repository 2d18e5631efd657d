"""Calls that are already queued ride out a short outage."""

import asyncio
from itertools import pairwise

import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    LeakyBucket,
    LocalFallback,
    RateLimitExceeded,
    RedisBackend,
)
from tests.faults.conftest import recovered
from tests.support.proxy import Proxy
from tests.support.servers import Server
from tests.waiting.crowd import Crowd, idle
from tests.waiting.paces import not_on_fakeredis

PACED = LeakyBucket(10, 1)
every_policy = pytest.mark.parametrize("on_outage", ["raise", "allow", "deny"])


def is_paced(served):
    times = sorted(served.values())
    return all(round(b - a, 6) >= 0.1 for a, b in pairwise(times))


@not_on_fakeredis
@every_policy
@pytest.mark.parametrize("seconds", [0.15, 4.5])
async def test_the_queue_rides_out_a_short_outage(make, crowd, on_outage, seconds):
    await crowd.join(range(30), make(PACED, on_outage=on_outage))
    await crowd.run(0.25, step=0.05)
    with crowd.outage():
        await crowd.run(seconds, step=0.05)
    assert (list(crowd.served), crowd.failed) == ([0, 1, 2], {})
    await crowd.run(3.7, step=0.05)
    assert list(crowd.served) == list(range(30))
    assert is_paced(crowd.served)
    assert not any(task.result().degraded for task in crowd.tasks.values())


@not_on_fakeredis
@every_policy
async def test_after_five_seconds_the_policy_decides(make, crowd, on_outage):
    limiter = make(PACED, on_outage=on_outage)
    await crowd.join(range(30), limiter)
    with crowd.outage():
        await crowd.run(6, step=0.1)
    assert limiter.waiters == 0
    if on_outage == "allow":
        assert all(crowd.tasks[n].result().degraded for n in range(1, 30))
    else:
        assert [type(error) for _, error in crowd.failed.values()] == [BackendUnavailable] * 29


@not_on_fakeredis
async def test_each_outage_has_its_own_five_seconds(make, crowd):
    await crowd.join(range(40), make(PACED))
    for _ in range(3):
        with crowd.outage():
            await crowd.run(4, step=0.1)
        await crowd.run(1, step=0.1)
    assert not crowd.failed


@not_on_fakeredis
@every_policy
async def test_nobody_rides_out_an_outage_beyond_max_wait(make, crowd, on_outage):
    limiter = make(PACED, on_outage=on_outage)
    await crowd.join(["served", "patient"], limiter)
    await crowd.join(["hurried"], limiter, max_wait=1)
    with crowd.outage():
        await crowd.run(1.1, step=0.1)
    assert crowd.tasks["hurried"].done()
    if "hurried" in crowd.failed:
        assert isinstance(crowd.failed["hurried"][1], BackendUnavailable | RateLimitExceeded)
    await crowd.run(1, step=0.1)
    assert not crowd.tasks["patient"].result().degraded


@pytest.mark.parametrize("on_outage", ["raise", "allow"])
async def test_the_queue_rides_out_a_redis_that_refuses_writes(clock, on_outage):
    with Server() as server:
        async with RedisBackend(server.url, clock=clock, timeout=30) as backend:
            crowd = Crowd(backend)
            limiter = AsyncLimiter(PACED, backend, name="t", on_outage=on_outage)
            await crowd.join(range(8), limiter)
            with server.refusing_writes():
                await crowd.run(0.15, step=0.05)
            assert (list(crowd.served), crowd.failed) == ([0], {})
            await recovered(lambda: limiter.peek("other"))  # The breaker keeps real time.
            await crowd.run(2, step=0.1)
    assert list(crowd.served) == list(range(8))
    assert is_paced(crowd.served)


async def test_waiters_on_a_local_fallback_do_not_wait_for_a_silent_server(
    server, redis_url, clock
):
    with Proxy(server.port) as proxy:
        async with RedisBackend(proxy.url, clock=clock, timeout=0.2) as backend:
            crowd = Crowd(backend)
            policy = LocalFallback(0.5)
            limiter = AsyncLimiter(LeakyBucket(20, 1), backend, name="test", on_outage=policy)
            proxy.go_silent()
            for _ in range(2):  # which opens the breaker
                assert (await limiter.peek("k")).degraded
            for n in range(20):
                crowd.add(n, limiter)
            while limiter.waiters < 19:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.3)  # Now it is time for a probe, which will get no answer.
            for _ in range(19):
                clock.advance(0.1)
                await idle()
            assert list(crowd.served.values()) == [n / 10 for n in range(20)]


async def test_allow_lets_a_call_pass_the_waiters_that_ride_an_outage_out(drained, crowd):
    limiter = await drained(LeakyBucket(1, 3600), on_outage="allow")
    await crowd.join("a", limiter)
    with crowd.outage():
        for decision in await limiter.try_acquire("k"), await limiter.acquire("k", max_wait=0):
            assert (decision.allowed, decision.degraded) == (True, True)
    assert not await limiter.try_acquire("k")
