"""Calls inside calls. Under the blocking driver, each `async with` here runs on the one thread."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from distlimit_async import (
    AsyncLimiter,
    Concurrency,
    Deadlock,
    Limiter,
    RateLimitExceeded,
    TokenBucket,
)
from tests.support.servers import until
from tests.waiting.crowd import Crowd
from tests.waiting.paces import not_on_fakeredis

LIMITS = {"rate": "100/hour", "running": Concurrency(3)}
async_only = pytest.mark.async_only


async def used(limiter, key="k"):
    return {name: usage.used for name, usage in (await limiter.usage(key)).items()}


async def test_an_inner_throttle_uses_the_slot_that_it_is_in_and_pays_its_rates(make):
    limiter = make(LIMITS)
    async with limiter.throttle("k"):
        for inner in limiter, limiter.with_amounts({"rate": 500}), make(LIMITS):
            async with inner.throttle("k"), inner.throttle("k") as permit:
                assert (await used(limiter))["running"] == 1 and not permit.lost
        assert await used(limiter) == {"rate": 7, "running": 1}
    assert await used(limiter) == {"rate": 7, "running": 0}


async def test_another_key_or_name_has_slots_of_its_own(make):
    limiter, other = make(LIMITS), make(LIMITS, name="other")
    async with limiter.throttle("k"), limiter.throttle("j"), other.throttle("k"):
        assert [(await each)["running"] for each in (used(limiter, "j"), used(other))] == [1, 1]


async def test_a_decorated_function_may_call_itself(make):
    limiter = make(Concurrency(1))

    @limiter
    async def depth(n):
        return n and 1 + await depth(n - 1)

    assert await depth(5) == 5
    assert await limiter.peek()


async def test_an_inner_call_takes_only_what_it_needs_beyond_the_outer(make):
    limiter = make(LIMITS)
    async with limiter.throttle("k"):
        async with (
            limiter.throttle("k", cost={"running": 3}),
            limiter.throttle("k", cost={"running": 2}),
        ):
            assert (await used(limiter))["running"] == 3
        assert (await used(limiter))["running"] == 1


async def test_a_refused_inner_call_leaves_the_outer_as_it_was(make):
    limiter = make({"rate": "1/hour", "running": Concurrency(1)}, max_wait=0)
    async with limiter.throttle("k"):
        with pytest.raises(RateLimitExceeded):
            await limiter.throttle("k").__aenter__()
    assert (await used(limiter))["running"] == 0


async def test_a_slot_that_is_released_under_an_inner_call_stays_until_that_ends(make):
    limiter = make(LIMITS)
    async with limiter.throttle("k") as outer:
        async with limiter.throttle("k"):
            await outer.release()
            assert (await used(limiter))["running"] == 1
        assert (await used(limiter))["running"] == 0
        async with limiter.throttle("k"):
            assert (await used(limiter))["running"] == 1


@async_only
async def test_more_jobs_than_slots_all_finish_and_never_too_many_run(make):
    limiter, running, most = make(LIMITS), set(), []

    @limiter.throttle("k")
    async def helper(name):
        most.append(len(running))
        await asyncio.sleep(0)

    @limiter.throttle("k")
    async def job(name):
        running.add(name)
        await asyncio.sleep(0.01)
        await helper(name)
        await limiter.acquire("k", cost={"running": 0})
        running.remove(name)

    await asyncio.gather(*map(job, range(8)))
    assert max(most) <= 3 and await used(limiter) == {"rate": 24, "running": 0}


def test_so_it_is_with_threads():
    limiter, all_in = Limiter(Concurrency(3)), threading.Barrier(3)

    @limiter
    def job(_):
        all_in.wait(30)
        with limiter:
            return limiter.peek().remaining

    with ThreadPoolExecutor(6) as threads:
        assert len(list(threads.map(job, range(6)))) == 6


def test_and_on_trio():
    limiter = AsyncLimiter(Concurrency(2))

    async def job():
        async with limiter, limiter:
            await trio.sleep(0.01)
            seen.append((await limiter.peek()).remaining)

    async def main():
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(job)

    seen = []
    trio.run(main)
    assert seen[0] == 0


@async_only
async def test_child_tasks_and_threads_take_slots_of_their_own(make, backend):
    limiter, blocking = make(LIMITS), Limiter(LIMITS, backend, name="test")

    def in_a_thread():
        with blocking.throttle("k"):
            return blocking.usage("k")["running"].used

    async def in_a_task():
        async with limiter.throttle("k"):
            return await asyncio.to_thread(in_a_thread)

    async with limiter.throttle("k"):
        assert await asyncio.create_task(in_a_task()) == 3


async def test_two_tasks_on_one_thread_do_not_share_a_blocking_limiters_slot():
    limiter, leave = Limiter(Concurrency(2)), asyncio.Event()

    async def job():
        with limiter:
            await leave.wait()

    jobs = asyncio.gather(job(), job())
    await asyncio.sleep(0)
    assert not limiter.peek()
    leave.set()
    await jobs


@async_only
async def test_a_permit_that_its_task_keeps_is_lent_to_a_throttle(make):
    limiter = make(Concurrency(1))
    permit = await limiter.acquire("k")
    for _ in range(2):
        async with limiter.throttle("k"):
            assert await used(limiter) == {"concurrent": 1}
    with pytest.raises(Deadlock):
        await limiter.acquire("k")
    await permit.release()
    assert await used(limiter) == {"concurrent": 0}


def test_so_is_one_that_a_thread_keeps():
    limiter = Limiter(Concurrency(1))
    permit = limiter.acquire()
    with limiter, pytest.raises(Deadlock):
        limiter.acquire()
    permit.release()
    assert limiter.peek()


@async_only
@pytest.mark.parametrize("then", ["acquire", "throttle"])
async def test_a_permit_that_was_handed_on_is_waited_for(make, then):
    limiter, order = make(Concurrency(1)), []

    async def job(permit):
        await until(lambda: limiter.waiters)
        order.append("job")
        await permit.release()

    permit = await limiter.acquire()
    task = asyncio.create_task(job(permit))
    second = await (limiter.acquire() if then == "acquire" else limiter.throttle().__aenter__())
    order.append("next")
    await asyncio.gather(task, second.release())
    assert order == ["job", "next"]


@async_only
async def test_an_acquire_inside_a_throttle_that_has_every_slot_is_an_error(make):
    limiter = make(LIMITS)
    async with limiter.throttle("k", cost={"running": 3}):
        with pytest.raises(Deadlock, match=r"1 of the 3 slots of limit 'running'.*throttle\(\)"):
            await limiter.acquire("k")
        with pytest.raises(RateLimitExceeded):
            await limiter.acquire("k", max_wait=0)
    assert await used(limiter) == {"rate": 1, "running": 0}


@async_only
@pytest.mark.parametrize("way", ["await", "gather", "group"])
async def test_a_child_that_its_parent_awaits_with_the_only_slot_gets_an_error(make, way):
    limiter = make(Concurrency(1))
    child = limiter(asyncio.sleep)
    async with limiter:
        with pytest.raises((Deadlock, ExceptionGroup)) as caught:
            if way == "group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(child(0))
            else:
                await (asyncio.gather if way == "gather" else asyncio.create_task)(child(0))
    assert caught.type is Deadlock or caught.group_contains(Deadlock)


@async_only
@pytest.mark.parametrize("keys", ["kk", "jk"], ids=["one key", "in opposite orders"])
async def test_of_two_holders_that_need_each_others_slots_one_gets_an_error(make, keys):
    slots = 2 if keys == "kk" else 1
    limiter, both_in = make(Concurrency(slots)), asyncio.Barrier(2)

    async def job(first, second):
        async with limiter.throttle(first):
            await both_in.wait()
            async with limiter.throttle(second, cost=slots):
                return "done"

    results = await asyncio.gather(job(*keys), job(*reversed(keys)), return_exceptions=True)
    assert sorted(type(each).__name__ for each in results) == ["Deadlock", "str"]


@async_only
async def test_a_holder_that_needs_more_passes_a_waiter_that_waits_for_it(make):
    limiter = make(Concurrency(3))
    async with limiter:
        heavy = asyncio.create_task(limiter.acquire(cost=3))
        await until(lambda: limiter.waiters)
        async with limiter.throttle(cost=2):
            assert not heavy.done()
    await (await heavy).release()


@async_only
@not_on_fakeredis
@pytest.mark.parametrize("process", ["the same", "another"])
async def test_a_holder_waits_for_a_rate_alone_behind_none_that_lack_a_slot(make, clock, process):
    """The waiter was first held up by the rate, so it has a claim there too."""
    limits = {"rate": TokenBucket(1, 60), "running": Concurrency(1, lease=3600)}
    limiter = make(limits)
    other = limiter if process == "the same" else make(limits)
    async with limiter.throttle("k"):
        waiter = asyncio.create_task(other.acquire("k"))
        await until(lambda: other.waiters)
        paced = asyncio.create_task(limiter.acquire("k", cost={"running": 0}))
        await until(lambda: limiter.waiters > (other is limiter))
        crowd = Crowd(limiter.backend)
        await crowd.run(58, step=1)
        await crowd.run(2.5)
        assert paced.result().waited <= 60.5 and not waiter.done()
    waiter.cancel()


@async_only
async def test_children_of_a_task_that_keeps_the_only_permit_get_an_error(make):
    limiter = make(Concurrency(1))
    child = limiter(asyncio.sleep)
    permit = await limiter.acquire()
    async with asyncio.timeout(5):
        errors = await asyncio.gather(child(0), child(0), return_exceptions=True)
    assert list(map(type, errors)) == [Deadlock, Deadlock]
    await permit.release()


@async_only
async def test_but_they_wait_if_one_of_them_has_been_given_the_permit(make):
    limiter = make(Concurrency(1))
    permit = await limiter.acquire()
    done = await asyncio.gather(limiter(asyncio.sleep)(0, "done"), permit.release())
    assert done[0] == "done"
