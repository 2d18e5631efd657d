"""What the memory backend lets go of, and what it must not."""

import gc
import weakref

import pytest

from distlimit_async import AsyncLimiter, Concurrency, FixedWindow, MemoryBackend


async def test_a_ticket_whose_record_was_evicted_is_never_charged_twice(clock):
    backend = MemoryBackend(max_keys=100, clock=clock)
    limiter = AsyncLimiter(FixedWindow(10**6, 3600), backend, name="n")
    first, never_settled = [(await limiter.acquire(key, cost=10)).ticket for key in "ab"]
    assert await limiter.settle(first, 100)
    for _ in range(300):
        assert await limiter.settle((await limiter.acquire("c")).ticket, 2)
    with pytest.raises(ValueError, match="full at max_keys=100"):
        await limiter.settle(first, 100)
    assert await limiter.settle(never_settled, 50)
    assert [(await limiter.usage(key))["1h"].used for key in "abc"] == [100, 50, 600]
    assert len(backend) <= 100


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_limiter_that_is_dropped_with_a_slot_taken_is_freed():
    limiter = AsyncLimiter(Concurrency(1))
    permit, backend = await limiter.acquire(), weakref.ref(limiter.backend)
    del limiter, permit
    gc.collect()
    assert backend() is None
