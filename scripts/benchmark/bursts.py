"""Every algorithm under one bursty load, on Redis and in real time."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from statistics import mean

from . import pictures
from .contenders import ALGORITHMS, Rule, our_limiter
from .race import Options
from .report import table
from .worker import Worker

LIMIT = 20  # a second
# A burst just before a window ends, a trickle, and a burst early in a window.
ARRIVALS = sorted([0.8] * 50 + [3 + n / 10 for n in range(10)] + [5.1] * 35)


async def admissions(url: str, algorithms: Sequence[str]) -> AsyncIterator[list[list[float]]]:
    """A job: yield the instants at which each algorithm let the calls through."""
    start = math.ceil(time.time() + 0.2)

    async def meet(algorithm: str) -> list[float]:
        limiter = our_limiter(Rule(algorithm, LIMIT, 1).strategy(), url)

        async def call(arrival: float) -> float:
            await asyncio.sleep(start + arrival - time.time())
            await limiter.acquire()
            return time.time() - start

        await limiter.peek()  # connects
        return sorted(await asyncio.gather(*map(call, ARRIVALS)))

    yield await asyncio.gather(*map(meet, algorithms))


def bursts(url: str, options: Options) -> Iterator[str]:
    with Worker(admissions, url, options.algorithms) as worker:
        results = dict(zip(map(ALGORITHMS.get, options.algorithms), worker.step(), strict=True))
    rows = []
    for name, instants in results.items():
        waits = [instant - arrival for instant, arrival in zip(instants, ARRIVALS, strict=True)]
        rows.append([name, f"{mean(waits):.2f}", f"{max(waits):.2f}"])
    yield table(["Algorithm", "Mean wait, s", "Longest wait, s"], rows)
    if options.pictures:
        titled = {f"{name}({LIMIT}, 1)": instants for name, instants in results.items()}
        pictures.bursts(ARRIVALS, titled, options.pictures / "bursts.png")
