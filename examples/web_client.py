"""Two workers share an API's allowance. The server tells one to pause, and both do.

pip install ".[httpx]"
python examples/web_client.py [REDIS_URL]
"""

import asyncio
import sys
import time
import uuid
from contextlib import nullcontext

import httpx

from distlimit_async import AsyncLimiter, LeakyBucket, MemoryBackend, RedisBackend
from distlimit_async.integrations.httpx import limit

NAME = f"api-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts, also on Redis.
arrivals = []


def server(request):
    """Stands in for the API, and turns the third request away."""
    arrivals.append(time.monotonic())
    status, headers = (429, {"Retry-After": "1"}) if len(arrivals) == 3 else (200, {})
    print(f"{arrivals[-1] - arrivals[0]:.1f} s  {request.url.path}  {status}")
    return httpx.Response(status, headers=headers)


async def worker(name, backend):
    limiter = AsyncLimiter(LeakyBucket(4, 1), backend, name=NAME)
    network = httpx.MockTransport(server)  # Leave it out to use the real one.
    async with limit(httpx.AsyncClient(transport=network), limiter, retries=2) as client:
        for page in range(3):
            (await client.get(f"https://api.example/{name}/{page}")).raise_for_status()


async def main(url=None):
    async with RedisBackend(url) if url else nullcontext(MemoryBackend()) as backend:
        await asyncio.gather(worker("a", backend), worker("b", backend))
    assert len(arrivals) == 7
    assert arrivals[-1] - arrivals[2] >= 1


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
