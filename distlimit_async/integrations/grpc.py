"""Rate limiting for gRPC servers, `grpc.aio` or blocking."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Unpack

from distlimit_async import Permit
from distlimit_async.integrations._extras import needs_extra
from distlimit_async.integrations._http.exchange import Exchange
from distlimit_async.integrations._http.options import Names, PerRequest, listed
from distlimit_async.integrations._http.runners import AnyLimiter, EitherLimiter
from distlimit_async.integrations._http.server import Guard
from distlimit_async.integrations._http.server_options import ONLY_FOR_HTTP, Options, takes_options

with needs_extra("grpc"):
    import grpc

    from distlimit_async.integrations._grpc_call import AsyncCall, Call, Rpc, permit_of_call

__all__ = ["RateLimitInterceptor", "Rpc", "current_permit"]

# By (request_streaming, response_streaming): where a handler keeps its method, and what makes one.
_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}

_exchange: ContextVar[Exchange | None] = ContextVar("distlimit.exchange", default=None)


def current_permit() -> Permit | None:
    """In a servicer's method, the permit of its call. None if the call was not charged."""
    return permit_of_call.get()


class RateLimitInterceptor(grpc.aio.ServerInterceptor, grpc.ServerInterceptor):
    """Charges each call once, as it starts, and ends it with RESOURCE_EXHAUSTED over the limit.

    The wait is sent as `grpc-retry-pushback-ms`, which clients with a retry policy obey. A
    `RateLimitExceeded` from a method gets the same status, also in the middle of a stream.

    The arguments are those of `asgi.RateLimitMiddleware` that do not shape an HTTP reply.
    Functions take an `Rpc`.

    Args:
        limiter: An `AsyncLimiter` on a `grpc.aio` server, and a `Limiter` on a blocking one.
        methods, exempt: Full names, such as "/grpc.health.v1.Health/Check".
        charge_if: A function of the `grpc.StatusCode` with which the method ends.

    Raises:
        TypeError, ValueError: An option would fail every call.

    Example:
        server = grpc.aio.server(interceptors=[RateLimitInterceptor(AsyncLimiter("100/minute"))])
    """

    @takes_options(*ONLY_FOR_HTTP)
    def __init__(
        self, limiter: AnyLimiter | PerRequest[AnyLimiter | None] | None, **options: Unpack[Options]
    ) -> None:
        self._guard = Guard(
            EitherLimiter(), limiter, options, without=ONLY_FOR_HTTP, read_methods=_full_names
        )

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: Any
    ) -> Any:
        """Wrap the handler that `continuation` finds for `handler_call_details`.

        On a `grpc.aio` server the result is to be awaited.
        """

        async def intercept() -> Any:
            with _shared_exchange() as exchange:
                handler = await continuation(handler_call_details)
            return self._wrapped(AsyncCall, exchange, handler_call_details.method, handler)

        if asyncio._get_running_loop() is not None:
            return intercept()
        with _shared_exchange() as exchange:
            handler = continuation(handler_call_details)
        return self._wrapped(Call, exchange, handler_call_details.method, handler)

    def _wrapped(self, kind: type[Call], exchange: Exchange, name: str, handler: Any) -> Any:
        """The call is charged in the wrapper, as only a handler gets the context, with the peer."""
        if handler is None:
            return None
        attribute, make_handler = _KINDS[handler.request_streaming, handler.response_streaming]
        call = kind(self._guard, exchange, name, handler, getattr(handler, attribute))
        return make_handler(
            call.wrapper(), handler.request_deserializer, handler.response_serializer
        )


@contextmanager
def _shared_exchange() -> Iterator[Exchange]:
    """The interceptors further in are asked for their handlers meanwhile, and get the same one."""
    token = _exchange.set(exchange := _exchange.get() or Exchange())
    try:
        yield exchange
    finally:
        _exchange.reset(token)


def _full_names(methods: Names) -> frozenset[str]:
    names = frozenset(listed("methods", methods))
    if not names or not all(re.fullmatch(r"/[^/*\s]+/[^/*\s]+", name) for name in names):
        raise ValueError(f"methods takes full names such as '/shop.Orders/Create', not {methods!r}")
    return names
