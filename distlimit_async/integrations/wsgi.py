"""Rate limiting for any WSGI application."""

from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from itertools import chain, islice
from typing import Any, Unpack
from wsgiref.headers import Headers
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from distlimit_async import Limiter
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._http.charge import ReplyHead
from distlimit_async.integrations._http.denial import Denial, default_reply
from distlimit_async.integrations._http.headers import replacing
from distlimit_async.integrations._http.hold import HeldBody, Hold
from distlimit_async.integrations._http.options import (
    PerBlockingRequest,
)
from distlimit_async.integrations._http.runners import BLOCKING
from distlimit_async.integrations._http.server import AppRequest, Guard
from distlimit_async.integrations._http.server_options import Options, takes_options
from distlimit_async.integrations._wsgi_request import EnvironRequest

__all__ = ["RateLimitMiddleware", "client_address"]


def client_address(environ: WSGIEnvironment) -> str:
    """The default key, for use in your own: an IPv4 address, or an IPv6 /64 network.

    It follows the `trusted_proxies` of the middleware that this `environ` has passed.
    """
    return EnvironRequest(environ, environ).client_address()


class RateLimitMiddleware:
    """Charges each request, and answers 429 over the limit.

    The arguments are those of `asgi.RateLimitMiddleware`, but `limiter` is a `Limiter`, functions
    are plain and take the WSGI environ, and `on_denied` returns a WSGI app. The permit is left in
    the environ as `"distlimit.permit"`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as an `AsyncLimiter`.

    Example:
        app = RateLimitMiddleware(app, Limiter("100/minute"), exempt=["/health"])
    """

    @takes_options()
    def __init__(
        self,
        app: WSGIApplication,
        limiter: Limiter | PerBlockingRequest[Limiter | None] | None,
        **options: Unpack[Options],
    ) -> None:
        self.app = app
        self._guard = Guard(BLOCKING, limiter, options, free_preflights=True)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return run_blocking(self._guard.serve(_WsgiRequest(self.app, environ, start_response)))


class _WsgiRequest(EnvironRequest, AppRequest[Iterable[bytes]]):
    framework = "wsgi"

    def __init__(
        self, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
    ) -> None:
        super().__init__(environ, environ)
        self._app = app
        self._start_response = start_response
        self._path = super().path()  # A dispatcher inside may move part of it to SCRIPT_NAME.

    def path(self) -> str:
        return self._path

    async def respond(self) -> Iterable[bytes]:
        body = self._app(self.native, self._start_with_headers)
        # A body that is passed on untouched keeps the server's shortcuts, such as sendfile.
        return body if self.replying else _StartedBody(body)

    async def release_when_sent(self, response: Iterable[bytes], hold: Hold) -> Iterable[bytes]:
        return HeldBody(response, hold, self.runner)

    async def respond_with(self, reply: WSGIApplication | Denial) -> Iterable[bytes]:
        self.stopwatch = None
        if not isinstance(reply, Denial):
            return reply(self.native, self._start_with_headers)
        body, status, headers = default_reply(reply)
        self._start_with_headers(f"{status} {HTTPStatus(status).phrase}", [*headers.items()])
        return [] if self.method() == "HEAD" else [body]

    def _start_with_headers(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.stopwatch is not None and not self.replying and exc_info is None:
            self.stopwatch.stop(int(status[:3]))
        if self.exchange.needs_reply:
            run_blocking(self.conclude(ReplyHead(int(status[:3]), Headers([*headers]))))
        self.replying = True
        return self._start_response(status, replacing(headers, self.exchange.headers()), exc_info)


class _StartedBody:
    """The body of an app that is a generator, run as far as its first chunk.

    Such an app does nothing until it is iterated, and a refusal from it has to be seen in time.
    """

    def __init__(self, body: Iterable[bytes]) -> None:
        self._body = body
        try:
            chunks = iter(body)
            self._chunks = chain(list(islice(chunks, 1)), chunks)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        if hasattr(self._body, "close"):
            self._body.close()
