"""The four outage policies, and the circuit breaker."""

import asyncio
import logging

import pytest

from distlimit_async import BackendUnavailable, LocalFallback, RateLimitExceeded, TokenBucket
from tests.faults.conftest import recovered
from tests.support.servers import until
from tests.support.timeline import admitted, allowed, denied, expect

POLICIES = ["raise", "allow", "deny", LocalFallback(0.5)]


async def test_raise(connect, nowhere):
    limiter = connect(nowhere)
    for call in limiter.try_acquire, limiter.acquire, limiter.peek:
        with pytest.raises(BackendUnavailable, match="absent"):
            await call()


async def test_allow(connect, nowhere):
    limiter = connect(nowhere, on_outage="allow")
    for call in [limiter.try_acquire, limiter.acquire, limiter.peek] * 3:
        expect(await call(), allowed(degraded=True, remaining=5))
    await limiter.charge(cost=3)
    await (await limiter.acquire()).settle(4)


async def test_deny(connect, nowhere):
    limiter = connect(nowhere, on_outage="deny")
    for call in limiter.try_acquire, limiter.peek:
        expect(await call(), denied(degraded=True, remaining=0, retry_after=1))
    with pytest.raises(BackendUnavailable):
        await limiter.acquire()


async def test_shadow_lets_through_what_an_outage_denies(connect, nowhere):
    limiter = connect(nowhere, on_outage="deny", shadow=True)
    for call in limiter.try_acquire, limiter.acquire:
        expect(await call(), {"allowed": True, "degraded": True, "shadowed": True})


async def test_shadow_does_not_raise_an_outage(connect, nowhere):
    limiter = connect(nowhere, shadow=True)
    for call in limiter.try_acquire, limiter.acquire:
        expect(await call(), allowed(degraded=True))


async def test_a_local_fallback_obeys_the_orders_that_raise(connect, nowhere):
    limiter = connect(nowhere, on_outage=LocalFallback(1))
    await limiter.charge("k", cost=5)
    for order, verdict in [
        (limiter.reset, allowed(degraded=True, remaining=5)),
        (lambda key: limiter.block(key, 60), denied(degraded=True, blocked=True)),
        (limiter.unblock, allowed(degraded=True)),
    ]:
        with pytest.raises(BackendUnavailable):
            await order("k")
        expect(await limiter.peek("k"), verdict)


async def test_a_local_fallback_limits_waits_and_settles(connect, nowhere, clock):
    options = {"on_outage": LocalFallback(0.25), "backend": {"clock": clock}}
    limiter = connect(nowhere, TokenBucket(20, 20), **options)
    permit = await limiter.acquire(cost=5)
    expect(await limiter.try_acquire(), denied(degraded=True, capacity=5, retry_after=4))
    await permit.settle(3)
    assert await admitted(limiter, 5, "") == 2
    with pytest.raises(RateLimitExceeded):
        await limiter.acquire(max_wait=3)
    waiter = asyncio.create_task(limiter.acquire())
    while not limiter.waiters:
        await asyncio.sleep(0)
    clock.advance(4)
    expect(await waiter, allowed(degraded=True, waited=4))


async def test_a_cost_beyond_the_fallbacks_share_is_denied_not_an_error(connect, nowhere):
    limiter = connect(nowhere, "10/hour", on_outage=LocalFallback(0.5))
    expect(await limiter.try_acquire(cost=6), denied(degraded=True))


@pytest.mark.parametrize("policy", POLICIES, ids=str)
async def test_orders_always_raise_and_settling_never_does(connect, own_server, policy, caplog):
    limiter = connect(own_server.url, on_outage=policy)
    permit = await limiter.acquire(cost=3)
    own_server.stop()
    for order in limiter.reset, limiter.unblock, lambda key: limiter.block(key, 5):
        with pytest.raises(BackendUnavailable):
            await order("k")
    await permit.settle(1)
    assert "could not settle" in caplog.text


@pytest.mark.parametrize("policy", POLICIES, ids=str)
async def test_a_waiter_meets_the_policy_when_an_outage_lasts(connect, own_server, clock, policy):
    limiter = connect(own_server.url, "2/hour", on_outage=policy, backend={"clock": clock})
    await limiter.acquire(cost=2)
    waiter = asyncio.create_task(limiter.acquire())
    while not limiter.waiters:
        await asyncio.sleep(0)
    own_server.stop()
    while not waiter.done():  # It rides out the first seconds.
        clock.advance(1)
        await asyncio.wait([waiter], timeout=0.02)
    (result,) = await asyncio.gather(waiter, return_exceptions=True)
    assert (
        isinstance(result, BackendUnavailable) if policy in ("raise", "deny") else result.degraded
    )


async def test_while_the_circuit_is_open_only_the_background_tries_the_server(connect, proxy):
    limiter = connect(proxy.url, timeout=0.2)
    proxy.go_silent()
    for _ in range(2):
        with pytest.raises(BackendUnavailable):
            await limiter.try_acquire()
    link, probed = limiter._tier.gate.counts._current(), proxy.accepted + 3
    (pipe,) = link.pipes.values()
    pipe._connect = None  # A caller that tried the server would raise another error.
    while proxy.accepted < probed:
        with pytest.raises(BackendUnavailable, match="did not answer"):
            await limiter.try_acquire()
        assert pipe.is_idle
        await asyncio.sleep(0.01)
    del pipe._connect
    proxy.heal()
    await until(lambda: not limiter._tier.gate.counts.is_down(("",)))  # with no call at all
    assert (await limiter.try_acquire()).remaining == 4


async def test_the_probes_end_when_the_backend_is_closed(connect, proxy, own_server):
    proxy.target_port = own_server.port
    own_server.stop()
    limiter = connect(proxy.url, on_outage="allow")
    await admitted(limiter, 2)
    watched = limiter.backend._settings.prober._watched
    await until(lambda: watched)
    await limiter.backend.aclose()
    await until(lambda: not watched)
    own_server.start()
    assert not (await limiter.try_acquire()).degraded


async def test_counts_tell_that_they_are_down_and_probe_in_the_background(connect, own_server):
    limiter = connect(own_server.url, on_outage="allow")
    counts = limiter.backend.prepare(limiter._policy.limits)
    own_server.stop()
    await limiter.try_acquire("k")
    assert not counts.is_down(("k",)), "one failure may be a single bad connection"
    await limiter.try_acquire("k")
    assert counts.is_down(("k",))
    own_server.start()
    while counts.is_down(("k",)):
        await asyncio.sleep(0.02)
    expect(await limiter.peek("k"), allowed(degraded=False, remaining=5))


async def test_an_outage_is_logged_once_each_way(connect, own_server, caplog):
    limiter = connect(own_server.url, on_outage="allow")
    await limiter.try_acquire()
    own_server.stop()
    for _ in range(30):
        assert (await limiter.try_acquire()).degraded
        await asyncio.sleep(0.02)
    own_server.start()
    await recovered(limiter.try_acquire)
    assert await admitted(limiter, 10, "") == 4
    ours = [record for record in caplog.records if record.name == "distlimit_async"]
    assert [(r.levelno, r.getMessage().split(":")[0]) for r in ours] == [
        (logging.WARNING, "outage"),
        (logging.WARNING, "outage over"),
    ]
