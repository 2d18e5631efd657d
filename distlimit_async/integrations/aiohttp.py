"""Rate limiting for aiohttp: a middleware for its server, and one for its client."""

import asyncio
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Unpack, cast

from distlimit_async import AsyncLimiter, Decision, Permit
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.body import Body, unreadable
from distlimit_async.integrations._http.client import (
    OutgoingRequest,
    Pacer,
)
from distlimit_async.integrations._http.client_options import ClientOptions, takes_client_options
from distlimit_async.integrations._http.denial import Denial, default_reply
from distlimit_async.integrations._http.exchange import Exchange
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.options import PerRequest
from distlimit_async.integrations._http.request import Request, exchange_in
from distlimit_async.integrations._http.runners import ASYNC
from distlimit_async.integrations._http.server import AppRequest, Guard
from distlimit_async.integrations._http.server_options import Options, takes_options
from distlimit_async.integrations._http.turn import Turn

with needs_extra("aiohttp"):
    from aiohttp import (
        BytesPayload,
        ClientConnectorError,
        ClientError,
        ClientHandlerType,
        ClientHttpProxyError,
        ClientMiddlewareType,
        ClientRequest,
        ClientResponse,
        ConnectionTimeoutError,
        TraceConfig,
        web,
    )
    from aiohttp.tracing import Trace
    from aiohttp.typedefs import Handler, Middleware

__all__ = ["PERMIT", "add_headers", "client_address", "client_middleware", "server_middleware"]

PERMIT = web.RequestKey("distlimit.permit", Permit)
_EXCHANGE = web.RequestKey("distlimit.exchange", Exchange)

_endings: set[asyncio.Future[None]] = set()  # An event loop does not keep its tasks alive.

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


@takes_client_options
def client_middleware(
    limiter: AsyncLimiter | PerRequest[AsyncLimiter | None], **options: Unpack[ClientOptions]
) -> ClientMiddlewareType:
    """A middleware for `ClientSession` that makes each request wait for its turn.

    The arguments are those of `httpx.limit`. Functions take the `ClientRequest` or the response.
    The session's `total` timeout also covers the wait. The permit is left in `response.permit`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as a blocking `Limiter`.

    Example:
        limit = client_middleware(AsyncLimiter("10/second"), retries=2)
        async with aiohttp.ClientSession(middlewares=[limit]) as session:
            await session.get(url)
    """
    pacer = Pacer(ASYNC, limiter, options)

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


async def _leave(session: object, turn: Any, details: object) -> None:
    await turn.leave()


_LEAVING = TraceConfig()
_LEAVING.on_connection_create_start.append(_leave)
_LEAVING.on_connection_reuseconn.append(_leave)
_LEAVING.freeze()


class _Outgoing(OutgoingRequest[ClientResponse]):
    native: ClientRequest
    tells_turn = True

    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        self.native = request
        self._handler = handler

    def host(self) -> str:
        return self.native.url.host or ""

    def is_repeatable(self) -> bool:
        return isinstance(self.native.body, bytes | BytesPayload)

    async def send(self, turn: Turn | None) -> ClientResponse:
        if turn is None:
            return await self._handler(self.native)
        # The connector tells these traces when the request has got a place in its pool.
        traces, trace = self.native._traces, Trace(self.native.session, _LEAVING, cast(Any, turn))
        traces.append(trace)
        try:
            return await self._handler(self.native)
        finally:
            traces.remove(trace)

    def was_never_sent(self, error: BaseException) -> bool:
        return isinstance(
            error, ClientConnectorError | ConnectionTimeoutError | ClientHttpProxyError
        )

    def without_body(self, response: ClientResponse) -> AbstractContextManager[None]:
        return unreadable(response, "read")

    def head(self, response: ClientResponse) -> tuple[int, Iterable[tuple[str, str]]]:
        return response.status, response.headers.items()

    async def read_refusal(self, response: ClientResponse) -> None:
        with suppress(ClientError):
            await response.read()

    async def watch(self, response: Any, body: Body) -> None:
        if body.hold and response.connection is None:  # All of the body has arrived already.
            await body.hold.release(ASYNC)
        elif body.hold:
            response.connection.add_callback(body.hold.start_release)
            body.hold.renew_only_with(partial(_progress, weakref.ref(response)))
        if body.is_to_settle:
            response.read = partial(body.reading_whole_async, response.read)  # as `json` calls
            _end_when_closed(response, body)

    async def discard(self, response: ClientResponse) -> None:
        response.close()


def _progress(response: "weakref.ref[Any]") -> object:
    if (content := getattr(response(), "content", None)) is None:
        return None
    return object() if getattr(content, "_waiter", None) else getattr(content, "_cursor", 0)


def _end_when_closed(response: Any, body: Body) -> None:
    """`close` and `release` cannot wait for a settlement, but `async with` then does."""
    endings: list[asyncio.Future[None]] = []
    wait_for_close = response.wait_for_close

    def close(method: Callable[[], object]) -> object:
        if body.is_to_settle and not (endings or body.gathering.under_way):
            endings.append(ending := asyncio.ensure_future(body.end()))
            _endings.add(ending)
            ending.add_done_callback(_endings.discard)
        return method()

    async def wait_for_close_and_end() -> None:
        await wait_for_close()
        if endings and endings[0] is not asyncio.current_task():
            await asyncio.wait(endings)

    response.close, response.release = (
        partial(close, each) for each in (response.close, response.release)
    )
    response.wait_for_close = wait_for_close_and_end
