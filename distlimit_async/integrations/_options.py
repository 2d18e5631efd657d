"""The types that the web integrations share, and the options that may be functions."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from datetime import timedelta
from typing import Any, TypeVar
from uuid import UUID

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

Identity = str | bytes | int | UUID
Key = Identity | Mapping[str, Identity]
Cost = int | Mapping[str, int]
Duration = float | timedelta

T = TypeVar("T")
PerRequest = Callable[[Any], T | Awaitable[T]]


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, which may be plain or async."""
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def as_key(value: Any) -> Any:
    """Make text of a raw header or an id. The limiter refuses whatever else is not a key."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, Mapping):
        return {name: as_key(each) for name, each in value.items()}
    return value


def check_limiter(limiter: object) -> None:
    if limiter is not None and not callable(limiter):  # A limiter is callable: it decorates.
        raise TypeError(
            f"limiter must be an AsyncLimiter or a function that returns one, not {limiter!r}"
        )


def exempt_paths(exempt: str | Iterable[str]) -> frozenset[str]:
    paths = frozenset([exempt] if isinstance(exempt, str) else exempt)
    for path in paths:
        if not path.startswith("/") or "*" in path or "{" in path:
            raise ValueError(
                f"exempt takes exact paths such as '/health', not {path!r}; "
                "for a pattern, make limiter a function that returns None"
            )
    return paths
