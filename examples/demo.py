"""Three ways to use a limiter, then five algorithms meeting the same burst."""

import argparse
import asyncio
import logging
import sys
import time
import uuid
from collections import Counter

from distlimit_async import (
    AsyncLimiter,
    FixedWindow,
    LeakyBucket,
    LimiterError,
    MemoryBackend,
    RateLimitExceeded,
    RedisBackend,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)

NAME = f"demo-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts, also on Redis.
COLUMNS_A_SECOND = 20
ALGORITHMS = {
    TokenBucket: "a burst, then the rate",
    LeakyBucket: "evenly paced, no burst",
    FixedWindow: "5 in each clock second",
    SlidingWindowLog: "5 in any second",
    SlidingWindowCounter: "an estimate of that",
}


async def ask(backend):
    print("1. Ask, and never wait: try_acquire at 2/minute")
    limiter = AsyncLimiter("2/minute", backend, name=NAME)
    for _ in range(3):
        if decision := await limiter.try_acquire("user:42"):
            print(f"   allowed, {decision.remaining} left")
        else:
            print(f"   denied, retry in {decision.retry_after:.0f} s")
    assert not decision


async def wait(backend):
    print("\n2. Wait for a turn: async with throttle at 2 per 500 ms")
    limiter = AsyncLimiter("2 per 500 ms", backend, name=NAME)
    for page in range(1, 4):
        async with limiter.throttle("crawler") as permit:
            print(f"   page {page} fetched after {permit.waited:.1f} s")


async def decorate(backend):
    print("\n3. Decorate a function: 1/hour for each phone")
    limiter = AsyncLimiter("1/hour", backend, name=NAME)
    sent = []

    @limiter.throttle(key=lambda phone: phone, max_wait=0)
    async def send_code(phone):
        print(f"   code sent to {phone}")
        sent.append(phone)

    for phone in ["555-0100", "555-0199", "555-0100"]:
        try:
            await send_code(phone)
        except RateLimitExceeded as error:
            print(f"   {phone} must wait {error.retry_after / 60:.0f} minutes")
    assert sent == ["555-0100", "555-0199"]


async def timeline(backend, algorithm):
    """Send 12 calls at once, and draw how many go ahead at each moment."""
    limiter = AsyncLimiter(algorithm(5, 1), backend, name=NAME)
    permits = await asyncio.gather(*(limiter.acquire("burst") for _ in range(12)))
    calls = Counter(round(permit.waited * COLUMNS_A_SECOND) for permit in permits)
    return "".join(str(calls[column] or ".") for column in range(max(calls) + 1))


async def compare(backend):
    print("\n12 calls arrive at once, at 5 a second. Each digit is how many go ahead then.\n")
    await asyncio.sleep((0.6 - time.time()) % 1)  # Late in a window, where algorithms differ most.
    rows = await asyncio.gather(*(timeline(backend, algorithm) for algorithm in ALGORITHMS))
    width = max(map(len, rows))
    print(" " * 21, "".join(f"{second} s".ljust(COLUMNS_A_SECOND) for second in range(3)).rstrip())
    for (algorithm, note), row in zip(ALGORITHMS.items(), rows, strict=True):
        print(f"{algorithm.__name__:21} {row:{width}}  {note}")


async def main(url):
    async with MemoryBackend() if url is None else RedisBackend(url) as backend:
        await AsyncLimiter("1/s", backend, name=NAME).peek()  # A bad URL fails here, before output.
        print("Counting on Redis.\n" if url else "Counting in this process.\n")
        for part in (ask, wait, decorate, compare):
            await part(backend)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="a Redis to count on, such as redis://localhost")
    logging.disable(logging.WARNING)  # An outage is also logged; once is enough here.
    try:
        asyncio.run(main(parser.parse_args().url))
    except (LimiterError, ValueError) as error:
        sys.exit(f"error: {error}")
