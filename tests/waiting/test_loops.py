"""One limiter under several threads, event loops and async libraries."""

import asyncio
import gc
import threading

import anyio
import pytest

from distlimit_async import AsyncLimiter, MemoryBackend, RedisBackend, TokenBucket
from tests.support.servers import wait_until
from tests.waiting.crowd import idle

LOOPS = {
    "asyncio": {"backend": "asyncio"},
    "uvloop": {"backend": "asyncio", "backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.lowlevel.checkpoint()


@pytest.mark.parametrize("loop", LOOPS)
def test_order_and_cancellation_in_process(loop, clock):
    limiter = AsyncLimiter(TokenBucket(5, 5), MemoryBackend(clock=clock), name="test")
    served, scopes = [], {}

    async def wait(name):
        with anyio.CancelScope() as scopes[name]:
            await limiter.acquire()
            served.append(name)

    async def main():
        await limiter.acquire(cost=5)
        async with anyio.create_task_group() as group:
            for name in range(9):
                group.start_soon(wait, name)
                await until(lambda name=name: limiter.waiters > name)
            scopes[0].cancel()
            await until(lambda: limiter.waiters == 8)
            clock.advance(5)
            await until(lambda: len(served) == 5)
            await limiter.refund(cost=3)

    anyio.run(main, **LOOPS[loop])
    assert served == list(range(1, 9))


@pytest.mark.parametrize("loop", LOOPS)
def test_the_real_clock_wakes_a_waiter(loop):
    limiter = AsyncLimiter(TokenBucket(1, 0.002))

    async def main():
        await limiter.charge(cost=60)  # beyond the booking horizon, so that it naps first
        return [await limiter.acquire() for _ in range(3)]

    assert all(anyio.run(main, **LOOPS[loop]))
    assert limiter.waiters == 0


@pytest.mark.parametrize("on_redis", [False, True], ids=["memory", "redis"])
def test_threads_share_one_queue(request, on_redis, clock):
    url = on_redis and request.getfixturevalue("redis_url")
    backend = RedisBackend(url, clock=clock, timeout=30) if url else MemoryBackend(clock=clock)
    limiter = AsyncLimiter(TokenBucket(1, 1), backend, name="test")
    asyncio.run(limiter.acquire())
    served, threads = [], []

    async def wait(name):
        await limiter.acquire()
        served.append(name)

    for name, loop in enumerate(["asyncio", "uvloop", "asyncio" if url else "trio"] * 2):
        run = {"target": anyio.run, "args": (wait, name), "kwargs": LOOPS[loop], "daemon": True}
        threads.append(thread := threading.Thread(**run))
        thread.start()
        wait_until(lambda name=name: limiter.waiters > name, "a thread to queue")
    for turns in range(1, 7):  # One at a time, so that a slow thread is not overtaken.
        clock.advance(1)
        wait_until(lambda turns=turns: len(served) == turns, f"turn {turns} to be taken")
    for thread in threads:
        thread.join()
    assert sorted(served) == served == list(range(6))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_is_closed_under_its_waiters_does_not_shut_a_shared_limit(clock):
    limits = {"org": TokenBucket(1, 1), "user": "100/s"}
    limiter = AsyncLimiter(limits, MemoryBackend(clock=clock), name="test")
    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(limiter.acquire({"org": "acme", "user": "ann"})) for _ in range(2)]
    loop.run_until_complete(tasks[0])
    loop.close()
    clock.advance(1)
    permit = asyncio.run(asyncio.wait_for(limiter.acquire({"org": "acme", "user": "bob"}), 30))
    assert (permit.waited, permit.limits["org"].remaining, limiter.waiters) == (0, 0, 0)
    del tasks
    gc.collect()


def test_a_loop_that_is_closed_under_its_waiters_does_not_shut_the_key(clock):
    limiter = AsyncLimiter(TokenBucket(1, 1), MemoryBackend(clock=clock), name="test")
    loop = asyncio.new_event_loop()
    tasks = [loop.create_task(limiter.acquire()) for _ in range(3)]
    loop.run_until_complete(tasks[0])
    loop.close()
    clock.advance(1)
    assert asyncio.run(limiter.try_acquire())
    assert limiter.waiters == 0
    del tasks
    gc.collect()


async def test_a_waiter_behind_one_whose_loop_was_closed_goes_on_with_no_other_call(clock):
    limiter = AsyncLimiter("1/minute", MemoryBackend(clock=clock), name="test")
    await limiter.acquire()
    other = asyncio.new_event_loop()
    stranded = other.create_task(limiter.acquire())
    stranded._log_destroy_pending = False
    await asyncio.to_thread(other.run_until_complete, asyncio.sleep(0))
    waiter = asyncio.create_task(limiter.acquire())
    await idle()
    other.close()
    for _ in range(64):
        clock.advance(1)
        await idle()
    assert waiter.result().waited <= 62
