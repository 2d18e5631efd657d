"""The options that the web integrations share, and what they become for one request."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar
from uuid import UUID

from distlimit_async import AdaptiveCost, AnyOf
from distlimit_async._engine.terms import checked_priority, checked_weight
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.units import Duration, microseconds, whole

Identity = str | bytes | int | UUID
Key = Identity | Mapping[str, Identity]
Cost = int | Mapping[str, int]
Names = str | Collection[str]  # a list, or one comma-separated string

OF_A_CALL = "key", "cost", "priority", "tenant", "weight"  # Each may be a function of the request.

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
PerRequest = Callable[[Any], T | Awaitable[T]]
PerBlockingRequest = Callable[[Any], T]


def spelled_out(defaults: Mapping[str, object]) -> Callable[[Function], Function]:
    """Spell a function's `**options` out in its signature, for `help` and other tools."""

    def spell_out(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return spell_out


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"there is no option {name!r} here; there are {', '.join(known)}")


class AcquireOptions:
    """The arguments of `acquire`. All but `max_wait` may be functions of the request.

    Every integration, serving or calling, gets its arguments from here.
    """

    def __init__(self, runner: Runner, *, max_wait: Duration | None, **options: object) -> None:
        self._constants: dict[str, Any] = {"max_wait": max_wait}
        self._functions: dict[str, Callable[[Any], Any]] = {}
        for name, option in options.items():
            if callable(option) and is_function(option):
                runner.check_function(name, option)
                self._functions[name] = option
            else:
                self._constants[name] = option

        # Refuse at start-up what would fail every request.
        for name, check in _CHECKS.items():
            if name in self._constants:
                check(self._constants[name])

    async def for_request(
        self, runner: Runner, request: object, default_key: Callable[[], str]
    ) -> dict[str, Any]:
        """The keyword arguments for this request, which is the library's own object."""
        arguments = self._constants.copy()
        for name, function in self._functions.items():
            arguments[name] = await runner.call(function, request)
        arguments["key"] = _as_key(arguments["key"], default_key)
        arguments["tenant"] = _as_tenant(arguments["tenant"])
        return arguments


def is_function(option: object) -> bool:
    """Whether it is a function of the request. A limiter is callable too, as a decorator."""
    return callable(option) and not isinstance(option, AnyLimiter)


def _as_key(value: object, default: Callable[[], str]) -> str | dict[str, str]:
    """A key as the limiter takes it: raw headers and ids become text, and None the default."""
    if not isinstance(value, str) and isinstance(value, Mapping):
        return {name: default() if each is None else _text(each) for name, each in value.items()}
    return default() if value is None else _text(value)


def _as_tenant(value: object) -> str | None:
    return None if value is None else _text(value, "tenant")


def _check_cost(cost: object) -> None:
    if not isinstance(cost, AdaptiveCost):
        for amount in cost.values() if isinstance(cost, Mapping) else [cost]:
            whole("cost", amount, 0)


_CHECKS: dict[str, Callable[[Any], object]] = {
    "key": lambda key: _as_key(key, str),
    "cost": _check_cost,
    "priority": checked_priority,
    "tenant": _as_tenant,
    "weight": checked_weight,
    "max_wait": lambda seconds: seconds is None or microseconds("max_wait", seconds),
}


def _text(value: object, what: str = "key") -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, AnyOf):
        raise TypeError(
            f"{what} cannot be an AnyOf here, as a request has its address already; acquire the "
            "AnyOf, and then call the client that its permit's key names"
        )
    # Its type only: the value may be a user's record, or hold a token.
    raise TypeError(f"{what} must be text, bytes, an int or a UUID, not a {type(value).__name__}")


def listed(what: str, value: object) -> list[str]:
    """The entries of a list, or of one comma-separated string."""
    if isinstance(value, bytes) or not isinstance(value, Collection):
        raise TypeError(f"{what} must be a list or a comma-separated string, not {value!r}")
    entries = value.split(",") if isinstance(value, str) else value
    return [text for entry in entries if (text := str(entry).strip())]


def exempt_paths(exempt: Names) -> frozenset[str]:
    paths = frozenset(listed("exempt", exempt))
    for path in paths:
        if not path.startswith("/") or "*" in path or "{" in path:
            raise ValueError(
                f"exempt takes exact paths such as '/health', not {path!r}; "
                "for a pattern, make limiter a function that returns None"
            )
    return paths
