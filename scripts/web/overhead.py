"""Requests a second for one FastAPI app: bare, behind this library, and behind slowapi."""

import asyncio
import itertools
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from importlib.util import find_spec
from statistics import median

from fastapi import Depends, FastAPI, Request, Response

from distlimit_async import AsyncLimiter, FixedWindow, RedisBackend
from distlimit_async.integrations.asgi import RateLimitMiddleware
from distlimit_async.integrations.fastapi import RateLimit
from scripts.benchmark.report import table
from scripts.benchmark.worker import ROOT
from scripts.web.client import Client, user_of
from tests.web.live import uvicorn

SLOWAPI, LIMITS = "slowapi==0.1.10", "limits[redis]==5.8.0"
STACK = ["FastAPI", "uvicorn", "uvloop", "h11", "httptools"]
RATE = "1000000/hour"
USERS = 1_000
CONNECTIONS = (64, 1)
ROUNDS, SECONDS = 21, 0.3

BARE, OURS = "no limiter", "`RateLimitMiddleware`"
DEPENDENCY = "`RateLimit` dependency"
PEERS = ["slowapi, ASGI middleware", "slowapi, decorator"]
HEADLESS = "slowapi, decorator, no headers"


def site() -> FastAPI:
    kind, url, app = os.environ["KIND"], os.environ["REDIS_URL"], FastAPI()
    limiter = AsyncLimiter(RATE, RedisBackend(url), name=kind, strategy=FixedWindow)
    dependencies = []

    async def hello(request: Request, response: Response) -> dict[str, str]:
        return {"hello": "world"}

    async def user(request: Request) -> str:
        return user_of(request.scope)

    if kind == OURS:
        app.add_middleware(RateLimitMiddleware, limiter=limiter, key=user_of)
    elif kind == DEPENDENCY:
        dependencies.append(Depends(RateLimit(limiter, key=user)))
    elif kind != BARE:
        from slowapi import Limiter
        from slowapi.middleware import SlowAPIASGIMiddleware

        app.state.limiter = Limiter(
            key_func=lambda request: user_of(request.scope),
            default_limits=[RATE],
            storage_uri=url,
            headers_enabled=kind != HEADLESS,
            key_prefix=kind,
        )
        if "decorator" in kind:
            hello = app.state.limiter.limit(RATE)(hello)
        else:
            app.add_middleware(SlowAPIASGIMiddleware)
    app.get("/", dependencies=dependencies)(hello)
    return app


def peers_path(peer: str) -> str:
    """A peer and the redis-py that it asks for, to be laid over our own framework and server."""
    home = ROOT / ".cache" / f"{peer.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not home.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--target", home, peer, LIMITS], check=True)
    return str(home)


async def turn(kind: str, url: str, connections: int) -> float:
    """Requests a second, each of which must have been answered as `kind` promises."""
    users, with_headers = itertools.count(), kind != BARE and "no headers" not in kind

    async def ask() -> None:
        status, head = await client.get("/", next(users) % USERS)
        if status != 200 or (b"ratelimit" in head.lower()) != with_headers:
            raise RuntimeError(f"{kind} answered {head!r}")

    async def keep_asking(until: float) -> None:
        while time.perf_counter() < until:
            await ask()

    with closing(Client(url)) as client:
        await asyncio.gather(*(ask() for _ in range(connections)))  # Connect before the timing.
        start = time.perf_counter()
        await asyncio.gather(*(keep_asking(start + SECONDS) for _ in range(connections)))
        return (next(users) - connections) / (time.perf_counter() - start)


async def race(urls: dict[str, str], connections: int) -> dict[str, float]:
    rounds = [
        {kind: await turn(kind, url, connections) for kind, url in urls.items()}
        for _ in range(ROUNDS)
    ]
    return {kind: median(each[kind] for each in rounds) for kind in urls}


def measure(redis_url: str) -> list[str]:
    with ExitStack() as servers:
        urls = {}
        for kind in BARE, OURS, DEPENDENCY, *PEERS, HEADLESS:
            path = {"PYTHONPATH": peers_path(SLOWAPI)} if "slowapi" in kind else {}
            server = uvicorn(f"{__name__}:site", KIND=kind, REDIS_URL=redis_url, **path)
            urls[kind] = servers.enter_context(server)
        races = {count: asyncio.run(race(urls, count)) for count in CONNECTIONS}

    def added(kind: str, rates: dict[str, float]) -> str:
        return f"{(1 / rates[kind] - 1 / rates[BARE]) * 1e6:,.0f}"

    head = ["FastAPI: µs added", *(f"{count} at a time" for count in races)]
    rows = [
        [kind, *(added(kind, each) for each in races.values())] for kind in urls if kind != BARE
    ]
    stack = [name for name in STACK if find_spec(name.lower())]
    versions = ", ".join(f"{name} {version(name)}" for name in stack)
    peer = SLOWAPI.replace("==", " ")
    return [table(head, rows), f"*{versions}, {peer}.*"]
