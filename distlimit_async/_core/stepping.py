"""Lets blocking code run the coroutines that async code awaits, so that no rule is written twice.

A coroutine needs an event loop only in order to suspend. If everything that it awaits blocks
instead, it runs to its end in one step, on the caller's own thread.
"""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def run_blocking(coroutine: Awaitable[T]) -> T:
    """Run, on this thread, a coroutine that blocks wherever another would suspend."""
    steps = coroutine.__await__()
    try:
        steps.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    steps.close()
    raise RuntimeError(f"{coroutine!r} needs an event loop, but was run by blocking code")


def blocking(
    verb: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking twin of an async method, with its signature and docstring."""

    @functools.wraps(verb)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(verb(self, *args, **kwargs))

    return method
