"""A function that may be called three times in the 60 s from its first call.

python examples/first_call.py [REDIS_URL]
"""

import asyncio
import sys
import uuid

from distlimit_async import (
    AsyncLimiter,
    FixedWindow,
    MemoryBackend,
    RateLimitExceeded,
    RedisBackend,
)
from distlimit_async.testing import ManualClock


async def show(backend, clock):
    limiter = AsyncLimiter(FixedWindow(3, 60, start="first_call"), backend, name="export")

    @limiter.throttle(max_wait=0)
    async def export():
        return "done"

    start = clock()

    async def call_at(second):
        clock.advance(start + second - clock())
        try:
            outcome = await export()
        except RateLimitExceeded as error:
            outcome = f"retry in {error.retry_after:g} s"
        print(f"{second:3} s  {outcome}")
        return outcome

    # The window runs from 45 to 105, across the clock's minute at 60.
    assert [await call_at(second) for second in (45, 50, 70)] == ["done"] * 3
    assert await call_at(80) == "retry in 25 s"
    assert await call_at(104) == "retry in 1 s"

    # The next one opens with the next call, not when the last one closed.
    assert [await call_at(second) for second in (130, 130, 130)] == ["done"] * 3
    assert await call_at(170) == "retry in 20 s"


async def main(url=None):
    clock = ManualClock()
    prefix = f"example-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    backend = RedisBackend(url, prefix=prefix, clock=clock) if url else MemoryBackend(clock=clock)
    async with backend:
        await show(backend, clock)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
