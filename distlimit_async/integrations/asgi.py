"""Rate limiting for any ASGI application."""

from collections.abc import Awaitable, Collection

from distlimit_async import AdaptiveCost, AsyncLimiter, BackendUnavailable, RateLimitExceeded
from distlimit_async.integrations._address import Proxies
from distlimit_async.integrations._endpoints import Endpoints
from distlimit_async.integrations._exchange import (
    REFUSALS,
    REPLY_STARTS,
    Denial,
    Exchange,
    OnDenied,
    denial_for,
)
from distlimit_async.integrations._options import (
    App,
    Cost,
    Key,
    Message,
    PerRequest,
    Receive,
    Scope,
    Send,
    as_key,
    as_limiter,
    call,
    check_constants,
    exempt_paths,
)
from distlimit_async.units import Duration, microseconds

__all__ = ["Denial", "RateLimitMiddleware", "client_address"]


def client_address(scope: Scope) -> str:
    """The default key, for use in your own: an IPv4 address, or an IPv6 /64 network.

    It follows the `trusted_proxies` of the middleware that the request has passed.
    """
    return Exchange.of(scope).client(scope)


class RateLimitMiddleware:
    """Charges each HTTP request and WebSocket handshake, and answers 429 over the limit.

    `limiter`, `key` and `cost` may be plain or async functions of the ASGI scope. A
    `RateLimitExceeded` from the app gets the same 429. The permit is left in the scope as
    `"distlimit.permit"`.

    Args:
        limiter: None, or None from the function, lets the request through uncharged.
        key: None, or None from the function, is the client's address.
        cost: What a request costs. An `AdaptiveCost` is told how long the app took to answer.
        exempt: Paths that are never charged.
        max_wait: Seconds that a request may wait for its turn.
        trusted_proxies: The addresses and networks, or "unix", whose `proxy_header` is believed.
        proxy_header: The one header that those proxies write.
        legacy_headers: Also send X-RateLimit-Limit, -Remaining and -Reset.
        on_denied: A function of the scope and a `Denial` that returns the reply, as an ASGI app.
    """

    def __init__(
        self,
        app: App,
        limiter: AsyncLimiter | PerRequest[AsyncLimiter | None] | None,
        *,
        key: Key | PerRequest[Key | None] | None = None,
        cost: Cost | AdaptiveCost | PerRequest[Cost | AdaptiveCost] = 1,
        exempt: str | Collection[str] = (),
        max_wait: Duration = 0,
        trusted_proxies: str | Collection[str] = (),
        proxy_header: str = "X-Forwarded-For",
        legacy_headers: bool = False,
        on_denied: OnDenied | None = None,
    ) -> None:
        check_constants(limiter, key, cost)
        microseconds("max_wait", max_wait)
        if on_denied is not None and not callable(on_denied):
            raise TypeError(f"on_denied must be a function of (scope, denial), not {on_denied!r}")
        self.app = app
        self._limiter = limiter
        self._key = key
        self._cost = cost
        self._exempt = exempt_paths(exempt)
        self._max_wait = max_wait
        self._proxies = Proxies(trusted_proxies, proxy_header) or None
        self._legacy_headers = legacy_headers
        self._on_denied = on_denied
        self._endpoints = Endpoints()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        exchange = Exchange.of(scope)
        if self._proxies is not None:
            exchange.proxies = self._proxies
        if self._legacy_headers:
            exchange.legacy_headers = True
        if self._on_denied is not None:
            exchange.on_denied = self._on_denied
        try:
            adaptive = await self._charge(scope, exchange)
        except REFUSALS as error:
            return await exchange.refuse(denial_for(error), scope, receive, send)

        started = False

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal started
            if message["type"] in REPLY_STARTS:
                started = True
                message = {**message, "headers": exchange.stamp(message.get("headers", ()))}
            return send(message)

        try:
            if adaptive is not None and scope["type"] == "http":
                await self._run_timed(adaptive, scope, receive, send_with_headers)
            else:
                await self.app(scope, receive, send_with_headers)
        except (RateLimitExceeded, BackendUnavailable) as error:
            if started:
                raise
            await exchange.refuse(denial_for(error), scope, receive, send)

    async def _charge(self, scope: Scope, exchange: Exchange) -> AdaptiveCost | None:
        """Charge the request unless it is free, or raise. Return what wants to know its time."""
        if _is_preflight(scope) or (self._exempt and _route_path(scope) in self._exempt):
            return None
        limiter = self._limiter
        if limiter is not None and not isinstance(limiter, AsyncLimiter):
            limiter = as_limiter(await call(limiter, scope))
        if limiter is None:
            return None
        key = await call(self._key, scope) if callable(self._key) else self._key
        cost = await call(self._cost, scope) if callable(self._cost) else self._cost
        adaptive = None
        if isinstance(cost, AdaptiveCost):
            adaptive = cost
            cost = adaptive.cost(cost.endpoint or self._endpoints.guess(scope, adaptive), limiter)
        permit = scope["distlimit.permit"] = await limiter.acquire(
            exchange.client(scope) if key is None else as_key(key),
            cost=cost,
            max_wait=self._max_wait,
        )
        exchange.admitted(limiter, permit)
        return adaptive

    async def _run_timed(
        self, cost: AdaptiveCost, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Time the app up to the start of its reply, less its waits for the request's body.

        So no client can raise everybody's cost by sending or reading slowly, nor lower it with
        bad requests, which fail fast.
        """
        started = cost.clock()

        async def timed_receive() -> Message:
            nonlocal started
            asked = cost.clock()
            message = await receive()
            if message["type"] == "http.request":
                started += cost.clock() - asked
            return message

        def timed_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start" and not 400 <= message["status"] < 500:
                cost.record_since(cost.endpoint or self._endpoints.learn(scope), started)
            return send(message)

        await self.app(scope, timed_receive, timed_send)


def _route_path(scope: Scope) -> str:
    """The path as the app's routes spell it."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _is_preflight(scope: Scope) -> bool:
    if scope.get("method") != "OPTIONS":
        return False
    return {b"origin", b"access-control-request-method"} <= {name for name, _ in scope["headers"]}
