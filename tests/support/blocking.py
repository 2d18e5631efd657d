"""A `Limiter` dressed as an `AsyncLimiter`, so that one behaviour suite runs through both."""

import asyncio
import copy
import functools
import inspect

from distlimit_async import AsyncLimiter, BlockingPermit, Limiter, Permit
from distlimit_async._core.stepping import run_blocking
from distlimit_async.backends.background import in_thread


class Awaited:
    """Makes awaitable whatever is async on `twin`, and passes the rest through."""

    def __init__(self, inner, twin):
        vars(self).update(_inner=inner, _twin=twin)

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        if name == "scan":
            return lambda: _as_async(value())
        if not inspect.iscoroutinefunction(getattr(self._twin, name, None)):
            return (lambda *a, **k: awaited(value(*a, **k))) if inspect.ismethod(value) else value

        async def verb(*args, **kwargs):
            if name == "acquire":  # It may wait for something that the test has yet to do.
                return awaited(await asyncio.to_thread(value, *args, **kwargs))
            return awaited(value(*args, **kwargs))

        return verb

    def __setattr__(self, name, value):
        setattr(self._inner, name, value)

    def __bool__(self):
        return bool(self._inner)

    def __eq__(self, other):
        return self._inner == getattr(other, "_inner", other)

    def __hash__(self):
        return hash(self._inner)

    def __copy__(self):
        return awaited(copy.copy(self._inner))

    def __reduce__(self):
        return awaited, (self._inner,)

    def __repr__(self):
        return repr(self._inner)

    def __call__(self, function):
        """Decorate an `async def` that never suspends, by way of a plain function."""
        throttled = self._inner(lambda *args, **kwargs: run_blocking(function(*args, **kwargs)))

        @functools.wraps(function)
        async def call(*args, **kwargs):
            return throttled(*args, **kwargs)

        return call

    async def __aenter__(self):
        return awaited(self._inner.__enter__())

    async def __aexit__(self, *exc_info):
        return self._inner.__exit__(*exc_info)


class Threaded(Awaited):
    """Makes each call on a thread of its own, so that calls overlap and the test's loop runs on."""

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        if not inspect.iscoroutinefunction(getattr(self._twin, name, None)):
            return (lambda *a, **k: threaded(value(*a, **k))) if inspect.ismethod(value) else value

        async def verb(*args, **kwargs):
            return threaded(await in_thread(functools.partial(value, *args, **kwargs)))

        return verb


async def _as_async(items):
    for item in items:
        yield item


def threaded(value):
    wrapped = awaited(value)
    return Threaded(value, wrapped._twin) if isinstance(wrapped, Awaited) else value


def awaited(value):
    if isinstance(value, Limiter):
        return Awaited(value, AsyncLimiter)
    if isinstance(value, BlockingPermit):
        return Awaited(value, Permit)
    return Awaited(value, None) if hasattr(value, "__enter__") else value
