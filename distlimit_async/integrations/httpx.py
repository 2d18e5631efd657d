"""A transport for httpx and httpx2 that keeps within somebody else's rate limit."""

import importlib
import logging
from types import ModuleType
from typing import Any, Self

import anyio

from distlimit_async import AdaptiveCost, AsyncLimiter, BackendUnavailable
from distlimit_async.integrations._options import (
    Cost,
    Key,
    PerRequest,
    as_key,
    call,
    check_constants,
)
from distlimit_async.integrations._pauses import LIMITED, requested_pause
from distlimit_async.units import FOREVER, SECOND, Duration, microseconds, whole

__all__ = ["RateLimitedTransport"]

_log = logging.getLogger("distlimit_async")

# The two libraries have separate base classes, and need neither. Type checkers accept this as both.
_EitherTransport: Any = object


class RateLimitedTransport(_EitherTransport):  # type: ignore[misc]
    """Makes each request wait for its turn, and pauses its key when the server says so.

    A pause is a `block` on the limiter, so it holds for every worker that shares the backend.
    The permit is left in `response.extensions["permit"]`.

    Args:
        transport: What sends the requests, from the same library as the client. Left out, that
            library's default.
        key: A key, or a plain or async function of the request. None is the request's host.
        cost: A cost, or such a function.
        max_wait: Seconds that a request may wait for its turn. None is the limiter's own.
        max_pause: The longest pause that a server can impose. 0 ignores its headers.
        retries: How often to send a request again that the server turned away as too early.
    """

    def __init__(
        self,
        limiter: AsyncLimiter,
        transport: Any = None,
        *,
        key: Key | PerRequest[Key | None] | None = None,
        cost: Cost | PerRequest[Cost] = 1,
        max_wait: Duration | None = None,
        max_pause: Duration = 300,
        retries: int = 0,
    ) -> None:
        if not isinstance(limiter, AsyncLimiter):
            raise TypeError(f"limiter must be an AsyncLimiter, not {limiter!r}")
        if transport is not None and not hasattr(transport, "handle_async_request"):
            raise TypeError(f"transport must be an async transport, not {transport!r}")
        if isinstance(cost, AdaptiveCost):
            raise TypeError("cost must be a number, a mapping or a function, not an AdaptiveCost")
        check_constants(limiter, key, cost)
        if max_wait is not None:
            microseconds("max_wait", max_wait)
        if (longest := microseconds("max_pause", max_pause)) == FOREVER:
            raise ValueError(f"max_pause must be a finite time, not {max_pause!r}")
        self._limiter = limiter
        self._transport = transport
        self._key = key
        self._cost = cost
        self._max_wait = max_wait
        self._max_pause = longest / SECOND
        self._retries = whole("retries", retries, 0)

    async def handle_async_request(self, request: Any) -> Any:
        library = _library_of(request)
        if self._transport is None:
            self._transport = library.AsyncHTTPTransport()
        key = await call(self._key, request) if callable(self._key) else self._key
        key = request.url.host if key is None else as_key(key)
        cost = await call(self._cost, request) if callable(self._cost) else self._cost
        # Only a body that is all in memory is sure to be the same the second time.
        retries = self._retries if isinstance(request.stream, library.ByteStream) else 0

        attempt = 0
        while True:
            permit = await self._limiter.acquire(key, cost=cost, max_wait=self._max_wait)
            response = await self._transport.handle_async_request(request)
            response.extensions["permit"] = permit
            pause = requested_pause(response.status_code, response.headers)
            may_retry = attempt < retries and response.status_code in LIMITED
            if may_retry and pause is None and response.status_code == 429:
                pause = 2**attempt
            paused = pause is not None and await self._pause(key, pause, response)
            if not (may_retry and paused):
                return response
            await response.aclose()
            attempt += 1

    async def _pause(self, key: Any, seconds: float, response: Any) -> bool:
        """Pause `key`, and say whether all of `seconds` will be waited out."""
        try:
            if capped := min(seconds, self._max_pause):
                await self._limiter.block(key, capped)
        except BackendUnavailable as error:  # The reply is here, and worth more than the pause.
            _log.warning("could not pause %r for %g s: %s", key, capped, error)
            return False
        except BaseException:
            with anyio.CancelScope(shield=True):
                await response.aclose()
            raise
        return seconds <= self._max_pause and not self._limiter.shadow  # A shadow never waits.

    async def aclose(self) -> None:
        """Close the inner transport. The limiter's backend stays open."""
        if self._transport is not None:
            await self._transport.aclose()

    async def __aenter__(self) -> Self:
        if self._transport is not None:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._transport is not None:
            await self._transport.__aexit__(*exc_info)


def _library_of(request: Any) -> ModuleType:
    return importlib.import_module(type(request.url).__module__.partition(".")[0])
