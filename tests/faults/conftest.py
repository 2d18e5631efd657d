import asyncio
import re
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from distlimit_async import AsyncLimiter, BackendUnavailable, Limiter, RedisBackend
from tests.support.blocking import threaded
from tests.support.loop_time import LoopTime
from tests.support.proxy import Proxy
from tests.support.servers import Server

BACKENDS_PAGE = Path(__file__).parents[2] / "docs" / "backends.md"


@pytest.fixture
async def connect(driver):
    """Builds a limiter on a backend of its own, which is closed after the test."""
    async with AsyncExitStack() as stack:

        def build(url, limits="5/hour", *, timeout=30, backend=None, **options):
            made = RedisBackend(url, timeout=timeout, **backend or {})
            stack.push_async_callback(made.aclose)
            kind = AsyncLimiter if driver == "async" else Limiter
            return threaded(kind(limits, made, **{"name": "test"} | options))

        yield build


@pytest.fixture
def proxy(server, redis_url):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
async def loop_time(monkeypatch):
    monkeypatch.setattr(asyncio.get_running_loop(), "time", loop_time := LoopTime())
    return loop_time


@pytest.fixture
def nowhere(tmp_path):
    return f"unix://{tmp_path}/absent"


@pytest.fixture
def own_server():
    """A server that the test may stop or reconfigure."""
    with Server() as server:
        yield server


@pytest.fixture
def rights():
    """The smallest ACL, as the manual gives it."""
    line = re.search(r"^ACL SETUSER limiter on >\S+ (.*)$", BACKENDS_PAGE.read_text("utf-8"), re.M)
    return line[1].split()


async def recovered(call):
    """The first result of `call` that the backend itself gives."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if not (decision := await call()).degraded:
                return decision
        except BackendUnavailable:
            pass
        await asyncio.sleep(0.02)
    raise AssertionError("limiting did not resume")


async def one_call_is_charged(limiter):
    """Call until the backend answers, and tell whether that is the only charge on the key.

    A call that missed a short timeout may have been charged too, if its error says so.
    """
    in_doubt = 0

    async def call():
        nonlocal in_doubt
        try:
            return await limiter.try_acquire()
        except BackendUnavailable as error:
            in_doubt += error._may_have_run
            raise

    decision = await recovered(call)
    return 1 <= decision.capacity - decision.remaining <= 1 + in_doubt
