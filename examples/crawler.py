"""A polite crawler: each host is paced at the rate that its robots.txt asks for, and a 429
pauses that host alone. On Redis, every process that uses the same name shares the pace.

The hosts are stand-ins, so nothing is fetched from the network.

python examples/crawler.py [REDIS_URL]
"""

import asyncio
import sys
import time
import uuid
from collections import defaultdict
from urllib.parse import urljoin, urlsplit
from urllib.robotparser import RobotFileParser

from distlimit_async import AsyncLimiter, LeakyBucket, MemoryBackend, RedisBackend

USUAL_RATE = 10  # requests a second, and the most that any host gets
ROBOTS = {
    "news.example": ["User-agent: *", "Disallow: /private"],
    "blog.example": ["User-agent: *", "Request-rate: 4/1"],
    "shop.example": [],
}
LINKS = {
    "https://news.example/": ["/1", "/2", "/3", "/4", "/private", "https://blog.example/"],
    "https://blog.example/": ["/1", "/2", "/3", "/4", "https://shop.example/"],
    "https://shop.example/": ["https://news.example/"],
}
arrivals = defaultdict(list)  # by host, in seconds from the start
start = time.monotonic()


async def fetch(url):
    """Stands in for the web. Returns the Retry-After of a 429, or None, and the page's links."""
    host = urlsplit(url).hostname
    arrivals[host].append(time.monotonic() - start)
    busy = host == "shop.example" and len(arrivals[host]) == 1
    print(f"{arrivals[host][-1]:.2f} s  {429 if busy else 200}  {url}")
    return (1, []) if busy else (None, LINKS.get(url, []))


def robots_of(host):
    """A real crawler would fetch this once for each host."""
    robots = RobotFileParser()
    robots.parse(ROBOTS[host])
    return robots


async def crawl(limiter, first_url):
    seen = {first_url}

    async def visit(url):
        host = urlsplit(url).hostname
        robots = robots_of(host)
        if not robots.can_fetch("*", url):
            return
        pace, asked = limiter, robots.request_rate("*")
        if asked and asked.requests < USUAL_RATE * asked.seconds:
            pace = limiter.with_limits(LeakyBucket(asked.requests, asked.seconds))
        while True:
            async with pace.throttle(host):  # Waiting for one host holds up no other.
                retry_after, links = await fetch(url)
            if retry_after is None:
                break
            await limiter.block(host, retry_after)
        for link in sorted({urljoin(url, link) for link in links} - seen):
            seen.add(link)
            tasks.create_task(visit(link))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(visit(first_url))


async def main(url=None):
    name = f"crawler-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    async with RedisBackend(url) if url else MemoryBackend() as backend:
        limiter = AsyncLimiter(LeakyBucket(USUAL_RATE, 1), backend, name=name)
        await crawl(limiter, "https://news.example/")

    # A busy machine may make a request late, but nothing may make it early.
    for host, gap in [("news.example", 0.1), ("blog.example", 0.25)]:
        assert len(arrivals[host]) == 5
        assert all(at >= n * gap for n, at in enumerate(arrivals[host]))
    refused, retried = arrivals["shop.example"]
    assert retried - refused >= 0.99


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
