"""Rate limiting for aiohttp: a middleware for its server, and one for its client."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Unpack, cast

from distlimit_async import AsyncLimiter, Decision, Permit
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.client import (
    Callback,
    OutgoingRequest,
    Pacer,
    after_first_call,
)
from distlimit_async.integrations._http.denial import Denial, default_reply
from distlimit_async.integrations._http.exchange import Exchange
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.options import Cost, Identity, Key, PerRequest
from distlimit_async.integrations._http.request import Request, exchange_in
from distlimit_async.integrations._http.runners import ASYNC
from distlimit_async.integrations._http.server import AppRequest, Guard
from distlimit_async.integrations._http.server_options import Options, takes_options
from distlimit_async.units import Duration

with needs_extra("aiohttp"):
    from aiohttp import (
        BytesPayload,
        ClientError,
        ClientHandlerType,
        ClientMiddlewareType,
        ClientRequest,
        ClientResponse,
        web,
    )
    from aiohttp.typedefs import Handler, Middleware

__all__ = ["PERMIT", "add_headers", "client_address", "client_middleware", "server_middleware"]

PERMIT = web.RequestKey("distlimit.permit", Permit)
_EXCHANGE = web.RequestKey("distlimit.exchange", Exchange)

_Reply = web.StreamResponse | Denial


def client_address(request: web.Request) -> str:
    """The default key, for use in your own: an IPv4 address, or an IPv6 /64 network.

    It follows the `trusted_proxies` of the middleware that `request` has passed.
    """
    return _Incoming(request).client_address()


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Put the RateLimit headers of `request` on a `response` that is a stream or a WebSocket.

    Their handlers send the headers themselves, before any middleware sees the response.

    Example:
        app.on_response_prepare.append(add_headers)
    """
    response.headers.update(exchange_in(request, _EXCHANGE).headers())


@takes_options()
def server_middleware(
    limiter: AsyncLimiter | PerRequest[AsyncLimiter | None] | None,
    **options: Unpack[Options],
) -> Middleware:
    """A middleware for `web.Application` that charges each request, and answers 429 over the limit.

    The arguments are those of `asgi.RateLimitMiddleware`, but functions take aiohttp's request or
    response, and `on_denied` returns a response. The permit is left in `request[PERMIT]`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as a blocking `Limiter`.

    Example:
        app = web.Application(middlewares=[server_middleware(AsyncLimiter("100/minute"))])
    """
    guard = Guard(ASYNC, limiter, options, free_preflights=True)

    @web.middleware
    async def rate_limit(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await guard.serve(_Handled(request, handler))

    return rate_limit


def client_middleware(
    limiter: AsyncLimiter,
    *,
    key: Key | PerRequest[Key | None] | None = None,
    cost: Cost | PerRequest[Cost] = 1,
    priority: int | PerRequest[int] = 0,
    tenant: Identity | PerRequest[Identity | None] | None = None,
    weight: float | PerRequest[float] = 1,
    max_wait: Duration | None = None,
    max_pause: Duration = 300,
    retries: int = 0,
    follow: Mapping[str, str] | None = None,
    headroom: float = 0,
    pause: Collection[str] | None = None,
    settle: PerRequest[Cost | None] | None = None,
) -> ClientMiddlewareType:
    """A middleware for `ClientSession` that makes each request wait for its turn.

    It pauses the key, for every worker that shares the backend, when the server says so. The
    permit is left in `response.permit`.

    Args:
        limiter: An `AsyncLimiter`.
        key: A key, or a plain or async function of the `ClientRequest`. None is its host.
        cost: A cost, or such a function.
        priority, tenant, weight: As for `acquire`. Each may be a function, as `key` may.
        max_wait: Seconds that a request may wait for its turn. None is the limiter's own. The
            session's `total` timeout also covers this wait.
        max_pause, retries, follow, headroom, pause: As for `httpx.RateLimitedTransport`.
        settle: A plain or async function of the response that returns the real cost, or None. It
            is called once `read`, `text` or `json` has the body, and so never for a stream.

    Raises:
        TypeError, ValueError: An option would fail every request, such as a blocking `Limiter`.

    Example:
        limit = client_middleware(AsyncLimiter("10/second"), retries=2)
        async with aiohttp.ClientSession(middlewares=[limit]) as session:
            await session.get(url)
    """
    pacer = Pacer(
        ASYNC,
        limiter,
        key=key,
        cost=cost,
        priority=priority,
        tenant=tenant,
        weight=weight,
        max_wait=max_wait,
        max_pause=max_pause,
        retries=retries,
        follow=follow,
        headroom=headroom,
        pause=pause,
        settle=settle,
    )

    async def rate_limit(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        return await pacer.send(_Outgoing(request, handler))

    return rate_limit


class _Incoming(Request):
    framework = "aiohttp"
    runner = ASYNC
    routed = True
    native: web.Request

    def __init__(self, request: web.Request) -> None:
        super().__init__(request, exchange_in(request, _EXCHANGE))

    def method(self) -> str:
        return self.native.method

    def path(self) -> str:
        return self.native.rel_url.path_safe  # As the router reads it: %2F is not a slash.

    def path_values(self) -> Iterable[object]:
        return self.native.match_info.values()

    def peer(self) -> str | None:
        return self.native.remote

    def header(self, name: str) -> str | None:
        values = self.native.headers.getall(name, [])
        return ",".join(values) if values else None


class _Handled(_Incoming, AppRequest[web.StreamResponse]):
    def __init__(self, request: web.Request, handler: Handler) -> None:
        super().__init__(request)
        self._handler = handler

    def keep(self, permit: Decision) -> None:
        self.native[PERMIT] = cast(Permit, permit)

    async def respond(self) -> web.StreamResponse:
        try:
            response = await self._handler(self.native)
        except web.HTTPException as reply:  # aiohttp raises its 404s and redirects.
            await self._finish(reply)
            raise
        finally:
            self.replying = self.native.writer.output_size > 0
        await self._finish(response)
        return response

    async def respond_with(self, reply: _Reply) -> web.StreamResponse:
        if isinstance(reply, Denial):
            body, status, headers = default_reply(reply)
            reply = web.Response(body=body, status=status, headers=headers)
        await self.conclude(reply)
        reply.headers.update(self.exchange.headers())
        return reply

    async def release_when_sent(
        self, response: web.StreamResponse, hold: Hold
    ) -> web.StreamResponse:
        task = asyncio.current_task()  # Each request has its own, which also writes the response.
        assert task is not None
        task.add_done_callback(hold.start_release)
        return response

    def status_of(self, reply: object) -> int | None:
        return getattr(reply, "status", None)

    async def _finish(self, response: object) -> None:
        if isinstance(response, web.StreamResponse):
            await self.conclude(response)
        # A stream has sent its headers by now, and its time depends on how fast the client reads.
        if isinstance(response, web.StreamResponse) and not response.prepared:
            response.headers.update(self.exchange.headers())
            if self.stopwatch is not None:
                self.stopwatch.stop(response.status)


class _Outgoing(OutgoingRequest[ClientResponse]):
    native: ClientRequest

    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        self.native = request
        self._handler = handler

    def host(self) -> str:
        return self.native.url.host or ""

    def is_repeatable(self) -> bool:
        return isinstance(self.native.body, bytes | BytesPayload)

    async def send(self, permit: Decision) -> ClientResponse:
        response = await self._handler(self.native)
        response.permit = permit  # type: ignore[attr-defined]
        return response

    def head(self, response: ClientResponse) -> tuple[int, Iterable[tuple[str, str]]]:
        return response.status, response.headers.items()

    async def when_read(self, response: ClientResponse, callback: Callback) -> None:
        after_first_call(response, "read", callback)  # `json` and `text` call this.

    async def read_refusal(self, response: ClientResponse) -> None:
        with suppress(ClientError):
            await response.read()

    async def release_when_closed(self, response: ClientResponse, hold: Hold) -> None:
        if response.connection is None:  # All of the body has arrived already.
            await hold.release(ASYNC)
        else:
            response.connection.add_callback(hold.start_release)

    async def discard(self, response: ClientResponse) -> None:
        response.close()
