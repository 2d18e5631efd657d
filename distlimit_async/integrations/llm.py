"""Keeps a client of the openai or anthropic SDK within its provider's limits."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar, Unpack, cast

from distlimit_async import LimiterError
from distlimit_async.backends.base import Backend
from distlimit_async.integrations._http.client_options import ClientOptions, takes_client_options
from distlimit_async.integrations._http.options import PerRequest
from distlimit_async.integrations._http.runners import AnyLimiter
from distlimit_async.integrations._llm.amounts import limiter_for
from distlimit_async.integrations._llm.pacer import ModelPacer
from distlimit_async.integrations.httpx import RateLimitedTransport

__all__ = ["limit"]

_Client = TypeVar("_Client")


@takes_client_options
def limit(
    client: _Client,
    limiter: AnyLimiter | Backend | PerRequest[AnyLimiter | None],
    **options: Unpack[ClientOptions],
) -> _Client:
    """A copy of an SDK's client whose calls wait for their turn. The two share their connections.

    A limit counts tokens if its name says so, as "tokens", "input", "output" and "daily tokens" do,
    and otherwise calls or slots. The copy's `limiter` is the one that it goes by.

    A call is charged an estimate from its request, and settled at the usage in its reply, also in a
    stream. The counts follow the provider's headers. The limiter's errors are raised as they are,
    and the SDK does not retry them.

    Args:
        client: Such as `AsyncOpenAI()`, `AzureOpenAI()` or `Anthropic()`.
        limiter: As for `httpx.limit`. Or a backend: each model's amounts are then taken from the
            provider's headers, and until it has sent any its rate is learned.
        options: As for `httpx.limit`. The default key is the request's model, or on Azure its
            deployment. A `cost`, `settle` or `follow` replaces the one described here. To limit a
            copy again, by the same limiter or backend, replaces all of them.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        gpt = llm.limit(openai.AsyncOpenAI(), RedisBackend("redis://localhost"))
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
    if not (sdks := packages & {"openai", "anthropic"}) or not hasattr(client, "base_url"):
        raise TypeError(f"client must be one of the openai or anthropic SDK, not {client!r}")
    if isinstance(limiter, str):
        raise TypeError("limiter must be a limiter or a backend; for a URL, use backend_from_url")
    decoder = importlib.import_module(f"{sdks.pop()}._streaming").SSEDecoder
    earlier = [each for each in getattr(client, "_transports", ()) if each.source is not limiter]
    transports = [*earlier, _Transport(decoder, client, limiter, options)]
    return cast(_Client, _limited(cast(Any, client).copy(), transports))


def _limited(copy: Any, transports: Sequence["_Transport"]) -> Any:
    """Limit a new copy of a client in place, by these transports alone."""
    copy._client = copy._unlimited_http = getattr(copy, "_unlimited_http", copy._client)
    for transport in transports:
        copy._client = _limited_http(copy._client, transport)
    copy._transports, copy.limiter = transports, transports[-1]._limiter
    if not hasattr(copy, "_is_limited"):
        copy.__class__ = _subclass(copy.__class__, _is_async(copy))
    return copy


@cache
def _subclass(own: Any, is_async: bool) -> type:
    """Its copies stay limited, and its requests let our errors through."""

    def with_options(self: Any, *, http_client: Any = None, **options: Any) -> Any:
        copy = own.copy(self, http_client=http_client or self._unlimited_http, **options)
        return _limited(copy, [each.for_copy(copy) for each in self._transports])

    def request(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _unwrapping():
            return own.request(self, *args, **kwargs)

    async def request_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _unwrapping():
            return await own.request(self, *args, **kwargs)

    members = {
        "copy": with_options,
        "with_options": with_options,
        "request": request_async if is_async else request,
        "_is_limited": True,
        "__module__": own.__module__,
    }
    return type(own.__name__, (own,), members)


def _is_async(client: Any) -> bool:
    return hasattr(client._client, "aclose")


def _limited_http(client: Any, transport: "_Transport") -> Any:
    """An SDK's own HTTP client closes when it is dropped. The copy does not, and keeps that one."""
    twin: Any = object.__new__(next(c for c in type(client).__mro__ if not hasattr(c, "__del__")))
    vars(twin).update(vars(client), _copied_from=client)
    transport._put_around_each(twin)
    return twin


class _Carrier(BaseException):
    """Takes an error of ours through an SDK, which would wrap and retry any `Exception`."""


@contextmanager
def _wrapping() -> Iterator[None]:
    try:
        yield
    except LimiterError as error:
        raise _Carrier(error) from None


@contextmanager
def _unwrapping() -> Iterator[None]:
    try:
        yield
    except _Carrier as carrier:
        error: LimiterError = carrier.args[0]
        raise error from error.__cause__


class _Transport(RateLimitedTransport):
    """`source` is what the user gave: a limiter, a function or a backend."""

    def __init__(
        self, new_decoder: Callable[[], Any], client: Any, source: Any, options: ClientOptions
    ) -> None:
        self._new_decoder, self.source, self._options = new_decoder, source, options
        adopts = isinstance(source, Backend)
        self._pacer_type = cast(Any, partial(ModelPacer, new_decoder=new_decoder, adopts=adopts))
        super().__init__(self._limiter_of(client), **options)

    def for_copy(self, client: Any) -> "_Transport":
        """A copy of its client may be for another account, which has counts of its own."""
        if self._limiter_of(client) is self._limiter:
            return self
        return _Transport(self._new_decoder, client, self.source, self._options)

    def _limiter_of(self, client: Any) -> Any:
        if isinstance(self.source, Backend):
            return limiter_for(client, self.source, _is_async(client))
        return self.source

    async def handle_async_request(self, request: Any) -> Any:
        with _wrapping():
            return await super().handle_async_request(request)

    def handle_request(self, request: Any) -> Any:
        with _wrapping():
            return super().handle_request(request)
