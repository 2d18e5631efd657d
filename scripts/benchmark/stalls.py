"""How long an event loop stands still when a crowd of calls begins to wait, or is cancelled."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from typing import Any

from .contenders import our_limiter
from .race import Options
from .report import table
from .worker import Worker

CROWD = 20_000
SHAPES = "One key", "A key each, behind one shared limit", "A key each"


async def longest_iteration(action: Callable[[], object], is_over: Callable[[], bool]) -> float:
    longest, last = 0.0, perf_counter()
    action()
    while not is_over():
        await asyncio.sleep(0)
        longest, last = max(longest, perf_counter() - last), perf_counter()
    return longest


async def crowd(shape: str) -> AsyncIterator[tuple[float, float]]:
    """A job: yield the longest iteration of the loop as the calls come, and as they go."""
    keys: list[Any] = ["k"] * CROWD if shape == SHAPES[0] else list(map(str, range(CROWD)))
    limiter = our_limiter("1/hour", None)
    if shape == SHAPES[1]:
        limiter = our_limiter({"org": "1/hour", "user": "5/s"}, None)
        keys = [{"org": "acme", "user": user} for user in keys]
    for key in keys:
        await limiter.try_acquire(key)
    tasks: list[asyncio.Task[Any]] = []

    def arrive() -> None:
        tasks.extend(asyncio.create_task(limiter.acquire(key, max_wait=10**9)) for key in keys)

    def cancel() -> None:
        for task in tasks:
            task.cancel()

    yield (
        await longest_iteration(arrive, lambda: limiter.waiters == CROWD),
        await longest_iteration(cancel, lambda: not limiter.waiters),
    )


def stalls(url: str, options: Options) -> Iterator[str]:
    rows = []
    for shape in SHAPES:
        with Worker(crowd, shape) as worker:
            rows.append([shape, *(f"{seconds:.2f}" for seconds in worker.step())])
    yield table(["They wait for", "Seconds, as they arrive", "As they are cancelled"], rows)
