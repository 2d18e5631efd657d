"""Each org may start ten exports a minute, and run three at once.

python examples/exports.py [REDIS_URL]
"""

import asyncio
import sys
import uuid
from collections import Counter

from distlimit_async import (
    AsyncLimiter,
    Concurrency,
    MemoryBackend,
    RateLimitExceeded,
    RedisBackend,
)


async def show(backend):
    limits = {"rate": "10/minute", "running": Concurrency(3, lease=30)}
    exports = AsyncLimiter(limits, backend, name="export")
    running, most, all_busy = Counter(), Counter(), asyncio.Event()

    @exports.throttle(key=lambda org, fails: org, max_wait=10)
    async def export(org, fails):
        running[org] += 1
        most[org] = max(most[org], running[org])
        if running.total() == 5:
            all_busy.set()
        await all_busy.wait()  # These two lines stand in for the work.
        await asyncio.sleep(0.05)
        running[org] -= 1
        if fails:
            raise OSError("the disk is full")

    print("Acme asks for ten exports at once, one of which fails, and Bolt for two.")
    calls = [export("acme", fails=n == 0) for n in range(10)]
    calls += [export("bolt", fails=False) for _ in range(2)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(result) for result in results if result] == [OSError]
    print(f"   The most at once: {most['acme']} for Acme, and {most['bolt']} for Bolt.")
    assert most == {"acme": 3, "bolt": 2}

    print("All of Acme's slots are free again, but it has used up its minute.")
    try:
        await export("acme", fails=False)
    except RateLimitExceeded as error:
        print(f"   {error}")
        left = {name: status.remaining for name, status in error.decision.limits.items()}
        assert left == {"rate": 0, "running": 3}
    else:
        raise AssertionError("an eleventh export ran")


async def main(url=None):
    prefix = f"example-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    async with RedisBackend(url, prefix=prefix) if url else MemoryBackend() as backend:
        await show(backend)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
