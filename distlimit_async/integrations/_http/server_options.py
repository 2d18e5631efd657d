"""The options of every server's integration, declared once."""

import inspect
import re
from collections.abc import Callable, Mapping
from http import HTTPMethod
from typing import Any, TypedDict

from distlimit_async import AdaptiveCost
from distlimit_async.integrations._http.denial import Denial
from distlimit_async.integrations._http.options import (
    Cost,
    Function,
    Identity,
    Names,
    PerRequest,
    check_names,
    listed,
    spelled_out,
)
from distlimit_async.integrations._http.runners import Runner
from distlimit_async.units import Duration

RequestKey = Identity | Mapping[str, Identity | None] | None


class Options(TypedDict, total=False):
    """`asgi.RateLimitMiddleware` says what each means. FastAPI's functions are dependencies."""

    key: RequestKey | PerRequest[RequestKey]
    cost: Cost | AdaptiveCost | PerRequest[Cost | AdaptiveCost]
    priority: int | PerRequest[int]
    tenant: Identity | PerRequest[Identity | None] | None
    weight: float | PerRequest[float]
    methods: Names | None
    exempt: Names
    charge_if: Callable[[Any], object] | None
    max_wait: Duration
    trusted_proxies: Names
    proxy_header: str
    headers: bool
    legacy_headers: bool
    on_denied: Callable[[Any, Denial], Any] | None


DEFAULTS: Options = {
    "key": None,
    "cost": 1,
    "priority": 0,
    "tenant": None,
    "weight": 1,
    "methods": None,
    "exempt": (),
    "charge_if": None,
    "max_wait": 0,
    "trusted_proxies": (),
    "proxy_header": "X-Forwarded-For",
    "headers": True,
    "legacy_headers": False,
    "on_denied": None,
}
ONLY_FOR_HTTP = "headers", "legacy_headers", "on_denied"

_WEBDAV = "COPY", "LOCK", "MKCOL", "MOVE", "PROPFIND", "PROPPATCH", "REPORT", "SEARCH", "UNLOCK"
# These are how django-ratelimit's `key` names a part of the request.
_NAMES_A_PART = re.compile(r"(ip|user|user_or_ip)$|(header|get|post):", re.IGNORECASE)
_METHODS = {*HTTPMethod.__members__, "QUERY", "PURGE", *_WEBDAV}


def takes_options(*without: str) -> Callable[[Function], Function]:
    return spelled_out({name: value for name, value in DEFAULTS.items() if name not in without})


def with_defaults(given: Mapping[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
    check_names(given, [name for name in DEFAULTS if name not in without])
    for name in "headers", "legacy_headers":
        if given.get(name) not in (None, True, False):
            raise TypeError(f"{name} must be True or False, not {given[name]!r}")
    if isinstance(key := given.get("key"), str) and _NAMES_A_PART.match(key):
        raise ValueError(
            f"key={key!r} would be one key for all clients; leave it out to know each by its "
            "address, or pass a function of the request"
        )
    return {**DEFAULTS, **given}


def http_methods(methods: Names) -> frozenset[str]:
    """GET brings HEAD along, for which frameworks run the same view."""
    names = {name.upper() for name in listed("methods", methods)}
    if not names or not names <= _METHODS:
        raise ValueError(f"methods takes HTTP methods such as 'POST' or 'GET', not {methods!r}")
    return frozenset(names | {"HEAD"} if "GET" in names else names)


def check_function(runner: Runner, name: str, function: object, *parameters: str) -> None:
    """Refuse an option that is neither None nor a function of these parameters."""
    if function is None:
        return
    rule = f"{name} must be a function of ({', '.join(parameters)}), not {function!r}"
    if not callable(function):
        raise TypeError(rule)
    runner.check_function(name, function)
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise TypeError(rule) from None
    except ValueError:
        pass  # It is a built-in function, which does not tell.
