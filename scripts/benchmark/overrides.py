"""What overrides cost a call, and how long a scan takes."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from statistics import quantiles
from typing import Any

import psutil
from redis import Redis

from . import load
from .contenders import Calls, Contender, Rule, our_limiter
from .race import Options, race, roomy
from .report import table, times
from .worker import Worker

OVERRIDDEN, SCANNED = 100_000, 1_000_000
AT_ONCE = 500


async def for_each(numbers: range, call: Any) -> None:
    for start in range(0, len(numbers), AT_ONCE):
        await asyncio.gather(*map(call, load.user_keys(numbers[start : start + AT_ONCE])))


async def overridden(rule: Rule, url: str | None, *, numbers: range) -> Calls:
    """Another process has given the keys with these numbers twice the amount."""
    name = f"{numbers.start:06}-{len(numbers):06}"
    limiter = our_limiter(rule.strategy(), url, name=name)
    admin = our_limiter(rule.strategy(), url, name=name) if url else limiter
    await for_each(numbers, lambda key: admin.override(key, 2 * rule.limit))
    return Calls(limiter.try_acquire)


async def scan(url: str, keys: int) -> AsyncIterator[Any]:
    """A job: fill the store, and then yield a scan's seconds and its growth in bytes."""
    from distlimit_async import AsyncLimiter, backend_from_url

    limiter = AsyncLimiter("100/day", backend_from_url(url, timeout=60), name="api")
    await for_each(range(keys), limiter.try_acquire)
    yield
    memory, found = psutil.Process().memory_info, 0
    before = most = memory().rss
    start = time.perf_counter()
    async for _ in limiter.scan():
        if (found := found + 1) % 10_000 == 0:
            most = max(most, memory().rss)
    assert found == keys
    yield time.perf_counter() - start, most - before


async def bystander(url: str) -> AsyncIterator[Any]:
    """A job: it is sent a number of seconds, and yields the times of calls made in them."""
    from distlimit_async import Limiter, backend_from_url

    limiter = Limiter("1000000/s", backend_from_url(url, timeout=60), name="bystander")
    limiter.try_acquire()
    seconds, waits = (yield), []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        limiter.try_acquire()
        waits.append(time.perf_counter() - start)
        time.sleep(0.002)
    yield waits


def overrides(url: str, options: Options) -> Iterator[str]:
    rows, plain = [], Contender("ours", overridden, peer=False)
    for title, store, tasks in (
        ("In process", None, 1),
        ("Redis, 1 task", url, 1),
        ("Redis, 64 tasks", url, 64),
    ):
        row = [title]
        for keys, starts in (1_000, (1_000, 0)), (OVERRIDDEN, (0,)):
            cases = [range(0), *(range(start, start + OVERRIDDEN) for start in starts)]
            contenders = [plain.using(numbers=each) for each in cases]
            rule = roomy("token", options)
            none, *others = race(contenders, rule, options, url=store, tasks=tasks, keys=keys)
            row += [times(each.over(none)) for each in others]
        rows.append(row)
    head = "1,000 other keys", "1,000 of them", "All of them in turn"
    yield table([f"With {OVERRIDDEN:,} keys overridden, calls on", *head], rows)

    rows = []
    with tempfile.TemporaryDirectory() as folder, Redis.from_url(url) as client:
        client.flushall()
        for title, store in ("Redis", url), ("SQLite", f"sqlite:///{folder}/limits.db"):
            with Worker(scan, store, SCANNED) as scanner, Worker(bystander, store) as other:
                scanner.step()
                other.step()
                scanner.send()
                waits = other.step(20 * options.seconds)
                seconds, growth = scanner.receive()
            slow = quantiles(waits, n=100)[98], max(waits)
            calls = " / ".join(f"{each * 1e3:.1f}" for each in slow)
            rows.append([title, f"{seconds:.1f}", f"{growth / 2**20:.1f}", calls])
    head = "Seconds", "Growth of the process, MiB", "Another process's calls, p99 / longest, ms"
    yield table([f"A scan of {SCANNED:,} keys", *head], rows)
