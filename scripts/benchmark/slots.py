"""Concurrency limits across real processes: how full they run, and what failures cost."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from itertools import accumulate
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from redis import Redis

from tests.support.proxy import Proxy

from .crowds import run_until
from .race import Options
from .report import table
from .worker import Worker

PROCESSES, TASKS, SLOTS, JOB = 4, 50, 10, 0.1
WARM_UP, SECONDS = 1, 5
HANDOVERS = 100
LEASE = 1  # seconds, where a holder fails
MANY, CALLS = 10_000, 200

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
    counts = [sum(start <= began < end for began, _ in each) for each in by_process]
    yield "The most that ran at once", str(max(accumulate(step for _, step in edges)))
    yield "Slots busy", f"{used / SLOTS / SECONDS:.1%}"
    yield "Each process's share", ", ".join(f"{count / sum(counts):.1%}" for count in counts)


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
            case "is it lost":
                result = permit.lost
            case "is it taken":
                result = not await limiter.peek()


def pair(stack: ExitStack, url: str, lease: float, holder_url: str = "") -> tuple[Worker, Worker]:
    """A process that holds the slot, and another. A worker's loop is stalled between orders."""
    with Redis.from_url(url) as client:
        client.flushall()
    holder, other = (
        stack.enter_context(Worker(obey, each, lease)) for each in (holder_url or url, url)
    )
    holder.step(), other.step()
    holder.step("acquire")
    return holder, other


def handover(url: str) -> Rows:
    delays, pings = [], []
    with ExitStack() as stack, Redis.from_url(url) as client:
        holder, waiter = pair(stack, url, lease=30)
        for _ in range(HANDOVERS):
            waiter.send("acquire")
            time.sleep(0.03)
            released = holder.step("release")
            delays.append(waiter.receive() - released)
            holder, waiter = waiter, holder
            time.sleep(0.01)
            sent = time.perf_counter()
            client.ping()
            pings.append(time.perf_counter() - sent)
    yield "From a release to the waiter's start, median", millis(median(delays))
    yield "The same, slowest", millis(max(delays))
    yield "A PING, median", millis(median(pings))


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


def blocked(url: str) -> Rows:
    with ExitStack() as stack:
        holder, other = pair(stack, url, LEASE)
        kept, end = True, time.time() + 3 * LEASE
        while time.time() < end:
            kept &= other.step("is it taken")
            time.sleep(0.02)
        kept &= not holder.step("is it lost")
    yield "A loop that is stalled for three leases keeps its slot", "yes" if kept else "no"


def absent(url: str) -> Rows:
    for how in "stopped", "cut off":
        with ExitStack() as stack:
            proxy = stack.enter_context(Proxy(urlsplit(url).port))
            holder, other = pair(stack, url, LEASE, proxy.url)
            holder.signal(signal.SIGSTOP) if how == "stopped" else proxy.go_silent()
            other.step("acquire")
            holder.send("is it lost")
            holder.signal(signal.SIGCONT)
            knew = holder.receive()
            proxy.reset()
            proxy.heal()
            time.sleep(LEASE / 2)
            holder.step("release")
            harmless = other.step("is it taken")
        yield f"A holder that was {how} finds `lost` true", "yes" if knew else "no"
        yield "Its late release frees another's slot", "no" if harmless else "yes"


async def hold_many(url: str, keys: int) -> AsyncIterator[Any]:
    """A job: yield the time of a call beside 10 leases and beside many; then their CPU time."""
    limiter, permits = limiter_on(url, 2 * MANY), []
    for count in 10, MANY:
        while (held := len(permits)) < count:
            more = range(held, min(held + 10, count))
            permits += await asyncio.gather(*(limiter.acquire(str(n % keys)) for n in more))
        times = []
        for _ in range(CALLS):
            started = time.perf_counter()
            await (await limiter.acquire("0")).release()
            times.append(time.perf_counter() - started)
        yield median(times)
    started, seconds = time.process_time(), limiter.limits["concurrent"].lease / 3
    await asyncio.sleep(seconds)  # in which each is renewed once
    yield (time.process_time() - started) / seconds, sum(permit.lost for permit in permits)


def many(url: str) -> Rows:
    for keys, where in (1, "on one key"), (MANY, "on a key each"):
        with Worker(hold_many, url, keys) as worker, Redis.from_url(url) as client:
            client.flushall()
            few, beside_many = worker.step(), worker.step()
            before, started = _server_cpu(client), time.time()
            share, lost = worker.step()
            server_share = (_server_cpu(client) - before) / (time.time() - started)
        if lost:
            raise RuntimeError(f"{lost} leases were lost")
        yield (
            f"Renewing {MANY:,} leases {where}: share of a core, here / in Redis",
            f"{share:.1%} / {server_share:.1%}",
        )
        yield (
            f"An acquire and its release, beside 10 / {MANY:,} of them",
            f"{millis(few)} / {millis(beside_many)}",
        )


def _server_cpu(client: Redis) -> float:
    info = client.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"])


async def paced_jobs(url: str, slots: int | None) -> AsyncIterator[Any]:
    """A job: yield how many calls a second 50 tasks get."""
    from distlimit_async import AsyncLimiter, Concurrency, LeakyBucket, RedisBackend

    limits = [LeakyBucket(100, 1), *([Concurrency(slots)] if slots else [])]
    limiter, instants = AsyncLimiter(limits, RedisBackend(url), name=f"paced {slots}"), []

    async def keep_calling() -> None:
        while True:
            async with limiter:
                instants.append(time.time())

    start = time.time() + 1
    await run_until(start + 4, [keep_calling() for _ in range(50)])
    yield sum(start <= at < start + 4 for at in instants) / 4


def spare(url: str) -> Rows:
    with Proxy(urlsplit(url).port, delay=0.004) as proxy:
        for slots, title in (None, "with no slots"), (1_000, "beside 1,000 slots"):
            with Worker(paced_jobs, proxy.url, slots) as worker:
                measure = f"50 tasks under a leaky bucket of 100 a second, 4 ms from Redis, {title}"
                yield [measure, f"{worker.step():.0f} a second"]


CASES = {
    "spare": spare,
    "jobs": busy,
    "handover": handover,
    "killed": killed,
    "blocked": blocked,
    "absent": absent,
    "leases": many,
}


def slots(url: str, options: Options) -> Iterator[str]:
    rows = [row for case in options.chosen(CASES) for row in CASES[case](url)]
    yield table(["Measure", "Result"], rows)
