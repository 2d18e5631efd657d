"""`acquire` as an async context manager and as a decorator."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar

from distlimit_async.permit import Permit
from distlimit_async.policy import Cost, Key
from distlimit_async.units import Duration

P = ParamSpec("P")
R = TypeVar("R")


class Acquirer(Protocol):
    async def acquire(self, key: Key, *, cost: Cost, max_wait: Duration | None) -> Permit: ...


class Throttle:
    """A call to `acquire`, made on entering a block or a decorated function.

    It holds no state, so one can be reused and shared between tasks. Leaving never refunds.
    """

    __slots__ = ("_cost", "_key", "_limiter", "_max_wait")

    def __init__(
        self,
        limiter: Acquirer,
        key: Key | Callable[..., Key],
        cost: Cost | Callable[..., Cost],
        max_wait: Duration | None,
    ) -> None:
        self._limiter = limiter
        self._key = key
        self._cost = cost
        self._max_wait = max_wait

    def __aenter__(self) -> Awaitable[Permit]:
        key, cost = self._key, self._cost
        if callable(key) or callable(cost):
            raise TypeError(
                "key and cost may be functions only when throttle decorates one; "
                f"`async with` has no arguments for {key if callable(key) else cost!r}"
            )
        return self._limiter.acquire(key, cost=cost, max_wait=self._max_wait)

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        return None

    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]]
    ) -> Callable[P, Coroutine[Any, Any, R]]:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"only an `async def` function can be throttled, not {function!r}")
        limiter, key, cost, max_wait = self._limiter, self._key, self._cost, self._max_wait

        @functools.wraps(function)
        async def throttled(*args: P.args, **kwargs: P.kwargs) -> R:
            await limiter.acquire(
                key(*args, **kwargs) if callable(key) else key,
                cost=cost(*args, **kwargs) if callable(cost) else cost,
                max_wait=max_wait,
            )
            result: R = await function(*args, **kwargs)
            return result

        return throttled
