"""A real uvicorn with several workers on one Redis, and real clients."""

import asyncio
import os
import re
from contextlib import AsyncExitStack, asynccontextmanager
from uuid import uuid4

import httpx
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from websockets import InvalidStatus
from websockets.asyncio.client import connect

from distlimit_async import AsyncLimiter, RedisBackend
from distlimit_async.integrations.asgi import RateLimitMiddleware
from distlimit_async.integrations.httpx import RateLimitedTransport
from tests.web.live import uvicorn

LIMIT = 40


def site():
    backend = RedisBackend(os.environ["REDIS_URL"], timeout=30)

    @asynccontextmanager
    async def lifespan(app):
        async with backend:
            yield {"pid": os.getpid()}

    async def worker(request):
        return JSONResponse(request.state.pid)

    async def echo(socket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    routes = [Route("/", worker), Route("/worker", worker), WebSocketRoute("/echo", echo)]
    return RateLimitMiddleware(
        Starlette(routes=routes, lifespan=lifespan),
        AsyncLimiter(f"{LIMIT}/hour", backend, name="site"),
        key=lambda scope: scope["query_string"],
        exempt="/worker",
    )


@pytest.fixture(scope="module")
def url(server):
    with uvicorn(f"{__name__}:site", workers=3, REDIS_URL=server.url) as url:
        yield url


async def test_the_workers_share_one_count(url):
    async with AsyncExitStack() as stack:
        clients = {}  # One open connection to each worker.
        async with asyncio.timeout(60):
            while len(clients) < 3:
                client = httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30)
                await stack.enter_async_context(client)
                if clients.setdefault((await client.get("/worker")).json(), client) is not client:
                    await client.aclose()

        async def flood(client):
            return [await client.get("/?shared") for _ in range(LIMIT)]

        floods = await asyncio.gather(*map(flood, clients.values()))
    replies = [reply for each in floods for reply in each]
    allowed = [reply for reply in replies if reply.status_code == 200]
    left = [int(re.search(r"r=(\d+)", reply.headers["ratelimit"])[1]) for reply in allowed]
    assert sorted(left) == list(range(LIMIT))
    assert sum(reply.status_code == 429 for reply in replies) == 2 * LIMIT
    assert len({reply.json() for reply in allowed}) > 1


async def test_a_websocket_costs_its_handshake_and_not_its_messages(url, server):
    address = f"{url.replace('http', 'ws')}/echo?socket"
    async with RedisBackend(server.url, timeout=30) as backend:
        await AsyncLimiter(f"{LIMIT}/hour", backend, name="site").charge("socket", cost=LIMIT - 1)
    async with connect(address, proxy=None) as socket:
        assert "r=0" in socket.response.headers["ratelimit"]
        for text in "abc":
            await socket.send(text)
            assert await socket.recv() == text
    with pytest.raises(InvalidStatus) as refusal:
        await connect(address, proxy=None)
    assert refusal.value.response.status_code == 429
    assert "retry-after" in refusal.value.response.headers


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_the_transport_stops_when_the_middleware_says_nothing_is_left(url, library):
    limiter, path = AsyncLimiter("1000/second"), f"/?{uuid4()}"
    async with library.AsyncClient(transport=RateLimitedTransport(limiter), base_url=url) as client:
        for _ in range(LIMIT):
            assert not (await limiter.peek("127.0.0.1")).blocked
            assert (await client.get(path)).status_code == 200
    assert (await limiter.peek("127.0.0.1")).blocked
