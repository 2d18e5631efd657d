"""`Concurrency`: taking slots, and releasing them."""

import asyncio
import gc

import pytest

from distlimit_async import AsyncLimiter, Concurrency, CostTooLarge, RateLimitExceeded, TokenBucket
from distlimit_async.events import LeaseLost, SlotEvent, SlotsTaken
from tests.support.servers import wait_until


async def free(limiter, key="k", name="concurrent"):
    return (await limiter.peek(key, cost=0)).limits[name].remaining


async def test_slots_are_held_until_they_are_released(make):
    limiter = make(Concurrency(3))
    one, two = await limiter.acquire("k"), await limiter.acquire("k", cost=2)
    assert (one.remaining, two.remaining, one.limit_name) == (2, 0, "concurrent")
    with pytest.raises(RateLimitExceeded) as denial:
        await limiter.acquire("k", max_wait=0)
    assert denial.value.retry_after == 1
    for _ in range(2):  # The second release frees nobody else's slot.
        await one.release()
        assert await free(limiter) == 1
    await two.release()
    assert await free(limiter) == 3
    assert not one.lost


async def test_a_slot_and_a_rate_are_all_or_nothing(make):
    limiter = make({"rate": TokenBucket(2, 3600), "running": Concurrency(1)})
    async with limiter.throttle("k"):
        with pytest.raises(RateLimitExceeded, match="running"):
            await limiter.acquire("k", max_wait=0)
    async with limiter.throttle("k"):
        pass
    with pytest.raises(RateLimitExceeded, match="rate"):  # Leaving did not refund it.
        await limiter.acquire("k", max_wait=0)
    assert await free(limiter, name="running") == 1


async def test_a_block_releases_on_an_error(make):
    limiter = make(Concurrency(2))
    with pytest.raises(KeyError):
        async with limiter, limiter.throttle(cost=2):
            assert await free(limiter, "") == 0
            raise KeyError
    assert await free(limiter, "") == 2


@pytest.mark.async_only
@pytest.mark.parametrize("form", ["block", "decorator"])
async def test_tasks_that_share_a_throttle_each_release_their_own(make, form):
    limiter = make(Concurrency(3))
    shared, running = limiter.throttle("k"), asyncio.Queue()

    async def work():
        running.put_nowait(None)
        await asyncio.Event().wait()

    async def in_block():
        async with shared:
            await work()

    tasks = [asyncio.create_task((in_block if form == "block" else shared(work))()) for _ in "abc"]
    for _ in tasks:
        await running.get()
    for released, task in enumerate(tasks, 1):
        task.cancel()
        await asyncio.wait([task])
        assert await free(limiter) == released


@pytest.mark.async_only
async def test_a_block_that_another_task_leaves_is_released(make):
    limiter = make(Concurrency(1))

    async def rows():
        async with limiter.throttle("k"):
            yield

    stream = rows()
    await anext(stream)
    await asyncio.ensure_future(stream.aclose())
    assert await free(limiter) == 1


async def test_a_permit_with_no_slot_has_nothing_to_release(make):
    limiter = make("1/hour")
    permit = await limiter.acquire("k")
    await permit.release()
    assert not permit.lost
    assert not await limiter.peek("k")


async def test_only_a_permit_can_hold_a_slot(make):
    limiter = make({"tokens": "100/hour", "running": Concurrency(2)})
    permit = await limiter.acquire("k", cost={"tokens": 50})
    for misuse in (
        lambda: limiter.try_acquire("k"),
        lambda: limiter.charge("k", cost=1),
        lambda: limiter.refund("k", cost={"running": 1}),
        lambda: permit.settle({"running": 0}),
    ):
        with pytest.raises(TypeError, match=r"'running'.*acquire\(max_wait=0\)"):
            await misuse()
    await limiter.charge("k", cost={"tokens": 5})
    await permit.settle(0)  # which is for the rates
    assert (await free(limiter, name="tokens"), await free(limiter, name="running")) == (95, 1)
    await permit.release()


async def test_reset_frees_the_slots_and_a_late_release_frees_no_others(make):
    limiter = make(Concurrency(1))
    before = await limiter.acquire("k")
    await limiter.reset("k")
    after = await limiter.acquire("k", max_wait=0)
    await before.release()
    assert await free(limiter) == 0
    await after.release()


@pytest.mark.async_only
async def test_a_dropped_permit_warns_and_its_slot_is_free_when_the_lease_ends(make, clock):
    limiter = make(Concurrency(1, lease=30))
    with pytest.warns(ResourceWarning, match="dropped without release"):
        await limiter.acquire("k")
        gc.collect()
    clock.advance(29.999)
    assert await free(limiter) == 0
    clock.advance(0.001)
    assert await free(limiter) == 1


async def test_shadow_counts_the_slots_of_calls_that_fit(make):
    limiter = make(Concurrency(1), shadow=True)
    async with limiter.throttle("k") as first:
        second = await limiter.acquire("k")
        assert (first.shadowed, second.shadowed) == (False, True)
        await second.release()
        assert await free(limiter) == 0
    assert await free(limiter) == 1


async def test_events_tell_of_slots(make):
    events = []
    limiter = make(Concurrency(5), observers=[events.append])
    async with limiter.throttle("k", cost=2) as permit:
        await permit.release()
    told = [(type(e).__name__, e.key, e.slots) for e in events if isinstance(e, SlotEvent)]
    assert told == [("SlotsTaken", "k", 2), ("SlotsReleased", "k", 2)]


@pytest.mark.async_only
async def test_a_dropped_permit_is_reported_as_a_lost_lease(make, clock):
    events = []
    limiter = make(Concurrency(1, lease=30), observers=[lambda event: events.append(type(event))])
    with pytest.warns(ResourceWarning):
        await limiter.acquire("k")
    clock.advance(10)
    await limiter.peek("k")
    wait_until(lambda: LeaseLost in events, "the event")
    assert [kind for kind in events if issubclass(kind, SlotEvent)] == [SlotsTaken, LeaseLost]


async def test_more_slots_than_there_are(make):
    with pytest.raises(CostTooLarge, match="cost of 4 can never fit limit 'concurrent'"):
        await make(Concurrency(3)).acquire(cost=4)


@pytest.mark.parametrize(
    ("limit", "lease", "message"),
    [(0, 30, "limit .* not 0"), (1, 0.01, r"lease .* not 0\.01"), (1, 1e6, "lease .* a day")],
)
def test_a_limit_or_lease_out_of_range(limit, lease, message):
    with pytest.raises(ValueError, match=message):
        Concurrency(limit, lease=lease)


async def test_a_plain_total_is_for_the_one_rate_beside_slots(make):
    limiter = make({"tokens": "100/hour", "running": Concurrency(2)})
    async with limiter.throttle("k") as permit:
        await permit.settle(9)
    assert await free(limiter, name="tokens") == 91
    with pytest.raises(ValueError, match=r"like cost=\{'tokens': 2\}"):
        await limiter.acquire("k", cost=2)


async def test_a_block_from_before_there_were_slots_releases_nobody_elses(backend):
    limiter, may_leave = AsyncLimiter({"rate": "100/s"}, backend, name="test"), asyncio.Event()
    throttle = limiter.throttle("k")

    async def work():
        async with throttle:
            await may_leave.wait()

    async with throttle:
        limiter.update({"rate": "100/s", "running": Concurrency(1)})
        later = asyncio.create_task(work())
        while await free(limiter, name="running"):
            await asyncio.sleep(0)
    assert await free(limiter, name="running") == 0
    may_leave.set()
    await later
    assert await free(limiter, name="running") == 1
