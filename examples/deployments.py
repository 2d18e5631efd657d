"""LLM calls go to whichever of three deployments has room. One is paused for a while.

python examples/deployments.py [REDIS_URL]
"""

import asyncio
import sys
import uuid
from collections import Counter

from distlimit_async import AnyOf, AsyncLimiter, MemoryBackend, RedisBackend, TokenBucket

TOKENS, PAUSE = 1_000, 1.5  # for each call; and seconds


async def show(backend):
    name = f"gpt-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    gpt = AsyncLimiter({"tokens": TokenBucket(20_000, 1, burst=4_000)}, backend, name=name)
    small = gpt.with_amounts(10_000)
    anywhere = AnyOf("east", "west", (small, "north"))
    now, calls = asyncio.get_running_loop().time, []

    async def ask():
        permit = await gpt.acquire(anywhere, cost=TOKENS)
        calls.append((permit.key, now() - began))  # The request would go to that deployment.

    began = now()
    await gpt.block("west", PAUSE)  # as after a 429 with Retry-After
    await asyncio.gather(*(ask() for _ in range(120)))
    took = now() - began

    for title, is_paused in ("While west was paused", True), ("Afterwards", False):
        shares = Counter(key for key, at in calls if (at < PAUSE) == is_paused)
        print(f"{title}: {dict(sorted(shares.items()))}")
    totals = Counter(key for key, _ in calls)
    assert all(at >= PAUSE - 0.01 for key, at in calls if key == "west")
    assert totals.total() == 120 and len(totals) == 3
    assert totals["east"] <= 4 + 20 * took and totals["north"] <= 2 + 10 * took


async def main(url=None):
    async with RedisBackend(url, timeout=10) if url else MemoryBackend() as backend:
        await show(backend)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
