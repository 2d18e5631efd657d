"""Rate limiting for single FastAPI routes, and the 429 in OpenAPI."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

from distlimit_async import AsyncLimiter, Permit
from distlimit_async.integrations._asgi_request import (
    App,
    AsgiRequest,
    Receive,
    Scope,
    ScopeRequest,
    Send,
)
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.denial import (
    QUOTA_EXCEEDED,
    REFUSALS,
    REFUSALS_FROM_APP,
    Denial,
    denial_for,
)
from distlimit_async.integrations._http.options import (
    OF_A_CALL,
    exempt_paths,
    is_function,
)
from distlimit_async.integrations._http.runners import ASYNC
from distlimit_async.integrations._http.server import Guard
from distlimit_async.integrations._http.server_options import takes_options
from distlimit_async.integrations.asgi import RateLimitMiddleware

with needs_extra("fastapi"):
    from fastapi import FastAPI, Response, params, routing
    from fastapi.dependencies.models import Dependant
    from fastapi.exceptions import RequestValidationError
    from starlette.concurrency import run_in_threadpool
    from starlette.exceptions import HTTPException
    from starlette.requests import HTTPConnection

__all__ = ["RateLimit", "install"]

Dependency = Callable[..., Any] | params.Depends


class RateLimit:
    """A dependency that charges the request, and answers 429 over the limit.

    Its value is the `Permit`, or None for a request that was not charged. The arguments are those
    of `asgi.RateLimitMiddleware`, but a function for `limiter`, `key`, `cost`, `priority`, `tenant`
    or `weight` is a dependency itself, such as one that gives the current user's id.

    Raises:
        TypeError, ValueError: An option would fail every request, or is a function with an
            unannotated parameter, which FastAPI would let the client supply.

    Example:
        @app.post("/login", dependencies=[Depends(RateLimit(AsyncLimiter("5/minute")))])
        async def login(): ...
    """

    @takes_options()
    def __init__(self, limiter: AsyncLimiter | Dependency | None, **options: Any) -> None:
        given = {"limiter": limiter, **options}
        needs = {name: _as_depends(name, given.get(name)) for name in ("limiter", *OF_A_CALL)}
        # FastAPI calls the dependencies, so the guard only has to look up what they gave.
        given |= {name: itemgetter(name) for name, need in needs.items() if need}
        self._guard = Guard(ASYNC, given.pop("limiter"), given)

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
        request = _SolvedRequest(connection.scope, solved)
        try:
            charge = await self._guard.admit(request)
        except REFUSALS as error:
            request.deny(denial := denial_for(error))
            _register_handlers(connection.scope, denial.status)
            raise _Refused(denial) from error
        response.raw_headers[:] = request.with_our_headers(response.raw_headers)
        if charge is None:
            return None
        # FastAPI closes one of these stacks after the handler, and the other after the response.
        # To declare a dependency on them instead would take several times as long.
        connection.scope["fastapi_function_astack"].push_async_exit(request.handled)
        if charge.hold:
            connection.scope["fastapi_inner_astack"].push_async_callback(charge.hold.release, ASYNC)
        return charge.permit


def install(app: FastAPI, limiter: Any = None, **options: Any) -> None:
    """Add the rate-limiting middleware to an app, and the 429 of its limited routes to OpenAPI.

    Args:
        app: The application, before it has started.
        limiter: Charges every request. With None, only the routes that have a `RateLimit` are
            charged. Their headers then reach every kind of reply, and a `RateLimitExceeded` from
            any handler becomes a 429.
        options: The other keywords of `asgi.RateLimitMiddleware`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as a blocking `Limiter`.

    Example:
        install(app, AsyncLimiter("100/minute"), exempt=["/health"])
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


class _SolvedRequest(ScopeRequest):
    """A request whose options are read from the values of its dependencies."""

    routed = True

    def __init__(self, scope: Scope, solved: dict[str, Any]) -> None:
        super().__init__(scope)
        self.native = solved

    async def handled(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """The handler has returned or raised. What this cannot tell is left to a middleware."""
        if isinstance(error, REFUSALS_FROM_APP):
            self.deny(denial := denial_for(error))
            await self.conclude(Response(status_code=denial.status))
        elif isinstance(error, HTTPException):
            await self.conclude(Response(status_code=error.status_code, headers=error.headers))
        elif isinstance(error, RequestValidationError):
            await self.conclude(Response(status_code=422))
        elif error is None and (response := _response_in_hand()) is not None:
            if self.stopwatch is not None:
                self.stopwatch.stop(response.status_code)
            await self.conclude(response)
            response.raw_headers[:] = self.with_our_headers(response.raw_headers)


def _response_in_hand() -> Response | None:
    """FastAPI shows a dependency no response, but the function that ends its stack has one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "function_stack" in frame.f_code.co_varnames:
            response = frame.f_locals.get("response")
            return response if isinstance(response, Response) else None
    return None


class _Refused(HTTPException):
    def __init__(self, denial: Denial) -> None:
        retry = {"Retry-After": str(denial.retry_after)} if denial.retry_after else None
        super().__init__(denial.status, denial.problem["detail"], retry)
        self.denial = denial


def _register_handlers(scope: Scope, status: int) -> None:
    """Make sure that a `_Refused` gets the right reply in any app, with no set-up."""
    by_class, by_status = scope["starlette.exception_handlers"]
    by_class[_Refused] = _reply
    # Starlette prefers the app's own handler for the status. Its reply then needs our headers.
    if status in by_status and not isinstance(by_status[status], _HandlerWithHeaders):
        by_status[status] = _HandlerWithHeaders(by_status[status])


async def _reply(connection: HTTPConnection, error: _Refused) -> App:
    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        request = AsgiRequest(error.denial, scope, receive, send)
        request.shows_limits = False  # The dependency has shown its own, if it was to.
        await request.refuse(error.denial)

    return refuse


class _HandlerWithHeaders:
    """An app's exception handler, whose replies to a `_Refused` gain the denial's headers."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    async def __call__(self, connection: HTTPConnection, error: Exception) -> App | None:
        reply: Any
        if inspect.iscoroutinefunction(self._handler):
            reply = self._handler(connection, error)
        else:
            reply = await run_in_threadpool(self._handler, connection, error)
        response: App | None = await reply if inspect.isawaitable(reply) else reply
        if response is None or not isinstance(error, _Refused):
            return response

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            await AsgiRequest(response, scope, receive, send).respond()

        return respond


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
