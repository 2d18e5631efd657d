"""The loops that call a limiter, as they run inside a worker."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from .contenders import Calls, Contender

CHUNK = 50  # calls between two looks at the clock


class Count(NamedTuple):
    calls: int
    denied: int
    seconds: float


def user_keys(numbers: Iterable[int]) -> Iterator[str]:
    return map("user:{}".format, numbers)


async def count(calls: Calls, keys: Iterator[str], tasks: int) -> Count:
    """Have `tasks` tasks ask about the next key until there is none, and check each answer."""
    decide, denied = calls.decide, calls.denied
    answers = [0, 0]

    async def caller() -> None:
        for key in keys:
            answers[denied(await decide(key))] += 1

    start = perf_counter()
    await asyncio.gather(*(caller() for _ in range(tasks)))
    return Count(sum(answers), answers[True], perf_counter() - start)


async def count_in_threads(calls: Calls, keys: Iterator[str], threads: int) -> Count:
    """The same with blocking calls. The event loop stands still meanwhile."""
    decide, denied = calls.blocking, calls.denied

    def caller(_: object) -> list[int]:
        answers = [0, 0]
        for key in keys:
            answers[denied(decide(key))] += 1
        return answers

    start = perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        allowed, refused = map(sum, zip(*pool.map(caller, range(threads)), strict=True))
    return Count(allowed + refused, refused, perf_counter() - start)


async def turns(
    contender: Contender, rule: Any, url: str | None, keys: int, tasks: int
) -> AsyncIterator[Any]:
    """A job: connect and touch every key, then run each `(loop, seconds)` that is sent."""
    calls = await contender.build(rule, url)
    names = list(user_keys(n % keys for n in range(max(keys, 2 * tasks, CHUNK))))
    chunks = itertools.cycle([names[n : n + CHUNK] for n in range(0, len(names), CHUNK)])

    def until(deadline: float) -> Iterator[list[str]]:
        # Threads share it, and so it cannot be a generator.
        return iter(lambda: next(chunks) if perf_counter() < deadline else None, None)

    result: Any = await count(calls, iter(names), tasks)
    while True:
        loop, seconds = yield result
        stream = itertools.chain.from_iterable(until(perf_counter() + seconds))
        result = await loop(calls, stream, tasks)
