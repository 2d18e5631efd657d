"""Each HTTP client behind its integration, and a real server that answers as it is told."""

import asyncio
import ssl
import threading
from contextlib import AsyncExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import aiohttp
import httpx
import httpx2
import requests
from requests.adapters import HTTPAdapter

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend
from distlimit_async.integrations.aiohttp import client_middleware
from distlimit_async.integrations.httpx import RateLimitedTransport, limit
from distlimit_async.integrations.requests import RateLimitedAdapter
from distlimit_async.integrations.requests import limit as limit_session
from tests.support.servers import HOST
from tests.web.limiters import done

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the usual ones is slow.


class Provider(ThreadingHTTPServer):
    """Gives the (status, headers[, body]) that it was told to `answer`, then 200s.

    It keeps the requests' `bodies` and `targets`.
    """

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.replies, self.bodies, self.targets = iter(()), [], []
        self.slow_paths, self.may_finish = ["/slow"], threading.Event()  # for their bodies

    def answer(self, *replies):
        self.replies = iter(replies)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding") == "chunked":
            while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                body += chunk
        self.server.bodies.append(body)
        if self.path == "/hang-up":
            return
        self.server.targets.append(self.path)
        status, headers, *content = next(self.server.replies, (200, {}))
        self.send_response_only(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            self.send_header(name, value)
        self.end_headers()
        if self.path in self.server.slow_paths:
            self.server.may_finish.wait(30)
        with suppress(ConnectionError):
            self.wfile.write(b"" if status == 204 else b"".join(content or [b"hello"]))

    do_POST = do_GET


class Reply(NamedTuple):
    status: int
    text: str
    permit: Any


class Client:
    limiter_type = AsyncLimiter
    connections = 100

    def __init__(self, url, clock):
        self.url = url
        self.backend = MemoryBackend(clock=clock)
        self.stack = AsyncExitStack()

    async def open(self, limiter, **options):
        """Start a session behind this limiter, or a new one with these limits, and return that."""
        if isinstance(limiter, str | dict):
            limiter = self.limiter_type(limiter, self.backend, name="api")
        self.session = await done(self.new_session(limiter, options))
        return limiter

    async def send(self, path="/", *, host=HOST, body=None):
        url = self.url.replace(HOST, host) + path
        return await self.request("GET" if body is None else "POST", url, body)

    async def stream(self, chunk):
        yield chunk

    def settings(self):
        """Those of a client of httpx."""
        limits = self.library.Limits(max_connections=self.connections)
        return {
            "verify": NO_CERTIFICATES,
            "trust_env": False,
            "limits": limits,
            "follow_redirects": True,
            "timeout": 30,
        }


class BlockingClient(Client):
    limiter_type = Limiter

    async def request(self, method, url, body):
        return await asyncio.to_thread(self.blocking_request, method, url, body)

    def stream(self, chunk):
        yield chunk


class AsyncHttpx(Client):
    library = httpx
    integration = RateLimitedTransport

    def new_session(self, limiter, options):
        client = self.library.AsyncClient(**self.settings())
        return self.stack.enter_async_context(limit(client, limiter, **options))

    async def request(self, method, url, body):
        response = await self.session.request(method, url, content=body)
        return Reply(response.status_code, response.text, response.extensions.get("permit"))

    async def begin(self, path):
        """Get the head of a response, and return functions that read it and close it."""
        request = self.session.build_request("GET", self.url + path)
        response = await self.session.send(request, stream=True)
        return response.aread, response.aclose


class SyncHttpx(BlockingClient):
    library = httpx
    integration = RateLimitedTransport

    def new_session(self, limiter, options):
        client = self.library.Client(**self.settings())
        return self.stack.enter_context(limit(client, limiter, **options))

    def blocking_request(self, method, url, body):
        response = self.session.request(method, url, content=body)
        return Reply(response.status_code, response.text, response.extensions.get("permit"))

    async def begin(self, path):
        request = self.session.build_request("GET", self.url + path)
        response = self.session.send(request, stream=True)
        return response.read, response.close


class AsyncHttpx2(AsyncHttpx):
    library = httpx2


class SyncHttpx2(SyncHttpx):
    library = httpx2


class Requests(BlockingClient):
    integration = RateLimitedAdapter

    def new_session(self, limiter, options):
        session = self.stack.enter_context(requests.Session())
        session.trust_env = False
        session.mount("http://", HTTPAdapter(pool_maxsize=self.connections, pool_block=True))
        return limit_session(session, limiter, **options)

    def blocking_request(self, method, url, body):
        response = self.session.request(method, url, data=body, timeout=30)
        return Reply(response.status_code, response.text, getattr(response, "permit", None))

    async def begin(self, path):
        response = self.session.get(self.url + path, stream=True, timeout=30)
        return lambda: response.content, response.close


class Aiohttp(Client):
    integration = staticmethod(client_middleware)

    def new_session(self, limiter, options):
        middlewares = [client_middleware(limiter, **options)]
        connector = aiohttp.TCPConnector(limit=self.connections)
        session = aiohttp.ClientSession(middlewares=middlewares, connector=connector)
        return self.stack.enter_async_context(session)

    async def request(self, method, url, body):
        async with self.session.request(method, url, data=body) as response:
            return Reply(response.status, await response.text(), getattr(response, "permit", None))

    async def begin(self, path):
        response = await self.session.get(self.url + path)
        return response.read, response.close


CLIENTS = {
    "httpx": AsyncHttpx,
    "httpx2": AsyncHttpx2,
    "httpx-sync": SyncHttpx,
    "httpx2-sync": SyncHttpx2,
    "requests": Requests,
    "aiohttp": Aiohttp,
}
