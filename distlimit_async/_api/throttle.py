"""`acquire` as a context manager and as a decorator, for async and for blocking code."""

import functools
import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, NoReturn, ParamSpec, Protocol, TypeVar, cast

from distlimit_async._api.adaptive import AdaptiveCost, HasLimits
from distlimit_async._api.context import AsyncContext, BlockingContext
from distlimit_async._api.generators import held, held_async
from distlimit_async._engine.blocking import BlockingPermit
from distlimit_async._engine.choices import AnyOf
from distlimit_async._engine.nesting import Form, asking_for
from distlimit_async._engine.permit import Permit, holds_slots
from distlimit_async._engine.terms import check_terms
from distlimit_async._engine.tier import Tier
from distlimit_async.calls import Cost, Key
from distlimit_async.units import Duration

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])
Async = TypeVar("Async", bound=Awaitable[Any] | AsyncIterable[Any])  # what an `async def` returns
Acquired = TypeVar("Acquired", covariant=True)  # a permit for blocking code, else its awaitable


class Acquirer(HasLimits, Protocol[Acquired]):
    _tier: Tier

    def acquire(
        self,
        key: Key | AnyOf,
        *,
        cost: Cost,
        max_wait: Duration | None,
        priority: int,
        tenant: str | None,
        weight: float,
    ) -> Acquired: ...

    def _for_a(self, form: Form, acquire: Function) -> Function: ...


class _Throttle(Generic[Acquired]):
    """The arguments of a call to `acquire`, some of which may be functions.

    If the cost is an `AdaptiveCost`, that is told the time of each call that succeeds.
    """

    def __init__(
        self,
        limiter: Acquirer[Acquired],
        key: Key | AnyOf | Callable[..., Key | AnyOf],
        cost: Cost | Callable[..., Cost] | AdaptiveCost,
        max_wait: Duration | None,
        priority: int | Callable[..., int],
        tenant: str | Callable[..., str | None] | None,
        weight: float | Callable[..., float],
    ) -> None:
        # These are checked now, so that a decorator's mistake shows on import.
        if type(key) is not str and inspect.iscoroutinefunction(key):
            raise TypeError(
                f"key must be a str or a plain function, not the `async def` {key!r}; "
                "to decorate that, write @limiter.throttle() with its parentheses"
            )
        check_terms(max_wait, priority, tenant, weight)
        self._limiter, self._key, self._cost = limiter, key, cost
        self._max_wait, self._priority = max_wait, priority
        self._tenant, self._weight = tenant, weight
        self._adaptive = cost if isinstance(cost, AdaptiveCost) else None

    def _acquire_on_entry(self) -> Acquired:
        return self._acquire(_refuse_function, "", Form.STATEMENT)

    def _acquire(
        self, value_of: Callable[[Callable[..., Any]], Any], endpoint: str, form: Form = Form.BODY
    ) -> Acquired:
        """`value_of` is given each argument that is a function."""
        key, cost, priority = self._key, self._cost, self._priority
        tenant, weight = self._tenant, self._weight
        if isinstance(cost, AdaptiveCost):
            cost = cost.cost(cost.endpoint or endpoint, self._limiter)
        key = value_of(key) if callable(key) else key
        cost = value_of(cost) if callable(cost) else cost
        priority = value_of(priority) if callable(priority) else priority
        tenant = value_of(tenant) if callable(tenant) else tenant
        weight = value_of(weight) if callable(weight) else weight
        limiter, max_wait = self._limiter, self._max_wait
        try:
            acquire = limiter.acquire
            if limiter._tier.policy.slot_limits:
                acquire = limiter._for_a(form, acquire)
            return acquire(
                key, cost=cost, max_wait=max_wait, priority=priority, tenant=tenant, weight=weight
            )
        except BaseException:
            asking_for.set(Form.PERMIT)
            raise

    def _for_generator(self, endpoint: str, args: Any, kwargs: Any) -> Acquired:
        return self._acquire(lambda given: given(*args, **kwargs), endpoint, Form.GENERATOR)

    def _timing(self, endpoint: str) -> AbstractContextManager[None]:
        return nullcontext() if self._adaptive is None else _timing(self._adaptive, endpoint)


class Throttle(_Throttle[Awaitable[Permit]], AsyncContext):
    """A call to `acquire`, made on entering a `with` statement or a decorated function.

    One can be reused, and shared between tasks. Leaving releases slots, and never refunds a rate.
    """

    def __call__(self, function: Callable[P, Async]) -> Callable[P, Async]:
        return cast("Callable[P, Async]", functools.wraps(function)(self._around(function)))

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        endpoint = _endpoint_of(function)
        if inspect.isasyncgenfunction(function):
            acquire = functools.partial(self._for_generator, endpoint)
            return held_async(acquire, function, lambda: self._timing(endpoint))
        if not inspect.iscoroutinefunction(function):
            raise TypeError(
                f"only an `async def` function can be throttled by an AsyncLimiter, not "
                f"{function!r}; for a plain function or generator, use a Limiter"
            )

        async def throttled(*args: Any, **kwargs: Any) -> Any:
            permit = await self._acquire(lambda given: given(*args, **kwargs), endpoint)
            try:
                if self._adaptive is None:
                    return await function(*args, **kwargs)
                with _timing(self._adaptive, endpoint):
                    return await function(*args, **kwargs)
            finally:
                if holds_slots(permit):
                    await permit.release()

        return throttled


class BlockingThrottle(_Throttle[BlockingPermit], BlockingContext):
    """The same for a `Limiter`. One can be shared between threads."""

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if not callable(function):
            raise TypeError(
                f"only a function can be throttled, not {function!r}; "
                "as a decorator, write @limiter.throttle() with its parentheses"
            )
        bodies = function, type(function).__call__
        for body in bodies:
            if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
                raise TypeError(
                    f"a Limiter would block the event loop of the `async def` {function!r}; "
                    "use an AsyncLimiter"
                )
        endpoint = _endpoint_of(function)

        @functools.wraps(function)
        def generator(*args: P.args, **kwargs: P.kwargs) -> Generator[Any, Any, Any]:
            inner: Any = function(*args, **kwargs)
            permit = self._for_generator(endpoint, args, kwargs)
            return (yield from held(permit, inner, self._timing(endpoint)))

        if any(map(inspect.isgeneratorfunction, bodies)):
            return cast("Callable[P, R]", generator)

        @functools.wraps(function)
        def throttled(*args: P.args, **kwargs: P.kwargs) -> R:
            permit = self._acquire(lambda given: given(*args, **kwargs), endpoint)
            try:  # Unlike a `finally`, this covers an interrupt that comes as the release begins.
                if self._adaptive is None:
                    result = function(*args, **kwargs)
                else:
                    with _timing(self._adaptive, endpoint):
                        result = function(*args, **kwargs)
                permit.release()
            except BaseException:
                permit.release()
                raise
            return result

        return throttled


@contextmanager
def _timing(adaptive: AdaptiveCost, endpoint: str) -> Iterator[None]:
    began = adaptive.clock()
    yield
    adaptive.record_since(adaptive.endpoint or endpoint, began)


def _endpoint_of(function: Callable[..., object]) -> str:
    name = getattr(function, "__qualname__", repr(function))  # a partial has no name
    return f"{getattr(function, '__module__', None)}.{name}"


def _refuse_function(function: object) -> NoReturn:
    raise TypeError(
        "key and cost may be functions only when throttle decorates one, and so may priority, "
        f"tenant and weight; a `with` statement has no arguments for {function!r}"
    )
