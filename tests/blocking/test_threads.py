"""Many threads on one limiter, and threads beside event loops."""

import asyncio
import threading
from concurrent.futures import FIRST_COMPLETED, wait

import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    Limiter,
    MemoryBackend,
    RateLimitExceeded,
    RedisBackend,
    TokenBucket,
)
from distlimit_async.events import Allowed, Queued, Waited
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.timeline import START
from tests.waiting.crowd import Crowd


def test_threads_admit_exactly_the_limit(make, threads):
    limiter = make("500/hour")
    decisions = list(threads.map(lambda _: limiter.try_acquire(), range(1000)))
    assert sorted(each.remaining for each in decisions if each) == list(range(500))


def test_threads_share_round_trips_and_one_connection(server, redis_url, threads):
    server.cli("CONFIG", "RESETSTAT")
    with Proxy(server.port, delay=0.02) as proxy, RedisBackend(proxy.url, timeout=30) as backend:
        limiter = Limiter("1000/hour", backend, name="test")
        assert all(threads.map(lambda _: limiter.try_acquire(), range(320)))
        assert proxy.accepted == 1
    runs = server.cli("INFO", "commandstats").partition("cmdstat_evalsha:calls=")[2]
    assert int(runs.partition(",")[0]) < 160


def test_threads_that_settle_one_permit_charge_it_once(make, threads):
    limiter = make("100/hour")
    permit = limiter.acquire()
    list(threads.map(permit.settle, [40, 7] * 50))
    permit.settle(7)
    assert limiter.peek().remaining == 93


def served_one_by_one(clock, futures):
    """Give one turn at a time, and return the names of those who take them."""
    order, waiting = [], {future: name for name, future in futures.items()}
    while waiting:
        clock.advance(60)
        [done] = wait(waiting, timeout=30, return_when=FIRST_COMPLETED).done
        assert done.result()
        order.append(waiting.pop(done))
    return order


def test_threads_go_by_priority_and_then_in_order_of_arrival(make, clock, queue_up):
    limiter = make("1/minute")
    limiter.acquire()
    futures = {number: queue_up(limiter) for number in range(8)}
    futures["urgent"] = urgent = queue_up(limiter, priority=1)
    assert served_one_by_one(clock, futures) == ["urgent", *range(8)]
    assert (urgent.result().waited, limiter.waiters) == (60, 0)


def test_a_tenant_with_many_threads_does_not_shut_out_another(make, clock, queue_up):
    limiter = make("1/minute")
    limiter.acquire()
    futures = {f"a{number}": queue_up(limiter, tenant="a") for number in range(6)}
    futures["b"] = queue_up(limiter, tenant="b")
    assert served_one_by_one(clock, futures).index("b") <= 2


def test_threads_wait_in_real_time(redis_url, threads):
    """The date stands still, so each must sleep until its turn however slow the machine is."""
    frozen = {"clock": lambda: START}
    for backend in MemoryBackend(**frozen), RedisBackend(redis_url, **frozen, timeout=30):
        limiter = Limiter(TokenBucket(200, 1, burst=1), backend, name="test")
        with backend:
            limiter.acquire()
            permits = list(threads.map(lambda _, each=limiter: each.acquire(), range(8)))
            assert all(permit.waited > 0 for permit in permits)
            assert limiter.peek().retry_after == 9 / 200


def test_a_wait_that_is_too_long_is_refused_at_once(make):
    limiter = make("1/minute")
    limiter.acquire()
    with pytest.raises(RateLimitExceeded):
        limiter.acquire(max_wait=59)


def test_a_refund_wakes_a_thread_however_soon_it_comes(make, threads):
    limiter = make("1/day")
    limiter.acquire()
    for _ in range(100):
        future = threads.submit(limiter.acquire)
        limiter.refund(cost=1)
        assert (future.result(30).waited, limiter.peek().remaining) == (0, 0)


def test_another_process_wakes_a_thread(redis_url, clock, queue_up):
    ours, theirs = (RedisBackend(redis_url, clock=clock, timeout=30) for _ in range(2))
    with ours, theirs:
        limiter = Limiter("1/day", ours, name="test")
        limiter.acquire()
        for _ in range(3):
            future = queue_up(limiter)
            Limiter("1/day", theirs, name="test").reset()
            assert future.result(30).waited == 0


def test_an_update_frees_a_thread(make, queue_up):
    limiter = make("1/minute")
    limiter.acquire()
    future = queue_up(limiter)
    limiter.update("2/minute")
    permit = future.result(30)
    assert (permit.waited, permit.capacity, permit.remaining) == (0, 2, 0)


def test_observers_run_on_the_callers_thread(make, clock, queue_up):
    seen = []
    limiter = make("1/minute", observers=[lambda e: seen.append((type(e), threading.get_ident()))])
    limiter.charge(cost=1)
    future = queue_up(limiter)
    clock.advance(60)
    future.result(30)
    assert [kind for kind, _ in seen] == [Queued, Waited, Allowed]
    assert len({thread for _, thread in seen} - {threading.get_ident()}) == 1


def test_closing_fails_the_waiters_and_a_later_call_opens_it_again(make, backend, queue_up):
    limiter = make("1/minute")
    limiter.acquire()
    future = queue_up(limiter)
    backend.close()
    assert isinstance(future.exception(30), BackendUnavailable)
    assert limiter.try_acquire("other")


@pytest.mark.parametrize("close", ["close", "aclose"])
async def test_either_way_of_closing_ends_the_threads_connection(server, close):
    with Proxy(server.port) as proxy:
        backend = RedisBackend(proxy.url, timeout=30)
        Limiter("1/s", backend, name="test").peek()
        assert proxy.connections == 1
        await backend.aclose() if close == "aclose" else backend.close()
        wait_until(lambda: not proxy.connections, "the connection to close")


async def test_it_works_in_a_thread_that_runs_an_event_loop(make, backend, clock):
    limiter, twin = make("2/minute"), AsyncLimiter("2/minute", backend, name="test")
    assert limiter.try_acquire().remaining == 1
    assert (await twin.try_acquire()).remaining == 0

    def advance_once_it_waits():
        wait_until(lambda: limiter.waiters, "the waiter")
        clock.advance(60)

    threading.Thread(target=advance_once_it_waits).start()
    assert limiter.acquire().waited == 60
    await backend.aclose()


async def test_it_is_not_held_up_for_ever_by_a_task_of_the_loop_that_it_blocks(
    make, backend, clock, queue_up
):
    limiter, twin = make("1/minute"), AsyncLimiter("1/minute", backend, name="test")
    await twin.acquire()
    crowd = Crowd(backend)
    await crowd.join(["task"], twin, "")
    thread = queue_up(limiter)  # From here until it is served, the task's loop gets no turn.
    clock.advance(60)
    while not wait([thread], timeout=0.01).done:
        clock.advance(0.1)  # The task's place lapses, as it is not taken up.
    assert (thread.result().remaining, twin.waiters) == (0, 1)
    await crowd.run(61, step=1)
    assert crowd.served["task"] >= 120
    await backend.aclose()


async def test_a_thread_and_a_task_wait_in_one_order(make, backend, clock, queue_up):
    limiter, twin = make("1/minute"), AsyncLimiter("1/minute", backend, name="test")
    limiter.acquire()
    first = asyncio.wrap_future(queue_up(limiter))
    clock.advance(1)
    second = asyncio.create_task(twin.acquire())
    while not twin.waiters:
        await asyncio.sleep(0.001)
    clock.advance(59)
    assert (await first).waited == 60
    assert not second.done()
    clock.advance(60)
    assert await second
    await backend.aclose()
