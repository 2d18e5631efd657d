"""Leases: how they are renewed, and what happens when they cannot be."""

import asyncio
import random
import re
import threading

import anyio
import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    Concurrency,
    Limiter,
    LocalFallback,
    MemoryBackend,
    RateLimitExceeded,
)
from distlimit_async.events import LeaseLost
from tests.faults.conftest import recovered
from tests.support.servers import wait_until
from tests.web.limiters import queued

LEASE = 30
SLOT = Concurrency(1, lease=LEASE)


@pytest.fixture
def holder(connect, proxy, clock):
    """Builds a limiter that reaches Redis through the proxy."""
    return lambda slots=SLOT, **options: connect(
        proxy.url, slots, backend={"clock": clock}, **options
    )


@pytest.fixture
def other(connect, redis_url, clock):
    return connect(redis_url, Concurrency(9, lease=LEASE), backend={"clock": clock})


async def in_use(limiter):
    return 9 - (await limiter.peek("k", cost=0)).remaining


def renewed(permit, clock, *others):
    """Move to the next renewal, and block this thread and its event loop until it is confirmed."""
    leases = [lease for each in (permit, *others) for lease in each._slots._leases]
    clock.advance(LEASE / 3)
    until = clock.steady() + LEASE * 10**6
    wait_until(lambda: all(lease.expires_at >= until for lease in leases), "a renewal")


def tried(permit, clock):
    """Move to the next renewal, and return when it has failed."""
    (lease,) = permit._slots._leases
    clock.advance(LEASE / 3)
    now = clock.steady()
    wait_until(lambda: now < (lease.due_at or 0) <= now + 10**6, "a renewal to fail")


async def test_a_lease_is_renewed_while_the_event_loop_is_blocked(holder, other, clock):
    permit = await holder().acquire("k")
    for _ in range(9):
        renewed(permit, clock)
    assert (await in_use(other), permit.lost) == (1, False)
    await permit.release()
    assert await in_use(other) == 0


async def test_one_refused_renewal_loses_nothing(holder, other, proxy, clock):
    permit = await holder().acquire("k")
    proxy.refuse("LOADING Redis is loading the dataset in memory")
    tried(permit, clock)
    proxy.heal()
    for _ in range(3):
        renewed(permit, clock)
        assert (await in_use(other), permit.lost) == (1, False)
    await permit.release()


async def test_a_renewal_whose_reply_is_lost_frees_nobody_elses_slot(holder, other, proxy, clock):
    permit, beside = await holder().acquire("k"), await other.acquire("k")
    renewed(permit, clock)
    proxy.drop_reply()
    tried(permit, clock)
    renewed(permit, clock)
    assert await in_use(other) in (2, 3)  # The charge whose fate is unknown may count as well.
    for _ in range(3):
        renewed(permit, clock)
    await permit.release()
    assert (await in_use(other), permit.lost, beside.lost) == (1, False, False)
    await beside.release()


async def test_a_holder_that_is_cut_off_knows_before_its_slot_is_given_away(
    holder, other, proxy, clock
):
    events = []
    permit = await holder(observers=[events.append]).acquire("k")
    proxy.go_silent()
    clock.advance(LEASE - 0.001)
    assert (await in_use(other), permit.lost) == (1, False)
    clock.advance(0.001)
    assert (permit.lost, await in_use(other)) == (True, 0)
    proxy.reset()
    proxy.heal()
    async with other.throttle("k"):
        await permit.release()
        assert await in_use(other) == 1
    assert permit.lost
    assert [type(event) for event in events].count(LeaseLost) == 1


async def test_a_reset_is_noticed_at_the_next_renewal(holder, other, clock):
    permit = await holder().acquire("k")
    await other.reset("k")
    clock.advance(LEASE / 3)
    wait_until(lambda: permit.lost, "the loss")
    assert await in_use(other) == 0


async def test_a_refused_release_is_tried_again(holder, other, proxy, clock, caplog):
    permit = await holder().acquire("k")
    proxy.refuse("LOADING Redis is loading the dataset in memory")
    await permit.release()
    assert "could not release" in caplog.text
    assert await in_use(other) == 1
    proxy.heal()
    clock.advance(1)
    async with asyncio.timeout(30):
        while await in_use(other):
            await asyncio.sleep(0.01)


async def test_a_lost_reply_to_acquire_leaks_a_slot_for_one_lease(holder, other, proxy, clock):
    limiter = holder()
    proxy.drop_reply()
    with pytest.raises(BackendUnavailable):
        await limiter.acquire("k")
    assert await in_use(other) == 1
    clock.advance(LEASE)
    assert await in_use(other) == 0


@pytest.mark.parametrize("on_outage", ["raise", "deny"])
async def test_in_an_outage_there_is_no_slot_to_be_had(holder, proxy, on_outage):
    proxy.refuse("LOADING Redis is loading the dataset in memory")
    with pytest.raises(BackendUnavailable):
        await holder(on_outage=on_outage).acquire("k")


async def test_a_call_that_an_outage_allows_holds_no_slot(connect, nowhere, clock):
    limiter = connect(nowhere, SLOT, backend={"clock": clock}, on_outage="allow")
    async with limiter.throttle("k") as first, limiter.throttle("k") as second:
        clock.advance(2 * LEASE)
        assert (first.degraded, second.degraded, first.lost) == (True, True, False)


async def test_a_local_fallback_has_its_share_of_the_slots(connect, nowhere, clock):
    options = {"backend": {"clock": clock}, "on_outage": LocalFallback(0.25), "max_wait": 0}
    limiter = connect(nowhere, Concurrency(4, lease=LEASE), **options)
    for _ in range(2):
        async with limiter.throttle("k"):
            clock.advance(2 * LEASE)
            with pytest.raises(RateLimitExceeded):
                await limiter.acquire("k")


async def test_in_process_a_lease_lasts_as_long_as_its_permit_with_no_thread(clock):
    threads = threading.active_count()
    limiter = AsyncLimiter(SLOT, MemoryBackend(clock=clock), name="test")
    async with limiter.throttle("k") as permit:
        for leap in 5, 20, 10 * LEASE:
            clock.advance(leap)
            assert not await limiter.peek("k")
        assert (permit.lost, threading.active_count() <= threads) == (False, True)
    assert await limiter.peek("k")


async def test_in_process_a_reset_loses_the_lease_at_once(clock):
    limiter = AsyncLimiter(SLOT, MemoryBackend(clock=clock), name="test")
    permit, spared = await limiter.acquire("k"), await limiter.acquire("other")
    await limiter.reset("k")
    clock.advance(LEASE)
    assert (permit.lost, spared.lost, bool(await limiter.peek("k"))) == (True, False, True)
    await spared.release()


async def test_a_lease_runs_from_its_admission_however_long_the_wait(holder, other, clock):
    limiter, first = holder(), await other.acquire("k")
    waiting = await queued(limiter, limiter.acquire("k"))
    for _ in range(4):
        renewed(first, clock)
    await first.release()
    permit = await waiting
    for _ in range(3):
        renewed(permit, clock)
    assert (permit.waited > LEASE, permit.lost, await in_use(other)) == (True, False, 1)
    await permit.release()


async def test_a_permit_that_reaches_its_caller_late_is_renewed_at_once(
    holder, other, server, clock
):
    limiter = holder(Concurrency(9, lease=LEASE))
    await limiter.peek("k")
    pending = asyncio.ensure_future(limiter.acquire("k"))
    while not server.cli("DBSIZE"):
        await asyncio.sleep(0)
    clock.advance(LEASE * 0.9)  # as if the loop had been blocked since
    beside = Limiter(SLOT, limiter.backend, name="test").acquire("another")  # which is due later
    permit = await pending
    (lease,) = permit._slots._leases
    wait_until(lambda: lease.expires_at >= clock.steady() + LEASE * 10**6, "a renewal")
    clock.advance(LEASE * 0.2)  # Its first lease would have ended.
    assert (await in_use(other), permit.lost) == (1, False)
    await permit.release()
    beside.release()


async def test_the_count_cannot_drift_from_the_leases(holder, other, proxy, clock):
    """Whatever was lost on the way, a lease later only what is still held is counted."""
    limiter, dice, permits = holder(Concurrency(9, lease=LEASE)), random.Random(1), []
    kept = await limiter.acquire("k")
    for _ in range(8):
        permits.append(await limiter.acquire("k"))
        clock.advance(dice.random())
    for permit in dice.sample(permits, 8):
        if dice.random() < 0.4:
            await recovered(lambda: limiter.peek("k"))
            proxy.drop_reply()
        await permit.release()
        await permit.release()
    await recovered(lambda: limiter.peek("k"))
    for _ in range(4):
        renewed(kept, clock)
        assert await in_use(other) >= 1
    assert await in_use(other) == 1
    await kept.release()


async def test_a_release_is_made_though_its_task_is_cancelled(holder, other):
    limiter = holder()
    with anyio.CancelScope() as scope:
        async with limiter.throttle("k"):
            scope.cancel()
    assert await limiter.peek("k")


async def test_renewals_share_round_trips(holder, server, clock):
    limiter = holder(Concurrency(500, lease=LEASE))
    permits = await asyncio.gather(*(limiter.acquire(str(n % 100)) for n in range(500)))
    renewed(permits[0], clock, *permits)
    server.cli("CONFIG", "RESETSTAT")
    renewed(permits[0], clock, *permits)
    scripts = re.findall(r"cmdstat_eval\w*:calls=(\d+)", server.cli("INFO", "commandstats"))
    assert sum(map(int, scripts)) < 20
    for held in range(4, -1, -1):  # Those of a key are one charge by now, and still go one by one.
        await asyncio.gather(*(permits.pop().release() for _ in range(100)))
        assert (await limiter.peek("7")).remaining == 500 - held
        if permits:
            renewed(permits[0], clock, *permits)


async def test_a_denial_of_slots_is_not_remembered(connect, redis_url, other, clock):
    limiter = connect(redis_url, SLOT, backend={"clock": clock, "remember_denials": 1}, max_wait=0)
    async with other.throttle("k"):
        with pytest.raises(RateLimitExceeded):
            await limiter.acquire("k")
    async with limiter.throttle("k") as permit:
        assert permit.remaining == 0


async def test_a_leap_of_the_stores_clock_is_noticed_at_the_next_renewal(
    holder, other, clock, monkeypatch
):
    async with holder().throttle("k") as permit:
        now = clock.now  # The date leaps, and the steady time that paces renewals does not.
        monkeypatch.setattr(clock, "now", lambda: now() + LEASE * 10**6)
        assert (await in_use(other), permit.lost) == (0, False)
        clock.advance(LEASE / 3)
        wait_until(lambda: permit.lost, "the loss")
        assert await in_use(other) == 0
