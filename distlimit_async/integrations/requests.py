"""Keeps a session of requests within somebody else's rate limit."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar, Unpack, cast
from urllib.parse import urlsplit

from distlimit_async import Limiter
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.body import Body, unreadable
from distlimit_async.integrations._http.client import OutgoingRequest, Pacer
from distlimit_async.integrations._http.client_options import ClientOptions, takes_client_options
from distlimit_async.integrations._http.runners import BLOCKING
from distlimit_async.integrations._http.turn import Turn

with needs_extra("requests"):
    from requests import PreparedRequest, RequestException, Response, Session
    from requests.adapters import BaseAdapter, HTTPAdapter
    from urllib3 import HTTPResponse
    from urllib3.exceptions import ConnectTimeoutError, MaxRetryError, ProxyError

__all__ = ["RateLimitedAdapter", "limit"]

_Session = TypeVar("_Session", bound=Session)
_AnyLimiter = Limiter | Callable[[PreparedRequest], Limiter | None]

_turns: ContextVar[tuple[Turn, ...]] = ContextVar("turns", default=())  # of the request in hand


@takes_client_options
def limit(session: _Session, limiter: _AnyLimiter, **options: Unpack[ClientOptions]) -> _Session:
    """Make each request of `session` wait for its turn, and pause when the server says so.

    The session is changed in place, and returned. Its adapters go on sending its requests, as do
    any that are mounted later, and each of their own retries counts. The permit is left in
    `response.permit`.

    The arguments are those of `httpx.limit`. Functions are plain, and take the `PreparedRequest`
    or the `Response`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as an `AsyncLimiter`.

    Example:
        session = limit(requests.Session(), Limiter("10/second"), retries=2)
    """
    if not isinstance(session, Session):
        raise TypeError(f"session must be a Session of requests, not {session!r}")
    outer, get_adapter = RateLimitedAdapter(limiter, **options), session.get_adapter

    def get_limited_adapter(url: str) -> BaseAdapter:
        (wrapper := copy.copy(outer))._adapter = get_adapter(url)
        return wrapper

    vars(session)["get_adapter"] = get_limited_adapter
    return session


class RateLimitedAdapter(BaseAdapter):
    """What `limit` puts around each adapter of a session. Mount it to limit one prefix alone.

    Args:
        adapter: What sends the requests. Left out, a default `HTTPAdapter`.
        limiter, options: As for `limit`.

    Raises:
        TypeError, ValueError: An option would fail every request, such as an `AsyncLimiter`.

    Example:
        session.mount("https://api.example/", RateLimitedAdapter(Limiter("10/second")))
    """

    @takes_client_options
    def __init__(
        self,
        limiter: _AnyLimiter,
        adapter: BaseAdapter | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__()
        if not isinstance(adapter, BaseAdapter | None):
            raise TypeError(f"adapter must be one such as HTTPAdapter(), not {adapter!r}")
        self._pacer = Pacer(BLOCKING, limiter, options)
        self._adapter = adapter or HTTPAdapter()

    def send(self, request: PreparedRequest, *args: Any, **kwargs: Any) -> Response:
        """Send `request` in its turn. `args` and `kwargs` go to the inner adapter.

        Raises:
            RateLimitExceeded: Its turn is further off than `max_wait`, or a pause than `max_pause`.
        """
        if isinstance(self._adapter, HTTPAdapter):
            _watch_pools(self._adapter)
        send_once = partial(self._adapter.send, request, *args, **kwargs)
        is_streamed = bool(args[0] if args else kwargs.get("stream"))
        response: Any = run_blocking(self._pacer.send(_Outgoing(request, send_once, is_streamed)))
        # Digest authentication sends its second request through this, and that one counts too.
        response.connection = self
        return cast(Response, response)

    def close(self) -> None:
        """Close the inner adapter. The limiter's backend stays open."""
        self._adapter.close()


def _watch_pools(adapter: Any) -> None:
    """Have its pools tell the turns of each attempt, as they may delay a request or repeat it."""
    if "get_connection_with_tls_context" in vars(adapter):
        return
    if not (adapter._pool_block or adapter.max_retries.total != 0):
        return
    get_pool = adapter.get_connection_with_tls_context

    def get_watched_pool(*args: Any, **kwargs: Any) -> Any:
        pool = get_pool(*args, **kwargs)
        # A pool closes its connections when it is dropped, so it must not refer to itself.
        leave = partial(_leave, type(pool)._make_request, weakref.proxy(pool))
        vars(pool).setdefault("_make_request", leave)
        return pool

    adapter.get_connection_with_tls_context = get_watched_pool


def _leave(make_request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for turn in _turns.get():
        run_blocking(turn.leave())
    return make_request(*args, **kwargs)


class _Outgoing(OutgoingRequest[Response]):
    native: PreparedRequest

    def __init__(
        self, request: PreparedRequest, send_once: Callable[[], Response], is_streamed: bool
    ) -> None:
        self.native = request
        self._send_once = send_once
        self.is_streamed = is_streamed

    def host(self) -> str:
        return urlsplit(self.native.url or "").hostname or ""

    def is_repeatable(self) -> bool:
        return isinstance(self.native.body, bytes | str | None)

    async def send(self, turn: Turn | None) -> Response:
        token = _turns.set((*_turns.get(), turn) if turn else _turns.get())
        try:
            return self._send_once()
        finally:
            _turns.reset(token)

    def was_never_sent(self, error: BaseException) -> bool:
        cause = error.args[0] if isinstance(error, RequestException) and error.args else None
        if not isinstance(cause, MaxRetryError):
            return False
        # A connection that is refused, and a name that is unknown, are of the first class too.
        return isinstance(cause.reason, ConnectTimeoutError | ProxyError)

    def without_body(self, response: Response) -> AbstractContextManager[None]:
        return unreadable(response, "iter_content") if self.is_streamed else nullcontext()

    def head(self, response: Response) -> tuple[int, Iterable[tuple[str, str]]]:
        # A test double may return a bare `Response`, which has no status.
        return response.status_code or 200, response.headers.items()

    async def read_refusal(self, response: Response) -> None:
        with suppress(RequestException):
            _ = response.content

    async def watch(self, response: Any, body: Body) -> None:
        if not self.is_streamed:
            # The session would read it next, unless a hook raised: and then nobody would close it.
            with body.reads:
                body.reading_whole(lambda: response.content)
            return
        iter_content, raw = response.iter_content, response.raw

        def watched_content(*args: Any, **kwargs: Any) -> Iterator[Any]:
            try:
                yield from iter_content(*args, **kwargs)
            except Exception:  # but not if it is dropped, as its reader may ask for another
                body.end_blocking()
                raise
            body.end_blocking()

        response.iter_content = watched_content
        response.close = partial(_call_and_end, response.close, body)
        if isinstance(raw, HTTPResponse):
            _watch_raw(raw, body)
        elif body.hold:
            body.hold.renew_only_with(object)  # There is no telling who reads it.
        if body.is_to_settle:
            _watch_content(response, body)

    async def discard(self, response: Response) -> None:
        response.close()


def _call_and_end(function: Callable[[], None], body: Body) -> None:
    try:
        function()
    finally:
        body.end_blocking()


def _watch_raw(raw: Any, body: Body) -> None:
    """Every way of reading comes down to one of these methods."""

    def read(method: Callable[..., bytes], *args: Any, **kwargs: Any) -> bytes:
        with body.reads:
            return method(*args, **kwargs)

    def read_chunked(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[bytes]:
        yield from iter(partial(read, next, method(*args, **kwargs), None), None)

    for name, wrapper in {"read": read, "read1": read, "read_chunked": read_chunked}.items():
        if hasattr(raw, name):
            setattr(raw, name, partial(wrapper, getattr(raw, name)))
    raw.release_conn = partial(_call_and_end, raw.release_conn, body)  # It is called at the end.


def _watch_content(response: Any, body: Body) -> None:
    """`content` is a property, so only the response's class can tell when it is being read."""
    own = type(response)

    def content(response: Any) -> bytes:
        response.__class__ = own
        return body.reading_whole(lambda: response.content)

    response.__class__ = type(own.__name__, (own,), {"content": property(content)})
