"""Rate limiting for any ASGI application."""

from typing import Unpack

from distlimit_async import AsyncLimiter
from distlimit_async.integrations._asgi_request import (
    App,
    AsgiRequest,
    Receive,
    Scope,
    ScopeRequest,
    Send,
)
from distlimit_async.integrations._http.denial import Denial, Reply
from distlimit_async.integrations._http.options import PerRequest
from distlimit_async.integrations._http.request import exchange_in
from distlimit_async.integrations._http.runners import ASYNC
from distlimit_async.integrations._http.server import Guard
from distlimit_async.integrations._http.server_options import Options, takes_options

__all__ = ["Denial", "RateLimitMiddleware", "client_address", "error_reply", "route_path"]


def client_address(scope: Scope) -> str:
    """The default key, for use in your own: an IPv4 address, or an IPv6 /64 network.

    It follows the `trusted_proxies` of the middleware that this `scope` has passed.
    """
    return ScopeRequest(scope).client_address()


def route_path(scope: Scope) -> str:
    """The path in `scope` without its `root_path`, as the app's routes and `exempt` spell it."""
    return ScopeRequest(scope).path()


def error_reply(scope: Scope, error: Exception) -> Reply:
    """The `(body, status, headers)` for a limiter's error, for a framework's exception handler.

    Args:
        scope: The request's, so that the headers also list the other limits that it met.
        error: A `RateLimitExceeded`, `BackendUnavailable` or `CostTooLarge`.

    Raises:
        TypeError: It is some other error.
    """
    return exchange_in(scope).error_reply(error)


class RateLimitMiddleware:
    """Charges each HTTP request and WebSocket handshake, and answers 429 over the limit.

    `limiter`, `key` and `cost` may be plain or async functions of the ASGI scope. A
    `RateLimitExceeded` from the app gets the same 429. A request that is refused further in costs
    nothing here, unless `charge_if` says so. The permit is left in the scope as
    `"distlimit.permit"`.

    Args:
        app: The ASGI application to wrap.
        limiter: None, or None from the function, lets the request through uncharged.
        key: None, or None from the function or in a mapping, is the client's address.
        cost: What a request costs. An `AdaptiveCost` is told how long the app took to answer.
        priority, tenant, weight: As for `acquire`. Each may be a function, as `key` may.
        methods: The only methods that are charged. GET brings HEAD along.
        exempt: Paths that are never charged.
        charge_if: A function of the reply's `status_code` and `headers`, in one record. The
            request is charged first, and given back if this is false.
        max_wait: Seconds that a request may wait for its turn.
        trusted_proxies: The addresses and networks, or "unix", whose `proxy_header` is believed.
        proxy_header: The one header that those proxies write.
        headers: False sends no RateLimit headers. A 429 keeps Retry-After.
        legacy_headers: Also send X-RateLimit-Limit, -Remaining and -Reset.
        on_denied: A function of the scope and a `Denial` that returns the reply, as an ASGI app.

    Raises:
        TypeError, ValueError: An option would fail every request, such as a blocking `Limiter`.

    Example:
        app = RateLimitMiddleware(app, AsyncLimiter("100/minute"), exempt=["/health"])
    """

    @takes_options()
    def __init__(
        self,
        app: App,
        limiter: AsyncLimiter | PerRequest[AsyncLimiter | None] | None,
        **options: Unpack[Options],
    ) -> None:
        self.app = app
        self._guard = Guard(ASYNC, limiter, options, free_preflights=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] in ("http", "websocket"):
            await self._guard.serve(AsgiRequest(self.app, scope, receive, send))
        else:
            await self.app(scope, receive, send)
