"""Keeps a client of httpx or httpx2 within somebody else's rate limit."""

import copy
import importlib
import threading
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Self, TypeVar, Unpack

from distlimit_async import AsyncLimiter, Limiter
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.client import Pacer
from distlimit_async.integrations._http.client_options import ClientOptions, takes_client_options
from distlimit_async.integrations._http.options import PerRequest, is_function
from distlimit_async.integrations._http.runners import ASYNC, BLOCKING, AnyLimiter

with needs_extra("httpx"):
    if find_spec("httpx2") is None:  # Either library will do.
        importlib.import_module("httpx")

    from distlimit_async.integrations._httpx_request import (
        AsyncRequest,
        BlockingRequest,
        library_of,
    )

__all__ = ["RateLimitedTransport", "limit"]

_Client = TypeVar("_Client")

# The two libraries have separate base classes, and need neither. Type checkers accept this as both.
_EitherTransport: Any = object


@takes_client_options
def limit(
    client: _Client,
    limiter: AnyLimiter | PerRequest[AnyLimiter | None],
    **options: Unpack[ClientOptions],
) -> _Client:
    """Make each request of `client` wait for its turn, and pause when the server says so.

    The client is changed in place, and returned. Its proxies, mounts and other settings hold. A
    pause holds for every worker that shares the backend, and a `LearnedRate` is told of each 429,
    503 and 529.

    The permit is left in
    `response.extensions["permit"]`. A client that is limited twice with one limiter is charged
    once, by the later options.

    Args:
        client: An `AsyncClient` or a `Client`.
        limiter: An `AsyncLimiter` for the first, or a `Limiter` for the second. Or a function of
            the request that returns one, or None for no limit.
        key: A key, or a function of the request, which may be async for an `AsyncClient`.
            None is the request's host.
        cost: A cost, or such a function.
        priority, tenant, weight: As for `acquire`. Each may be a function, as `key` may.
        max_wait: Seconds that a request may wait for its turn. None is the limiter's own.
        max_pause: The longest pause that a request waits out. During a longer one it raises
            `RateLimitExceeded`. 0 turns pauses off.
        retries: How often to send a request again that the server turned away as too early.
        refused_if: A function of the response that tells of a refusal that has no status of its
            own, such as a page that says to slow down. It then counts as a 429.
        follow: From the names of our limits to the provider's. Each count is lowered to what a
            reply says is left, and never raised.
        headroom: The share of each followed limit to leave unused at the provider. None is none
            until the replies show that somebody else draws on it, and then 0.15.
        pause: The limits that a pause blocks, where the key is a mapping. With None it holds up
            only the requests that have that whole key.
        settle: A function of the response that returns the real cost, or None. It is called once
            the body has been read or closed, and at once for an error. If it raises, that is logged
            and the estimate stays.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        client = limit(httpx.AsyncClient(), AsyncLimiter("10/second"), retries=2)
    """
    if not hasattr(client, "_mounts"):
        raise TypeError(f"client must be an AsyncClient or a Client of httpx, not {client!r}")
    RateLimitedTransport(limiter, **options)._put_around_each(client)
    return client


class RateLimitedTransport(_EitherTransport):  # type: ignore[misc]
    """What `limit` puts around each transport of a client. Use it to limit one mount alone.

    Args:
        transport: What sends the requests, from the same library as the client. Left out, they go
            as those of a default client do.
        trust_env: Whether that default uses the environment's proxies and certificates.
        limiter, options: As for `limit`.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        mounts = {"all://api.example": RateLimitedTransport(AsyncLimiter("10/second"))}
        client = httpx.AsyncClient(mounts=mounts)
    """

    _pacer_type = Pacer

    @takes_client_options
    def __init__(
        self,
        limiter: AnyLimiter | PerRequest[AnyLimiter | None],
        transport: Any = None,
        *,
        trust_env: bool = True,
        **options: Unpack[ClientOptions],
    ) -> None:
        if not (isinstance(limiter, AnyLimiter) or is_function(limiter)):
            raise TypeError(f"limiter must be an AsyncLimiter or a Limiter, not {limiter!r}")
        if not isinstance(trust_env, bool):
            raise TypeError(f"trust_env must be True or False, not {trust_env!r}")
        if transport is not None:
            _check_transport(transport, limiter)
        self._limiter, self._transport, self._trust_env = limiter, transport, trust_env
        self._pacer = cache(partial(self._pacer_type, limiter=limiter, given=options))
        self._pacer(BLOCKING if isinstance(limiter, Limiter) else ASYNC)
        self._default_client: Any = None
        self._making_default = threading.Lock()  # Threads may share a sync client.

    async def handle_async_request(self, request: Any) -> Any:
        """Send `request` in its turn. An `AsyncClient` calls this.

        Raises:
            RateLimitExceeded: Its turn is further off than `max_wait`, or a pause than `max_pause`.
        """
        pacer = self._pacer_for(blocking=False)
        return await pacer.send(AsyncRequest(request, self._inner(request, "AsyncClient")))

    def handle_request(self, request: Any) -> Any:
        """Send `request` in its turn, as `handle_async_request` does. A `Client` calls this."""
        pacer = self._pacer_for(blocking=True)
        return run_blocking(pacer.send(BlockingRequest(request, self._inner(request, "Client"))))

    async def aclose(self) -> None:
        """Close the inner transport. The limiter's backend stays open."""
        if inner := self._transport or self._default_client:
            await inner.aclose()

    def close(self) -> None:
        """Close the inner transport of a sync client. The limiter's backend stays open."""
        if inner := self._transport or self._default_client:
            inner.close()

    async def __aenter__(self) -> Self:
        self._pacer_for(blocking=False)
        if self._transport is not None:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if inner := self._transport or self._default_client:
            await inner.__aexit__(*exc_info)

    def __enter__(self) -> Self:
        self._pacer_for(blocking=True)
        if self._transport is not None:
            self._transport.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if inner := self._transport or self._default_client:
            inner.__exit__(*exc_info)

    def _put_around_each(self, client: Any) -> None:
        """Put a copy of this around each transport of a client."""
        self._pacer_for(blocking=not hasattr(client, "aclose"))

        def limited(transport: Any) -> object:
            (wrapper := copy.copy(self))._transport = transport
            return wrapper

        client._transport = limited(client._transport)
        client._mounts = {url: each and limited(each) for url, each in client._mounts.items()}

    def _pacer_for(self, *, blocking: bool) -> Pacer:
        if blocking and isinstance(self._limiter, AsyncLimiter):
            raise TypeError("a sync Client needs a blocking Limiter, not an AsyncLimiter")
        if not blocking and isinstance(self._limiter, Limiter):
            raise TypeError("an AsyncClient needs an AsyncLimiter, not a blocking Limiter")
        return self._pacer(BLOCKING if blocking else ASYNC)

    def _inner(self, request: Any, kind_of_client: str) -> Any:
        """Only a client reads the environment's proxies, so a default one picks the transport."""
        if self._transport is not None:
            return self._transport
        with self._making_default:
            if self._default_client is None or self._default_client.is_closed:
                make = getattr(library_of(request), kind_of_client)
                self._default_client = make(trust_env=self._trust_env)
            return self._default_client._transport_for_url(request.url)


def _check_transport(transport: object, limiter: object) -> None:
    is_sync, is_async = (hasattr(transport, f"handle_{kind}request") for kind in ("", "async_"))
    if isinstance(limiter, Limiter) and not is_sync:
        raise TypeError(f"transport must be a sync transport for a Limiter, not {transport!r}")
    if not (is_async or (is_sync and not isinstance(limiter, AsyncLimiter))):
        raise TypeError(
            f"transport must be an async transport for an AsyncLimiter, not {transport!r}"
        )
