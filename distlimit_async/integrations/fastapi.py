"""Rate limiting for single FastAPI routes, and the 429 in OpenAPI."""

import inspect
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Response, params, routing
from fastapi.dependencies.models import Dependant
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from distlimit_async import AdaptiveCost, AsyncLimiter, Permit
from distlimit_async.integrations._address import Proxies
from distlimit_async.integrations._endpoints import Endpoints
from distlimit_async.integrations._exchange import (
    QUOTA_EXCEEDED,
    REFUSALS,
    Denial,
    Exchange,
    denial_for,
)
from distlimit_async.integrations._options import (
    App,
    Cost,
    Key,
    Scope,
    as_key,
    as_limiter,
    check_constants,
    exempt_paths,
    is_function,
)
from distlimit_async.integrations.asgi import RateLimitMiddleware
from distlimit_async.units import Duration, microseconds

__all__ = ["RateLimit", "install"]

Dependency = Callable[..., Any] | params.Depends


class RateLimit:
    """A dependency that charges the request: `dependencies=[Depends(RateLimit(limiter))]`.

    `limiter`, `key` and `cost` may be dependencies themselves, such as one that gives the
    current user's id. Its value is the `Permit`, or None for a request that was not charged.
    The arguments mean what they do for `RateLimitMiddleware`.
    """

    def __init__(
        self,
        limiter: AsyncLimiter | Dependency | None,
        *,
        key: Key | Dependency | None = None,
        cost: Cost | AdaptiveCost | Dependency = 1,
        max_wait: Duration = 0,
        trusted_proxies: str | Collection[str] = (),
        proxy_header: str = "X-Forwarded-For",
    ) -> None:
        microseconds("max_wait", max_wait)
        self._max_wait = max_wait
        self._proxies = Proxies(trusted_proxies, proxy_header) or None
        self._endpoints = Endpoints()
        self._options: dict[str, Any] = {"limiter": limiter, "key": key, "cost": cost}
        needs = {name: _as_depends(name, option) for name, option in self._options.items()}
        check_constants(
            None if needs["limiter"] else limiter,
            None if needs["key"] else key,
            1 if needs["cost"] else cost,
        )
        if isinstance(cost, AdaptiveCost) or needs["cost"]:
            needs["stopwatch"] = Depends(_stopwatch, scope="function", use_cache=False)

        # FastAPI reads the signature to learn what to solve first.
        parameter = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        self.__signature__ = inspect.Signature(
            [
                parameter("connection", annotation=HTTPConnection),
                parameter("response", annotation=Response),
                *(parameter(name, default=need) for name, need in needs.items() if need),
            ]
        )

    async def __call__(
        self, *, connection: HTTPConnection, response: Response, **solved: Any
    ) -> Permit | None:
        options = self._options | solved
        limiter, key, cost = as_limiter(options["limiter"]), options["key"], options["cost"]
        if limiter is None:
            return None
        scope = connection.scope
        exchange = Exchange.of(scope)
        if key is None:
            key = (self._proxies or exchange).client(scope)
        adaptive = cost if isinstance(cost, AdaptiveCost) else None
        if adaptive is not None:
            endpoint = adaptive.endpoint or self._endpoints.learn(scope)
            cost = adaptive.cost(endpoint, limiter)
        try:
            permit = await limiter.acquire(as_key(key), cost=cost, max_wait=self._max_wait)
        except REFUSALS as error:
            # Enrol the handler here, so that the reply is right in any app, with no set-up.
            handlers, _ = scope["starlette.exception_handlers"]
            handlers[_Refused] = _reply
            raise _Refused(denial_for(error)) from error
        exchange.admitted(limiter, permit)
        response.raw_headers[:] = exchange.stamp(response.raw_headers)
        if adaptive is not None and scope["type"] == "http":
            solved["stopwatch"].append(partial(adaptive.record_since, endpoint, adaptive.clock()))
        return permit


def install(app: FastAPI, limiter: Any = None, **options: Any) -> None:
    """Add `RateLimitMiddleware(limiter, **options)`, and the 429 of limited routes to OpenAPI.

    With no `limiter`, only the routes that have a `RateLimit` are charged. Their headers then
    reach every kind of reply, and a `RateLimitExceeded` from any handler becomes a 429.
    """
    RateLimitMiddleware(app, limiter, **options)  # Starlette would show a mistake only later.
    app.add_middleware(RateLimitMiddleware, limiter=limiter, **options)
    exempt = exempt_paths(options.get("exempt", ()))
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        # Newer versions of FastAPI keep included routers nested, and flatten them on request.
        routes: Iterable[Any] = getattr(routing, "iter_route_contexts", iter)(app.routes)
        for route in routes:
            if not (hasattr(route, "response_model") and route.include_in_schema):
                continue
            if (limiter is not None and route.path not in exempt) or _limited(route.dependant):
                operations = schema["paths"].get(route.path_format, {})
                for method in operations.keys() & map(str.lower, route.methods):
                    operations[method]["responses"].setdefault("429", _too_many_requests())
        return schema

    app.openapi = openapi  # type: ignore[method-assign]


class _Refused(HTTPException):
    def __init__(self, denial: Denial) -> None:
        retry = {"Retry-After": str(denial.retry_after)} if denial.retry_after else None
        super().__init__(denial.status, denial.problem["detail"], retry)
        self.denial = denial


async def _reply(connection: HTTPConnection, error: _Refused) -> App:
    return partial(Exchange.of(connection.scope).refuse, error.denial)


def _as_depends(what: str, option: Any) -> params.Depends | None:
    if isinstance(option, params.Depends):
        return option
    if not is_function(option):
        return None
    # With `lambda request: ...`, FastAPI would let the client choose its key with ?request=.
    for name, parameter in inspect.signature(option).parameters.items():
        if parameter.default is parameter.empty and parameter.annotation in (
            parameter.empty,
            Scope,
        ):
            raise TypeError(
                f"{what} is a FastAPI dependency, so the client would supply its parameter "
                f"{name!r}; to be given the request, annotate it as `{name}: Request`"
            )
    return params.Depends(option)


async def _stopwatch() -> AsyncIterator[list[Callable[[], None]]]:
    """Runs what is put in the list when the handler returns, and not if it raises."""
    on_return: list[Callable[[], None]] = []
    yield on_return
    for stop in on_return:
        stop()


def _limited(dependant: Dependant) -> bool:
    return isinstance(dependant.call, RateLimit) or any(map(_limited, dependant.dependencies))


def _too_many_requests() -> dict[str, Any]:
    text, number = {"type": "string"}, {"type": "integer"}
    problem = {
        "type": {**text, "examples": [QUOTA_EXCEEDED]},
        "title": text,
        "status": number,
        "detail": text,
        "violated-policies": {"type": "array", "items": text},
    }
    return {
        "description": "Too Many Requests",
        "headers": {
            "Retry-After": {"description": "Seconds until the request fits", "schema": number},
            "RateLimit": {"description": "What is left of each limit", "schema": text},
            "RateLimit-Policy": {"description": "The limits", "schema": text},
        },
        "content": {
            "application/problem+json": {"schema": {"type": "object", "properties": problem}}
        },
    }
