"""Through a proxy that spoils replies: no call is charged twice, or gets another's answer."""

import asyncio
import random
import time

import pytest
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from distlimit_async import BackendUnavailable, TokenBucket
from distlimit_async.backends.redis.transport import pipe
from tests.faults.conftest import recovered
from tests.support.timeline import allowed, expect

FAULTS = {
    "dropped": lambda proxy: proxy.drop_reply(),
    "dropped in silence": lambda proxy: proxy.drop_reply(close=False),
    "halved": lambda proxy: proxy.halve_reply(),
    "halved in silence": lambda proxy: proxy.halve_reply(close=False),
    "reset": lambda proxy: proxy.reset_reply(),
    "late": lambda proxy: proxy.delay_reply(10),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_call_whose_reply_is_spoiled_is_charged_once(connect, proxy, fault):
    limiter = connect(proxy.url, timeout=0.5)
    await recovered(limiter.peek)
    FAULTS[fault](proxy)
    with pytest.raises(BackendUnavailable) as caught:
        await limiter.try_acquire()
    assert caught.value._may_have_run
    # A peek can be repeated, should a slow machine miss the short timeout.
    assert (await recovered(lambda: limiter.peek("another key"))).remaining == 5
    assert (await recovered(limiter.peek)).remaining == 4


async def test_a_lent_clients_retries_are_not_used(connect, proxy):
    limiter = connect(Redis(host="127.0.0.1", port=proxy.port, retry=Retry(NoBackoff(), 10)))
    await limiter.peek()
    proxy.drop_reply()
    with pytest.raises(BackendUnavailable):
        await limiter.try_acquire()
    assert (await limiter.try_acquire()).remaining == 3


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.async_only
async def test_in_a_crowd_each_call_gets_its_own_answer(connect, proxy, redis_url, fault):
    limiter = connect(proxy.url, "1000/hour", timeout=0.5)
    await recovered(limiter.peek)
    FAULTS[fault](proxy)
    costs = range(1, 1001)
    calls = (limiter.try_acquire(str(cost), cost=cost) for cost in costs)
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert any(isinstance(result, BackendUnavailable) for result in results)
    await recovered(limiter.peek)
    patient = connect(redis_url, "1000/hour")
    afterwards = await asyncio.gather(*(patient.peek(str(cost)) for cost in costs))
    for cost, result, after in zip(costs, results, afterwards, strict=True):
        if isinstance(result, BackendUnavailable):
            assert after.remaining in (1000, 1000 - cost * result._may_have_run)
        else:
            assert result.remaining == after.remaining == 1000 - cost


@pytest.mark.async_only
async def test_calls_cancelled_in_flight_are_refunded_and_confuse_nobody(connect, proxy):
    limiter, dice = connect(proxy.url, TokenBucket(1, 86_400, burst=1000)), random.Random(1)
    await limiter.peek()
    proxy.delay = 0.05
    tasks = {n: asyncio.create_task(limiter.try_acquire(str(n), cost=n)) for n in range(1, 200)}
    for _ in range(5):
        await asyncio.sleep(0)
    for task in dice.sample(list(tasks.values()), 100):
        task.cancel()
    await asyncio.wait(tasks.values())
    await limiter.backend.aclose()  # which sees the refunds out
    proxy.delay = 0
    for cost, task in tasks.items():
        left = (await limiter.peek(str(cost))).remaining
        assert left == (1000 if task.cancelled() else task.result().remaining)
        assert task.cancelled() or left == 1000 - cost


@pytest.mark.parametrize("remember", [0, 1])
@pytest.mark.parametrize("answer_first", [False, True])
@pytest.mark.async_only
async def test_a_call_cancelled_as_its_answer_comes_is_refunded_once(
    connect, redis_url, monkeypatch, remember, answer_first
):
    limiter = connect(redis_url, TokenBucket(5, 3600), backend={"remember_denials": remember})
    await limiter.try_acquire()
    call, deliver = asyncio.create_task(limiter.try_acquire(cost=2)), pipe.deliver

    def deliver_and_cancel(*arguments):
        monkeypatch.undo()
        steps = [call.cancel, lambda: deliver(*arguments)]
        for step in reversed(steps) if answer_first else steps:
            step()

    monkeypatch.setattr(pipe, "deliver", deliver_and_cancel)
    await asyncio.wait([call])
    assert call.cancelled()
    assert (await limiter.peek()).remaining == 4


async def test_a_connection_that_died_while_idle_is_replaced_unnoticed(connect, server, proxy):
    limiter = connect(proxy.url)
    await limiter.try_acquire()
    assert server.cli("CLIENT", "KILL", "TYPE", "normal")
    while proxy.connections:
        await asyncio.sleep(0.01)
    for _ in range(10):  # The close has arrived, and the loop needs a few turns to read it.
        await asyncio.sleep(0)
    assert (await limiter.try_acquire()).remaining == 3


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.async_only
async def test_silence_ends_at_the_timeout_for_every_caller(connect, proxy, connected):
    limiter = connect(proxy.url, timeout=0.2)
    if connected:
        await recovered(limiter.peek)
    proxy.go_silent()
    connections = proxy.accepted
    calls = (limiter.try_acquire(str(key)) for key in range(10_000))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert proxy.accepted <= connections + 2  # A timeout for each batch would connect for each.
    assert {type(result) for result in results} == {BackendUnavailable}
    assert all("within 0.2 s" in str(result) for result in results)
    proxy.heal()
    assert await recovered(limiter.try_acquire)


@pytest.mark.async_only
async def test_a_burst_behind_slow_round_trips_is_not_an_outage(connect, proxy, loop_time):
    """By the loop's time, each thousand answers take a fifth of the timeout."""
    limiter = connect(proxy.url, "100/hour", timeout=60, on_outage="allow")
    await limiter.peek()
    connections = proxy.accepted

    async def call(number):
        decision = await limiter.try_acquire()
        if number % 1000 == 0:
            loop_time.leap(12)
        return decision

    decisions = await asyncio.gather(*map(call, range(20_000)))
    assert sum(map(bool, decisions)) == 100
    assert not any(decision.degraded for decision in decisions)
    assert proxy.accepted == connections


@pytest.mark.parametrize("ticks", range(6))
@pytest.mark.async_only
async def test_a_blocked_loop_is_not_an_outage(connect, proxy, loop_time, ticks):
    limiter = connect(proxy.url, timeout=60, on_outage="allow")
    await limiter.peek()
    await limiter.backend.aclose()
    call = asyncio.create_task(limiter.try_acquire())
    for _ in range(3 * ticks):
        await asyncio.sleep(0)
    loop_time.leap(61)
    expect(await call, allowed(degraded=False, remaining=4))


@pytest.mark.async_only
async def test_a_loop_that_stays_busy_still_connects_and_still_times_out(connect, own_server):
    async def busy():
        while True:
            time.sleep(0.03)
            await asyncio.sleep(0)

    limiter = connect(own_server.url, timeout=0.1, on_outage="allow")
    load = asyncio.create_task(busy())
    try:
        await recovered(limiter.try_acquire)
        own_server.pause()
        assert (await limiter.try_acquire()).degraded
    finally:
        load.cancel()


@pytest.mark.async_only
async def test_closing_leaves_no_task_socket_or_waiter(connect, proxy):
    limiter, before = connect(proxy.url), asyncio.all_tasks()
    calls = asyncio.gather(*(limiter.acquire() for _ in range(8)), return_exceptions=True)
    await asyncio.sleep(0)
    await limiter.backend.aclose()
    assert [type(result).__name__ for result in await calls] == [
        *["Permit"] * 5,
        *["BackendUnavailable"] * 3,
    ]
    assert asyncio.all_tasks() == before
    assert limiter.waiters == 0
    while proxy.connections:
        await asyncio.sleep(0.01)
