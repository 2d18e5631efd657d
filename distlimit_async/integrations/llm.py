"""Keeps a client of the openai or anthropic SDK within its provider's limits."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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

    Limits named "tokens", "input" and "output" count tokens, and any other counts calls or slots.
    A call is charged an estimate from its request, and settled at the usage in its reply, also in a
    stream. The counts follow the provider's headers. The limiter's errors are raised as they are,
    and the SDK does not retry them.

    Args:
        client: Such as `AsyncOpenAI()`, `AzureOpenAI()` or `Anthropic()`.
        limiter: As for `httpx.limit`. Or a backend: each model's amounts are then taken from the
            provider's headers, and until it has sent any its rate is learned.
        options: As for `httpx.limit`. The default key is the request's model. A `cost`,
            `settle` or `follow` replaces the one described here.

    Raises:
        TypeError, ValueError: An option would fail every request.

    Example:
        gpt = llm.limit(openai.AsyncOpenAI(), RedisBackend("redis://localhost"))
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
    if not (sdks := packages & {"openai", "anthropic"}) or not hasattr(client, "base_url"):
        raise TypeError(f"client must be one of the openai or anthropic SDK, not {client!r}")
    decoder = importlib.import_module(f"{sdks.pop()}._streaming").SSEDecoder
    adopts = isinstance(limiter, Backend)
    if isinstance(limiter, Backend):
        limiter = limiter_for(client, limiter, _is_async(client))
    return cast(_Client, _limited(client, _Transport(decoder, adopts, limiter, **options)))


def _limited(client: Any, transport: "_Transport") -> Any:
    """The copy is of a subclass, which the SDK's `with_options` keeps."""

    def with_options(self: Any, **options: Any) -> Any:
        if options.get("http_client") is not None:
            options["http_client"] = _limited_http(options["http_client"], transport)
        return super(kind, self).copy(**options)

    def request(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _unwrapping():
            return super(kind, self).request(*args, **kwargs)

    async def request_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _unwrapping():
            return await super(kind, self).request(*args, **kwargs)

    own = type(client)
    members = {"copy": with_options, "with_options": with_options, "__module__": own.__module__}
    kind: Any = type(
        own.__name__,
        (own,),
        {**members, "request": request_async if _is_async(client) else request},
    )
    limited = client.copy(http_client=_limited_http(client._client, transport))
    limited.__class__ = kind
    return limited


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
    def __init__(
        self, new_decoder: Callable[[], Any], adopts: bool, *args: Any, **options: Any
    ) -> None:
        self._pacer_type = cast(Any, partial(ModelPacer, new_decoder=new_decoder, adopts=adopts))
        super().__init__(*args, **options)

    async def handle_async_request(self, request: Any) -> Any:
        with _wrapping():
            return await super().handle_async_request(request)

    def handle_request(self, request: Any) -> Any:
        with _wrapping():
            return super().handle_request(request)
