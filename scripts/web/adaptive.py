"""Does a cost that follows load protect ordinary clients when others turn to a heavy endpoint?"""

import asyncio
import math
import os
import random
import time
from contextlib import closing
from typing import NamedTuple

from fastapi import FastAPI, Response

from distlimit_async import AdaptiveCost, AsyncLimiter, RedisBackend, TokenBucket
from distlimit_async.integrations.asgi import RateLimitMiddleware
from scripts.benchmark.report import table
from scripts.web.client import Client, user_of
from tests.web.live import uvicorn

WORK = {"light": 0.005, "heavy": 0.3}  # Seconds for which a request holds one of the slots.
SLOTS = 6
PATIENCE = 2  # Seconds in the server's queue before it gives up with a 503.
CLIENTS, SHIFTERS, RATE = 12, 3, 20  # Each sends RATE a second, whatever the replies.
SHIFT, END = 3, 15
IN_TIME = 1

FIXED, KNOWN, UNSEEN = "Fixed cost", "`AdaptiveCost`", "The same, on an endpoint never seen"


class Reply(NamedTuple):
    due: float
    ordinary: bool
    endpoint: str
    status: int
    seconds: float

    @property
    def useful(self) -> bool:
        return self.status == 200 and self.seconds <= IN_TIME


def site() -> FastAPI:
    kind, app, slots = os.environ["KIND"], FastAPI(), asyncio.Semaphore(SLOTS)

    async def work(seconds: float) -> Response:
        try:
            async with asyncio.timeout(PATIENCE):
                await slots.acquire()
        except TimeoutError:
            return Response(status_code=503)
        await asyncio.sleep(seconds)
        slots.release()
        return Response()

    @app.get("/light/{item}")
    async def light(item: int) -> Response:
        return await work(WORK["light"])

    @app.get("/heavy/{item}")
    async def heavy(item: int) -> Response:
        return await work(WORK["heavy"])

    limiter = AsyncLimiter(TokenBucket(25, 1), RedisBackend(os.environ["REDIS_URL"]), name=kind)
    cost = 1 if kind == FIXED else AdaptiveCost()
    app.add_middleware(RateLimitMiddleware, limiter=limiter, key=user_of, cost=cost)
    return app


async def traffic(url: str, kind: str) -> list[Reply]:
    """The same arrivals for every kind. A reply is timed from when its request was due."""

    async def ask(due: float, user: int, item: int) -> Reply:
        ordinary = user >= SHIFTERS
        endpoint = "light" if ordinary or due < SHIFT else "heavy"
        status, _ = await client.get(f"/{endpoint}/{item}", user)
        return Reply(due, ordinary, endpoint, status, time.monotonic() - start - due)

    with closing(Client(url)) as client:
        for endpoint in ["light"] if kind == UNSEEN else WORK:
            await client.get(f"/{endpoint}/0", CLIENTS)
        chance, due, start, requests = random.Random(1), 0.0, time.monotonic(), []
        while (due := due + chance.expovariate(CLIENTS * RATE)) < END:
            await asyncio.sleep(start + due - time.monotonic())
            requests.append(asyncio.create_task(ask(due, chance.randrange(CLIENTS), len(requests))))
        return await asyncio.gather(*requests)


def p99(replies: list[Reply]) -> float:
    """Of the ordinary clients, in milliseconds. A 429 is quick but no answer, so it is left out."""
    times = sorted(each.seconds for each in replies if each.ordinary and each.status != 429)
    return 1000 * times[math.ceil(0.99 * len(times)) - 1] if times else math.nan


def between(replies: list[Reply], start: float, end: float) -> list[Reply]:
    return [each for each in replies if start <= each.due < end]


def row(kind: str, replies: list[Reply]) -> list[str]:
    after = between(replies, SHIFT, END)
    ordinary = [each for each in after if each.ordinary]
    in_time = sum(each.useful for each in ordinary) / len(ordinary)
    return [kind, f"{p99(after):,.0f}", f"{in_time:.1%}"]


def measure(redis_url: str) -> list[str]:
    rows = []
    for kind in FIXED, KNOWN, UNSEEN:
        with uvicorn(f"{__name__}:site", KIND=kind, REDIS_URL=redis_url) as url:
            rows.append(row(kind, asyncio.run(traffic(url, kind))))
    return [table(["", "Ordinary clients' p99, ms", f"Served within {IN_TIME} s"], rows)]
