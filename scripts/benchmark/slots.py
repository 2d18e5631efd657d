"""Concurrency limits across real processes: how full they run, and what failures cost."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from itertools import accumulate
from statistics import median
from typing import Any

from redis import Redis

from .crowds import run_until
from .race import Options
from .report import table
from .worker import Worker

PROCESSES, TASKS, SLOTS, JOB = 4, 50, 10, 0.1
WARM_UP, SECONDS = 1, 5
HANDOVERS = 100
LEASE = 1  # seconds, where a holder fails

Rows = Iterator[tuple[str, str]]


def limiter_on(url: str, slots: int, lease: float = 30) -> Any:
    from distlimit_async import AsyncLimiter, Concurrency, RedisBackend

    return AsyncLimiter(Concurrency(slots, lease=lease), RedisBackend(url, timeout=5), name="slots")


def millis(seconds: float) -> str:
    return f"{seconds * 1000:,.2f} ms"


async def run_jobs(url: str) -> AsyncIterator[Any]:
    """A job: connect; then, given an end, yield when each of its jobs began and ended."""
    limiter, spells = limiter_on(url, SLOTS), []
    await limiter.peek()
    end = yield None

    async def keep_working() -> None:
        while True:
            async with limiter:
                began = time.time()
                await asyncio.sleep(JOB)
                spells.append((began, time.time()))

    await run_until(end, [keep_working() for _ in range(TASKS)])
    yield spells


def busy(url: str) -> Rows:
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(run_jobs, url)) for _ in range(PROCESSES)]
        for worker in workers:
            worker.step()
        start = time.time() + WARM_UP
        end = start + SECONDS
        for worker in workers:
            worker.send(end + 2 * JOB)
        by_process = [worker.receive() for worker in workers]
    spells = [spell for each in by_process for spell in each]
    edges = sorted(edge for began, ended in spells for edge in ((began, 1), (ended, -1)))
    used = sum(max(min(ended, end) - max(began, start), 0) for began, ended in spells)
    yield "The most that ran at once", str(max(accumulate(step for _, step in edges)))
    yield "Slots busy", f"{used / SLOTS / SECONDS:.1%}"


async def obey(url: str, lease: float) -> AsyncIterator[Any]:
    """A job with one slot: take each order, and yield what it found."""
    limiter, permit, result = limiter_on(url, 1, lease), None, None
    await limiter.peek()
    while True:
        match (yield result):
            case "acquire":
                permit = await limiter.acquire()
                result = time.time()
            case "release":
                result = time.time()
                await permit.release()


def pair(stack: ExitStack, url: str, lease: float) -> tuple[Worker, Worker]:
    """A process that holds the slot, and another. A worker's loop is stalled between orders."""
    with Redis.from_url(url) as client:
        client.flushall()
    holder, other = (stack.enter_context(Worker(obey, url, lease)) for _ in range(2))
    holder.step(), other.step()
    holder.step("acquire")
    return holder, other


def handover(url: str) -> Rows:
    delays = []
    with ExitStack() as stack:
        holder, waiter = pair(stack, url, lease=30)
        for _ in range(HANDOVERS):
            waiter.send("acquire")
            time.sleep(0.03)
            released = holder.step("release")
            delays.append(waiter.receive() - released)
            holder, waiter = waiter, holder
    yield "From a release to the waiter's start, median", millis(median(delays))


def killed(url: str) -> Rows:
    delays = []
    for phase in 0.05, 0.15, 0.25:  # of its renewals
        with ExitStack() as stack:
            holder, waiter = pair(stack, url, LEASE)
            waiter.send("acquire")
            time.sleep(phase * LEASE)
            holder.kill()
            killed_at = time.time()
            delays.append(waiter.receive() - killed_at)
    yield "From `kill -9` until the slot is in use, slowest of 3", f"{max(delays):.2f} s"


CASES = {"jobs": busy, "handover": handover, "killed": killed}


def slots(url: str, options: Options) -> Iterator[str]:
    rows = [row for case in options.chosen(CASES) for row in CASES[case](url)]
    yield table(["Measure", "Result"], rows)
