"""A Django request, for the middleware, the decorator and Django REST framework's throttle."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from asgiref.sync import (
    SyncToAsync,
    ThreadSensitiveContext,
    async_to_sync,
    iscoroutinefunction,
    sync_to_async,
)
from django.core.signals import request_finished
from django.db import connections
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.http.response import ResponseHeaders

from distlimit_async import BlockingPermit
from distlimit_async.integrations._http.denial import Denial, default_reply
from distlimit_async.integrations._http.hold import HeldBody, Hold, held_chunks
from distlimit_async.integrations._http.request import EXCHANGE_KEY, exchange_in
from distlimit_async.integrations._http.runners import EitherLimiter, Runner
from distlimit_async.integrations._http.server import AppRequest
from distlimit_async.integrations._wsgi_request import EnvironRequest

VIEW_RAISED = "distlimit.view_raised"
_QUOTA_HEADERS = "ratelimit", "x-ratelimit-"

# Under ASGI each request has a context of its own, which is all that the signal can know it by.
_unsent: WeakKeyDictionary[ThreadSensitiveContext, list[Hold]] = WeakKeyDictionary()


class _FromAsync(EitherLimiter):
    """Runs what is not async in a thread, as Django does, so that it may block or use the ORM."""

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if iscoroutinefunction(function):
            return await function(*args, **kwargs)
        outcome: Future[Any] = Future()
        try:
            await sync_to_async(lambda: outcome.set_result(function(*args, **kwargs)))()
        except asyncio.CancelledError:
            # The thread runs on, so a blocking `acquire` may get slots that nobody would release.
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, outcome.add_done_callback, _release_if_permit)
            raise
        result = outcome.result()
        return await result if inspect.isawaitable(result) else result


def _release_if_permit(outcome: Future[Any]) -> None:
    if isinstance(permit := outcome.result(), BlockingPermit):
        permit.release()


class _FromSync(EitherLimiter):
    """Runs what is async on an event loop, and blocks until it is done."""

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return async_to_sync(_awaited)(result) if inspect.isawaitable(result) else result


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


FROM_ASYNC = _FromAsync()
FROM_SYNC = _FromSync()


class DjangoRequest(EnvironRequest, AppRequest[HttpResponseBase]):
    framework = "django"

    def __init__(self, request: HttpRequest, runner: Runner, run_view: Any = None) -> None:
        if not isinstance(request, HttpRequest) and not hasattr(request, "META"):
            raise TypeError(
                f"a view's first argument must be the request, not a {type(request).__name__}; "
                "on a method, write @method_decorator(rate_limit(...))"
            )
        self._own: Any = getattr(request, "_request", request)  # which Django REST framework wraps
        if hasattr(self._own, "scope"):  # Share the exchange of an ASGI middleware outside.
            self._own.META[EXCHANGE_KEY] = exchange_in(self._own.scope)
        super().__init__(request, self._own.META)
        self.runner = runner
        self._run_view = run_view

    def method(self) -> str:
        method: str = self._own.method
        return method

    def path(self) -> str:
        path: str = self._own.path_info
        return path

    def path_values(self) -> Iterable[object]:
        match = self._own.resolver_match
        return [*match.args, *match.kwargs.values()] if match else ()

    async def respond(self) -> HttpResponseBase:
        response = await self.runner.call(self._run_view)
        if not isinstance(response, HttpResponseBase):
            return cast(HttpResponseBase, response)  # Django says which view is at fault.
        if self.stopwatch is not None and VIEW_RAISED not in self.environ:
            self.stopwatch.stop(response.status_code)
        return await self.respond_with(response)

    async def respond_with(self, reply: HttpResponseBase | Denial) -> HttpResponseBase:
        if isinstance(reply, Denial):
            body, status, headers = default_reply(reply)
            reply = HttpResponse(body, status=status, headers=headers)
        if self.exchange.needs_reply:
            await self.conclude(reply)
        if ours := self.exchange.headers():
            for name, value in ours.items():
                reply.headers[name] = value
            reply.headers.__class__ = _HeadersForOneRequest
        return reply

    async def release_when_sent(self, response: Any, hold: Hold) -> Any:
        if not isinstance(response, HttpResponseBase):
            await hold.release(self.runner)
            return response
        # A middleware outside may replace the response, but any response closes its request.
        self._own.close = partial(_close_and_release, self._own.close, hold)
        cast(Any, response)._resource_closers.append(_Release(hold))
        if context := SyncToAsync.thread_sensitive_context.get(None):
            _unsent.setdefault(context, []).append(hold)
        # Under ASGI, Django does not close a response whose stream fails.
        if isinstance(response, StreamingHttpResponse) and hasattr(self._own, "scope"):
            body: Any = response.streaming_content
            response.streaming_content = (
                held_chunks(body, hold, FROM_ASYNC)
                if response.is_async
                else HeldBody(body, hold, FROM_SYNC)
            )
        return response


@receiver(request_finished)
def _release_unsent(**_: object) -> None:
    """Under ASGI, Django closes neither the request nor the response after a hang-up.

    It does send this signal, on the request's own thread and so after a view that runs on there.
    """
    if context := SyncToAsync.thread_sensitive_context.get(None):
        for hold in _unsent.pop(context, ()):
            hold.release_blocking(FROM_SYNC)


def _close_and_release(close: Callable[[], None], hold: Hold) -> None:
    try:
        close()
    finally:
        hold.release_blocking(FROM_SYNC)


class _Release:
    """Releases a hold as its response is closed. A cached copy of the response has no hold."""

    def __init__(self, hold: Hold) -> None:
        self._hold = hold

    def __call__(self) -> None:
        self._hold.release_blocking(FROM_SYNC)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (tuple,)  # It does nothing, and any release can load it.


class _HeadersForOneRequest(ResponseHeaders):
    """A cache pickles a response, and must not tell later requests of this one's quota."""

    def __reduce__(self) -> tuple[object, ...]:
        kept = {n: v for n, v in self.items() if not n.lower().startswith(_QUOTA_HEADERS)}
        return ResponseHeaders, (kept,)


def roll_back() -> None:
    """Fail the transactions around a view, as its exception would have had it not been caught."""
    for connection in connections.all(initialized_only=True):
        # Django's TestCase wraps each test in a transaction, which is none of the request's.
        if any(not block._from_testcase for block in cast(Any, connection).atomic_blocks):
            connection.set_rollback(True)
