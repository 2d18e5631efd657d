"""The types that the web integrations share, and the reading of their options."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping, MutableMapping
from typing import Any, TypeVar
from uuid import UUID

from distlimit_async import AdaptiveCost, AsyncLimiter
from distlimit_async.units import whole

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

Identity = str | bytes | int | UUID
Key = Identity | Mapping[str, Identity]
Cost = int | Mapping[str, int]

T = TypeVar("T")
PerRequest = Callable[[Any], T | Awaitable[T]]


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, which may be plain or async."""
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


def as_key(value: object) -> str | dict[str, str]:
    """A key as the limiter takes it: raw headers and ids become text."""
    if not isinstance(value, str) and isinstance(value, Mapping):
        return {name: _text(each) for name, each in value.items()}
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value)
    # Its type only: the value may be a user's record, or hold a token.
    raise TypeError(f"key must be text, bytes, an int or a UUID, not a {type(value).__name__}")


def as_limiter(value: object) -> AsyncLimiter | None:
    if value is not None and not isinstance(value, AsyncLimiter):
        raise TypeError(f"limiter must be an AsyncLimiter or None, not {value!r}")
    return value


def is_function(option: object) -> bool:
    return callable(option) and not isinstance(option, AsyncLimiter)  # A limiter decorates.


def check_constants(limiter: object, key: object, cost: object) -> None:
    """Refuse at start-up what would fail every request."""
    if not is_function(limiter):
        as_limiter(limiter)
    if key is not None and not is_function(key):
        as_key(key)
    if not is_function(cost) and not isinstance(cost, AdaptiveCost):
        for amount in cost.values() if isinstance(cost, Mapping) else [cost]:
            whole("cost", amount, 0)


def listed(what: str, value: object) -> list[str]:
    """The entries of a list, or of one comma-separated string."""
    if isinstance(value, bytes) or not isinstance(value, Collection):
        raise TypeError(f"{what} must be a list or a comma-separated string, not {value!r}")
    entries = value.split(",") if isinstance(value, str) else value
    return [text for entry in entries if (text := str(entry).strip())]


def exempt_paths(exempt: str | Collection[str]) -> frozenset[str]:
    paths = frozenset(listed("exempt", exempt))
    for path in paths:
        if not path.startswith("/") or "*" in path or "{" in path:
            raise ValueError(
                f"exempt takes exact paths such as '/health', not {path!r}; "
                "for a pattern, make limiter a function that returns None"
            )
    return paths
