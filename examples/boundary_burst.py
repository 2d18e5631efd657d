"""Ten sub-window counters stop the double burst that a fixed window lets through.

python examples/boundary_burst.py [REDIS_URL]
"""

import asyncio
import sys
import uuid

from distlimit_async import AsyncLimiter, FixedWindow, MemoryBackend, RedisBackend, SlidingWindowLog
from distlimit_async.testing import ManualClock


async def burst(limiter):
    """Send 100 calls at once, and count those that are admitted."""
    return sum(map(bool, await asyncio.gather(*(limiter.try_acquire() for _ in range(100)))))


async def show(backend, clock):
    fixed = AsyncLimiter(FixedWindow(100, 60), backend, name="fixed")
    sliding = AsyncLimiter(SlidingWindowLog(100, 60, segments=10), backend, name="sliding")
    start = clock()  # the start of a minute

    async def bursts_at(second):
        clock.advance(start + second - clock())
        by_fixed, by_sliding = await burst(fixed), await burst(sliding)
        print(f"{second:3} s  {by_fixed:12}  {by_sliding:12}")
        return by_fixed, by_sliding

    print("Admitted of 100 calls, at 100 a minute\n       fixed window  ten segments")
    assert await bursts_at(59) == (100, 100)
    assert await bursts_at(61) == (100, 0)  # The fixed window has admitted 200 in two seconds.

    # The first burst counts until a minute after the end of its 6 s segment.
    assert await bursts_at(119) == (0, 0)
    assert await bursts_at(120) == (100, 100)


async def main(url=None):
    clock = ManualClock()
    prefix = f"example-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    backend = RedisBackend(url, prefix=prefix, clock=clock) if url else MemoryBackend(clock=clock)
    async with backend:
        await show(backend, clock)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
