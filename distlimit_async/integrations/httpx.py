"""A transport for httpx and httpx2 that keeps within somebody else's rate limit."""

import importlib
import logging
import math
from datetime import timedelta
from types import ModuleType
from typing import Any, Self

import anyio

from .. import AsyncLimiter, BackendUnavailable
from ._options import Cost, Duration, Key, PerRequest, as_key, call
from ._pauses import LIMITED, requested_pause

__all__ = ["RateLimitedTransport"]

logger = logging.getLogger("distlimit_async")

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
        if not isinstance(retries, int) or retries < 0:
            raise ValueError(f"retries must be a whole number from 0 up, not {retries!r}")
        longest = max_pause.total_seconds() if isinstance(max_pause, timedelta) else max_pause
        if not 0 <= longest < math.inf:
            raise ValueError(f"max_pause must be a finite time from 0 up, not {max_pause!r}")
        self._limiter = limiter
        self._transport = transport
        self._key = key
        self._cost = cost
        self._max_wait = max_wait
        self._max_pause = longest
        self._retries = retries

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
                pause = min(2**attempt, self._max_pause)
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
            logger.warning("could not pause %r for %g s: %s", key, capped, error)
            return False
        except BaseException:
            with anyio.CancelScope(shield=True):
                await response.aclose()
            raise
        return seconds <= self._max_pause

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
