"""Rate limiting for single Flask views. For a whole app, see `wsgi.RateLimitMiddleware`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from distlimit_async import Limiter
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.denial import Denial, default_reply
from distlimit_async.integrations._http.hold import HeldBody, Hold
from distlimit_async.integrations._http.options import (
    PerBlockingRequest,
)
from distlimit_async.integrations._http.request import exchange_in
from distlimit_async.integrations._http.runners import BLOCKING
from distlimit_async.integrations._http.server import AppRequest, Guard
from distlimit_async.integrations._http.server_options import Options, takes_options
from distlimit_async.integrations._wsgi_request import EnvironRequest

with needs_extra("flask"):
    import flask

__all__ = ["client_address", "error_reply", "rate_limit"]

_HOLDS = "distlimit.holds"  # in the environ, until the final response has them


def client_address(request: flask.Request) -> str:
    """The default key, for use in your own: an IPv4 address, or an IPv6 /64 network.

    It follows the `trusted_proxies` of the middleware and decorators that `request` has passed.
    """
    return EnvironRequest(request, request.environ).client_address()


def error_reply(error: Exception) -> flask.Response:
    """The default reply: `app.register_error_handler(RateLimitExceeded, error_reply)`.

    Args:
        error: A `RateLimitExceeded`, `BackendUnavailable` or `CostTooLarge`.

    Raises:
        TypeError: It is some other error.
    """
    return flask.make_response(*exchange_in(flask.request.environ).error_reply(error))


@takes_options()
def rate_limit(
    limiter: Limiter | PerBlockingRequest[Limiter | None] | None,
    **options: Unpack[Options],
) -> Callable[[Callable[..., Any]], Callable[..., flask.Response]]:
    """A decorator that charges each request to a view, and answers 429 over the limit.

    Put it below `@app.route`. The arguments are those of `asgi.RateLimitMiddleware`, but `limiter`
    is a `Limiter`, functions are plain and take Flask's request or response, and `on_denied`
    returns what a view would. The permit is left in `request.environ["distlimit.permit"]`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as an `AsyncLimiter`.

    Example:
        @app.post("/login")
        @rate_limit(Limiter("5/minute"))
        def login(): ...
    """
    guard = Guard(BLOCKING, limiter, options)

    def decorate(view: Callable[..., Any]) -> Callable[..., flask.Response]:
        if not callable(view) or isinstance(view, type):
            raise TypeError(
                f"rate_limit(limiter) decorates a view function, not {view!r}; "
                "for a class, put it in the class's `decorators`"
            )

        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> flask.Response:
            run_view = functools.partial(flask.current_app.ensure_sync(view), *args, **kwargs)
            return run_blocking(guard.serve(_FlaskRequest(run_view)))

        return limited

    return decorate


class _FlaskRequest(EnvironRequest, AppRequest[flask.Response]):
    framework = "flask"
    routed = True

    def __init__(self, run_view: Callable[[], Any]) -> None:
        super().__init__(flask.request, flask.request.environ)
        self._run_view = run_view
        flask.after_this_request(self._finish)  # This also sees the replies of error handlers.

    def path_values(self) -> Iterable[object]:
        return (flask.request.view_args or {}).values()

    async def respond(self) -> flask.Response:
        response = flask.make_response(self._run_view())
        if self.stopwatch is not None:
            self.stopwatch.stop(response.status_code)
        return response

    async def respond_with(self, reply: Any) -> flask.Response:
        if isinstance(reply, Denial):
            return flask.make_response(*default_reply(reply))
        return flask.make_response(reply)

    async def release_when_sent(self, response: flask.Response, hold: Hold) -> flask.Response:
        """An `after_request` function may yet replace the response, or fail."""
        self.environ.setdefault(_HOLDS, []).append(hold)
        flask.request_finished.connect(_hand_to_response)  # A second time changes nothing.
        flask.request_tearing_down.connect(_release_unsent)
        return response

    def _finish(self, response: flask.Response) -> flask.Response:
        if self.exchange.needs_reply:
            run_blocking(self.conclude(response))
        response.headers.update(self.exchange.headers())
        return response


def _hand_to_response(app: flask.Flask, response: flask.Response, **_: object) -> None:
    for hold in flask.request.environ.pop(_HOLDS, ()):
        if response.is_streamed:
            body: Iterable[Any] = response.response
            response.response = HeldBody(body, hold, BLOCKING)
        response.direct_passthrough = False  # or the response would never be closed
        response.call_on_close(functools.partial(hold.release_blocking, BLOCKING))


def _release_unsent(app: flask.Flask, **_: object) -> None:
    for hold in flask.request.environ.pop(_HOLDS, ()):
        hold.release_blocking(BLOCKING)
