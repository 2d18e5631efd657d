"""Five SMS codes a phone number, and three perks a member, each day in Shanghai.

python examples/daily_codes.py [REDIS_URL]
"""

import asyncio
import sys
import uuid
from datetime import datetime, timedelta

from distlimit_async import AsyncLimiter, CalendarWindow, MemoryBackend, RedisBackend
from distlimit_async.testing import ManualClock

EVENING = datetime.fromisoformat("2027-01-15 23:30+08:00")


async def show(backend, clock):
    codes = AsyncLimiter(CalendarWindow(5, "day", tz="Asia/Shanghai"), backend, name="sms")
    perks = AsyncLimiter(CalendarWindow(3, "day", tz="Asia/Shanghai"), backend, name="perks")

    async def granted(limiter, key, requests):
        count = sum([bool(await limiter.try_acquire(key)) for _ in range(requests)])
        now = datetime.fromtimestamp(clock(), EVENING.tzinfo)
        print(f"{now:%a %H:%M}  {limiter.name:5}  {key:12}  {count} of {requests} granted")
        return count

    assert await granted(codes, "phone:0100", 7) == 5
    assert await granted(codes, "phone:0199", 1) == 1
    assert await granted(perks, "member:7", 4) == 3

    # The day ends at local midnight: not at UTC's, and not 24 hours after the first code.
    assert (await codes.peek("phone:0100")).retry_after == 30 * 60
    clock.advance(timedelta(minutes=29))
    assert await granted(codes, "phone:0100", 1) == 0
    clock.advance(timedelta(minutes=1))
    assert await granted(codes, "phone:0100", 7) == 5
    assert await granted(perks, "member:7", 4) == 3


async def main(url=None):
    clock = ManualClock(EVENING.timestamp())
    prefix = f"example-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    backend = RedisBackend(url, prefix=prefix, clock=clock) if url else MemoryBackend(clock=clock)
    async with backend:
        await show(backend, clock)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
