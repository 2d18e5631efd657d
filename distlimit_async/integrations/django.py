"""Rate limiting for Django: single views, sync or async, and whole sites."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, Unpack, cast

from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.denial import (
    REFUSALS_FROM_APP,
    Denial,
    denial_for,
)
from distlimit_async.integrations._http.options import PerRequest
from distlimit_async.integrations._http.runners import AnyLimiter
from distlimit_async.integrations._http.server import Guard
from distlimit_async.integrations._http.server_options import Options, takes_options

with needs_extra("django"):
    from asgiref.sync import iscoroutinefunction, markcoroutinefunction
    from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
    from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
    from django.views import View

    from distlimit_async.integrations._django_request import (
        FROM_ASYNC,
        FROM_SYNC,
        VIEW_RAISED,
        DjangoRequest,
        roll_back,
    )

__all__ = ["client_address", "rate_limit", "rate_limit_middleware"]

_View = TypeVar("_View", bound=Callable[..., Any])
_STATUSES = {Http404: 404, PermissionDenied: 403, BadRequest: 400, SuspiciousOperation: 400}


def client_address(request: HttpRequest) -> str:
    """The default key, for use in your own: an IPv4 address, or an IPv6 /64 network.

    It follows the `trusted_proxies` of the middleware and decorators that `request` has passed.
    """
    return DjangoRequest(request, FROM_SYNC).client_address()


@takes_options()
def rate_limit(
    limiter: AnyLimiter | PerRequest[AnyLimiter | None] | None,
    **options: Unpack[Options],
) -> Callable[[_View], _View]:
    """A decorator that charges each request to a view, and answers 429 over the limit.

    The arguments are those of `asgi.RateLimitMiddleware`. Either kind of limiter serves sync and
    async views. Functions take Django's request or response, and plain ones may use the ORM. A
    `RateLimitExceeded` from the view gets the same 429, and rolls back the transaction around it.
    The permit is left in `request.META["distlimit.permit"]`.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        @rate_limit(Limiter("100/minute"), key=lambda request: request.user.pk)
        def orders(request): ...
    """
    guard = Guard(FROM_SYNC, limiter, options)

    def decorate(view: _View) -> _View:
        if not callable(view) or isinstance(view, type):
            raise TypeError(
                f"rate_limit(limiter) decorates a view function, not {view!r}; "
                "for a class, decorate its as_view(), or use Django's method_decorator"
            )

        def sync_view(request: HttpRequest, /, *args: Any, **kwargs: Any) -> HttpResponseBase:
            run_view = functools.partial(view, request, *args, **kwargs)
            return run_blocking(guard.serve(_ViewRequest(request, FROM_SYNC, run_view)))

        async def async_view(
            request: HttpRequest, /, *args: Any, **kwargs: Any
        ) -> HttpResponseBase:
            async def run_view() -> Any:
                return await view(request, *args, **kwargs)

            return await guard.serve(_ViewRequest(request, FROM_ASYNC, run_view))

        limited = async_view if _is_awaited(view) else sync_view
        return cast(_View, functools.wraps(view)(limited))

    return decorate


@takes_options()
def rate_limit_middleware(
    limiter: AnyLimiter | PerRequest[AnyLimiter | None] | None,
    **options: Unpack[Options],
) -> type:
    """A middleware that charges every request. Give it a name, and list that in `MIDDLEWARE`.

    It runs under WSGI and ASGI. A `RateLimitExceeded` from any view gets the same 429. CORS
    preflights are charged, because a view function runs whatever the method; a CORS middleware
    that is listed earlier answers them for free.

    The arguments are those of `asgi.RateLimitMiddleware`. Functions are as for the decorator.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        # In shop/limits.py. MIDDLEWARE then lists "shop.limits.limit_site".
        limit_site = rate_limit_middleware(Limiter("100/minute"), exempt=["/health"])
    """
    guard = Guard(FROM_SYNC, limiter, options)
    return type("RateLimitMiddleware", (_Middleware,), {"guard": guard})


class _Middleware:
    guard: Guard
    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        if self._is_async:
            return self._serve_async(request)
        run_view = functools.partial(self._get_response, request)
        return run_blocking(self.guard.serve(DjangoRequest(request, FROM_SYNC, run_view)))

    async def _serve_async(self, request: HttpRequest) -> HttpResponseBase:
        async def run_view() -> Any:
            return await self._get_response(request)

        return await self.guard.serve(DjangoRequest(request, FROM_ASYNC, run_view))

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        """Django turns a view's error into a 500 before `__call__` sees it, so catch it here."""
        request.META[VIEW_RAISED] = True
        if not isinstance(error, REFUSALS_FROM_APP):
            return None
        return run_blocking(DjangoRequest(request, FROM_SYNC).refuse(denial_for(error)))


class _ViewRequest(DjangoRequest):
    """A decorator sees a view's exception before Django does, and within its transaction."""

    routed = True
    _has_refused_midway = False

    async def respond(self) -> HttpResponseBase:
        try:
            return await super().respond()
        except REFUSALS_FROM_APP:
            self._has_refused_midway = True
            raise
        except Exception as error:
            if status := _status_of(error):
                await self.conclude(HttpResponse(status=status))
            raise

    async def refuse(self, denial: Denial) -> HttpResponseBase:
        response = await super().refuse(denial)
        if self._has_refused_midway and self.runner is FROM_SYNC:
            roll_back()  # This comes last, as `on_denied` may use the database.
        return response


def _status_of(error: Exception) -> int | None:
    """That with which Django, or Django REST framework, is going to answer an exception."""
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status
    return getattr(error, "status_code", None) if hasattr(error, "get_full_details") else None


def _is_awaited(view: Callable[..., Any]) -> bool:
    """Whether Django awaits what a view returns. Of a class's method, only the class can tell."""
    inner: Any = view
    while inner is not None:
        method = getattr(inner, "func", None)  # `method_decorator` gives a partial of it.
        page, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(page, View) and name in ("dispatch", *page.http_method_names):
            return bool(page.view_is_async)
        inner = getattr(inner, "__wrapped__", None)
    return iscoroutinefunction(view)
