"""Rate limiting for Django REST framework, as a throttle class."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.denial import (
    REFUSALS,
    REFUSALS_FROM_APP,
    Denial,
    denial_for,
)
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.options import PerRequest
from distlimit_async.integrations._http.request import Stopwatch
from distlimit_async.integrations._http.runners import AnyLimiter
from distlimit_async.integrations._http.server import Guard
from distlimit_async.integrations._http.server_options import Options, takes_options

with needs_extra("drf"):
    from django.http import HttpResponseBase
    from rest_framework.exceptions import APIException, Throttled

    from distlimit_async.integrations._django_request import FROM_SYNC, DjangoRequest, roll_back
    from distlimit_async.integrations.django import client_address

if TYPE_CHECKING:
    from rest_framework.throttling import BaseThrottle

__all__ = ["client_address", "throttle_class"]

_ENDING = "_distlimit_ending"  # an attribute of the view


@takes_options()
def throttle_class(
    limiter: AnyLimiter | PerRequest[AnyLimiter | None] | None, **options: Unpack[Options]
) -> "type[BaseThrottle]":
    """A class for `throttle_classes`. Give it a name to list it in `DEFAULT_THROTTLE_CLASSES`.

    The arguments are those of `asgi.RateLimitMiddleware`, but functions take the framework's
    request or response, and the default key is the authenticated user's `pk`, else the address.
    Refusals go through the exception handler, and so does a `RateLimitExceeded` from the view. If
    any class refuses a request, the others charge nothing. The permit is left in
    `request.META["distlimit.permit"]`.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        class Reports(APIView):
            throttle_classes = [throttle_class(Limiter("100/minute"))]
    """
    from rest_framework.throttling import BaseThrottle  # which reads Django's settings

    guard = Guard(FROM_SYNC, limiter, options)
    return type("RateLimitThrottle", (_Throttle, BaseThrottle), {"_guard": guard})


class _Throttle:
    _guard: Guard
    _denial: Denial | None = None

    def allow_request(self, request: Any, view: Any) -> bool:
        layer = _ApiRequest(request, FROM_SYNC)
        if (ending := getattr(view, _ENDING, None)) is None:
            setattr(view, _ENDING, ending := _Ending(view, layer))
        # Every class is asked, even after one has refused. The rest then only add their own waits.
        only_look = layer.exchange.is_being_refused and self._guard.charge_if is None
        try:
            charge = run_blocking(self._guard.admit(layer, only_look=only_look))
        except REFUSALS as error:
            self._denial = denial_for(error)
            layer.deny(self._denial)
            return False
        if charge is not None:
            layer.keep(charge.permit)
            ending.add(layer, charge.hold)
        return True

    def wait(self) -> int | None:
        return self._denial.retry_after if self._denial else None


class _ApiRequest(DjangoRequest):
    framework = "drf"
    routed = True

    def default_key(self) -> str:
        user = self.native.user
        if user is None or not user.is_authenticated:
            return self.client_address()
        if getattr(user, "pk", None) is None:
            raise TypeError(f"a {type(user).__name__} has no pk to be known by, so pass key=")
        return str(user.pk)


class _Ending:
    """Sees a request to its end, for all of our throttle classes.

    The framework tells a throttle nothing after it has asked. But a view is made anew for each
    request, so this can stand in for two of that one's methods.
    """

    def __init__(self, view: Any, first: _ApiRequest) -> None:
        self._view, self._first = view, first
        self._timed: list[Stopwatch] = []
        self._holds: list[Hold] = []
        self._handle_exception: Callable[..., Any] = view.handle_exception
        self._finalize_response: Callable[..., Any] = view.finalize_response
        view.handle_exception, view.finalize_response = self.handle_exception, self.finalize

    def add(self, layer: _ApiRequest, hold: Hold | None) -> None:
        if layer.stopwatch:
            self._timed.append(layer.stopwatch)
        if hold:
            self._holds.append(hold)
            hold.lend()

    def handle_exception(self, error: Exception) -> Any:
        self._timed.clear()  # A request that failed says nothing of how long one takes.
        try:
            return self._answer(error)
        except BaseException:
            self._release()
            raise

    def finalize(self, *args: Any, **kwargs: Any) -> HttpResponseBase:
        try:
            for hold in self._holds:
                hold.stop_lending()
            return run_blocking(self._finish(self._finalize_response(*args, **kwargs)))
        except BaseException:
            self._release()
            raise
        finally:  # The view waits for the garbage collector, which is spared all of ours.
            for name in _ENDING, "handle_exception", "finalize_response":
                vars(self._view).pop(name, None)

    def _answer(self, error: Exception) -> Any:
        layer, exchange = self._first, self._first.exchange
        if isinstance(error, REFUSALS_FROM_APP):
            layer.deny(denial := denial_for(error))
            error = _as_exception(denial, cause=error)
        elif isinstance(error, Throttled):
            if (denial_of_ours := exchange.denial) and denial_of_ours.status != 429:
                error = _as_exception(denial_of_ours, cause=error)
            else:
                self._note_wait(getattr(error, "wait", None))
        else:
            return self._handle_exception(error)
        reply = exchange.denial
        if reply and (on_denied := exchange.on_denied.get(layer.framework)):
            reply = run_blocking(layer.own_reply(on_denied, reply))
        response = self._handle_exception(error) if isinstance(reply, Denial) else reply
        roll_back()  # Of exception handlers, only the framework's own is sure to.
        return response

    def _note_wait(self, wait: int | None) -> None:
        """A throttle class that is not ours may have refused too, or alone."""
        ours = self._first.exchange.denial
        if ours is None:
            self._first.deny(Denial(429, {"title": "Too Many Requests", "status": 429}, wait))
        elif wait and ours.retry_after and wait > ours.retry_after:
            self._first.exchange.denial = replace(ours, retry_after=wait)

    async def _finish(self, response: HttpResponseBase) -> HttpResponseBase:
        for stopwatch in self._timed:
            stopwatch.stop(response.status_code)
        await self._first.respond_with(response)
        for hold in self._holds:
            await self._first.release_when_sent(response, hold)
        return response

    def _release(self) -> None:
        for hold in self._holds:
            hold.stop_lending()
            hold.release_blocking(FROM_SYNC)


def _as_exception(denial: Denial, cause: Exception) -> APIException:
    error: APIException = Throttled(denial.retry_after)
    if denial.status != error.status_code:
        code = denial.problem["title"].lower().replace(" ", "_")
        error = APIException(denial.problem["detail"], code)
        error.status_code = denial.status
    error.__cause__ = cause
    return error
