"""One call of a gRPC servicer's method under a guard, on a `grpc.aio` or a blocking server."""

import asyncio
import concurrent.futures
import inspect
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import grpc

from distlimit_async import BackendUnavailable, Permit
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._http.denial import REFUSALS, REFUSALS_FROM_APP, denial_for
from distlimit_async.integrations._http.exchange import Exchange
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.request import Request
from distlimit_async.integrations._http.runners import ASYNC, BLOCKING, Runner
from distlimit_async.integrations._http.server import Guard

T = TypeVar("T")

_DO_NOT_RETRY = -1
_LONGEST_PUSHBACK = 2**31 - 1  # It is a signed 32-bit number of milliseconds.

permit_of_call: ContextVar[Permit | None] = ContextVar("distlimit.permit", default=None)


@dataclass(frozen=True)
class Rpc:
    """One call, as the interceptor's functions are given it.

    Attributes:
        method: The full name, such as "/shop.Orders/Create".
        metadata: What the client sent. Of a repeated name, the last value.
        request: The request message, or None where the client sends a stream.
        context: The servicer context.
    """

    method: str
    metadata: dict[str, str | bytes]
    request: Any
    context: Any


class Call:
    """On a blocking server, where a method is a function or a generator."""

    _runner: Runner = BLOCKING
    _request: "_RpcRequest"
    _is_admitted = False
    _refusal: "_Status | None" = None
    _code: grpc.StatusCode | None = None  # with which the method has ended, if that is known

    def __init__(
        self, guard: Guard, exchange: Exchange, name: str, handler: Any, method: Callable[..., Any]
    ) -> None:
        self._guard, self._exchange, self._name = guard, exchange, name
        self._handler, self._method = handler, method

    def wrapper(self) -> Callable[..., Any]:
        """A function of the method's own form, from which grpc tells how to run it."""
        return self._generator if self._handler.response_streaming else self._function

    def _function(self, request: Any, context: Any) -> Any:
        try:
            with self._refusals_noted():
                self._admit_from_thread(request, context)
                with self._holding(context) as watched:
                    return self._method(request, watched)
        finally:
            self._conclude_from_thread()
        context.set_trailing_metadata(self._status().trailing_metadata)
        context.abort(self._status().code, self._status().details)

    def _generator(self, request: Any, context: Any) -> Iterator[Any]:
        try:
            with self._refusals_noted():
                self._admit_from_thread(request, context)
                with self._holding(context) as watched:
                    yield from self._method(request, watched)
                    return
        finally:
            self._conclude_from_thread()
        # From a thread, `abort` would overtake the messages that `grpc.aio` has yet to send.
        context.set_code(self._status().code)
        context.set_details(self._status().details)
        context.set_trailing_metadata(self._status().trailing_metadata)

    async def _admit(self, request: Any, context: Any) -> Hold | None:
        message = None if self._handler.request_streaming else request
        metadata = dict(context.invocation_metadata() or ())
        self._request = _RpcRequest(Rpc(self._name, metadata, message, context), self._exchange)
        self._request.runner = self._runner
        charge = await self._guard.admit(self._request)
        self._is_admitted = True
        return charge.hold if charge else None

    def _admit_from_thread(self, request: Any, context: Any) -> None:
        hold = run_blocking(self._admit(request, context))
        if hold and self._handler.response_streaming:
            # If the client goes away, grpc drops a generator without closing it.
            context.add_callback(lambda: self._release(hold))

    async def _conclude(self) -> None:
        if self._refusal:  # The status leaves at once, before the layers outside could see it.
            await self._request.conclude(self._refusal.code, for_all_layers=True)
        elif self._code:
            await self._request.conclude(self._code)

    def _conclude_from_thread(self) -> None:
        if self._exchange.needs_reply and (self._refusal or self._code):
            self._from_thread(self._conclude())

    def _from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return run_blocking(work)

    def _release(self, hold: Hold) -> None:
        hold.release_blocking(BLOCKING)

    def _status(self) -> "_Status":
        assert self._refusal is not None
        return self._refusal

    @contextmanager
    def _holding(self, context: Any) -> Iterator[Any]:
        """Hold the permit for as long as the method runs. Yields the context to give that."""
        charge, outer_permit = self._request.charge, permit_of_call.get()
        permit_of_call.set(charge.permit if charge else outer_permit)
        watched = _WatchedContext(context) if self._guard.charge_if else None
        try:
            yield watched or context
            self._code = grpc.StatusCode.OK
        finally:
            self._code = (watched and watched.given_code) or self._code
            permit_of_call.set(outer_permit)  # `reset` fails where another task closes a generator.
            if charge and charge.hold:
                self._release(charge.hold)
        # The time of a stream depends on the client.
        streams = self._handler.request_streaming or self._handler.response_streaming
        if self._request.stopwatch is not None and not streams:
            self._request.stopwatch.stop()

    @contextmanager
    def _refusals_noted(self) -> Iterator[None]:
        """Swallow a limiter's refusal, and leave the status that it calls for in `_refusal`."""
        try:
            yield
        except REFUSALS as error:
            if self._is_admitted and not isinstance(error, REFUSALS_FROM_APP):
                raise
            self._request.deny(denial_for(error))
            self._refusal = _status_for(error)
        except concurrent.futures.CancelledError:
            if self._is_admitted:
                raise
            self._refusal = _Status(grpc.StatusCode.CANCELLED, "the client has gone", ())


class AsyncCall(Call):
    """On a `grpc.aio` server, where a method may also be a coroutine or an async generator."""

    _runner = ASYNC

    def __init__(
        self, guard: Guard, exchange: Exchange, name: str, handler: Any, method: Callable[..., Any]
    ) -> None:
        super().__init__(guard, exchange, name, handler, method)
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()  # which grpc cancels if the client goes away

    def wrapper(self) -> Callable[..., Any]:
        if inspect.isasyncgenfunction(self._method):
            return self._async_generator
        return self._coroutine if inspect.iscoroutinefunction(self._method) else super().wrapper()

    async def _coroutine(self, request: Any, context: Any) -> Any:
        try:
            with self._refusals_noted():
                await self._admit(request, context)
                with self._holding(context) as watched:
                    return await self._method(request, watched)
        finally:
            await self._conclude()
        await context.abort(*self._status())

    async def _async_generator(self, request: Any, context: Any) -> AsyncIterator[Any]:
        try:
            with self._refusals_noted():
                if hold := await self._admit(request, context):
                    # If the client goes away, grpc may drop a generator without closing it.
                    context.add_done_callback(hold.start_release)
                with self._holding(context) as watched:
                    async with aclosing(self._method(request, watched)) as responses:
                        async for response in responses:
                            yield response
                    return
        finally:
            await self._conclude()
        await context.abort(*self._status())

    def _admit_from_thread(self, request: Any, context: Any) -> None:
        self._from_thread(self._admit_for_thread(request, context))

    async def _admit_for_thread(self, request: Any, context: Any) -> None:
        """A thread is not told that its client has gone, and a stream's is never run again."""
        admitting = asyncio.current_task()
        assert admitting is not None
        self._when_over(admitting.cancel)
        if (hold := await self._admit(request, context)) and self._handler.response_streaming:
            self._when_over(hold.start_release)

    def _from_thread(self, work: Coroutine[Any, Any, T]) -> T:
        """grpc runs plain methods in its thread pool, but the limiter belongs on the loop."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _release(self, hold: Hold) -> None:
        self._loop.call_soon_threadsafe(hold.start_release)

    def _when_over(self, callback: Callable[[], object]) -> None:
        task = self._task
        # A task that has ended by itself was one that an outer interceptor made, not the call's.
        if task is not None and (task.cancelling() or not task.done()):
            task.add_done_callback(lambda _: callback())


class _WatchedContext:
    """A servicer context that remembers the status which it is given, as not all of grpc's do."""

    given_code: grpc.StatusCode | None = None

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: grpc.StatusCode) -> None:
        self.given_code = code
        self._context.set_code(code)

    def abort(self, code: grpc.StatusCode, *args: Any, **kwargs: Any) -> Any:
        self.given_code = code
        return self._context.abort(code, *args, **kwargs)

    def abort_with_status(self, status: grpc.Status) -> Any:
        self.given_code = status.code
        return self._context.abort_with_status(status)


class _Status(NamedTuple):
    """The arguments of a context's `abort`."""

    code: grpc.StatusCode
    details: str
    trailing_metadata: tuple[tuple[str, str], ...]


def _status_for(error: Exception) -> _Status:
    denial = denial_for(error)
    seconds = denial.retry_after if denial.decision is None else denial.decision.retry_after
    pushback = _DO_NOT_RETRY
    if seconds is not None and seconds < math.inf:
        pushback = math.ceil(min(round(seconds * 1000, 3), _LONGEST_PUSHBACK))
    outage = isinstance(error, BackendUnavailable)
    code = grpc.StatusCode.UNAVAILABLE if outage else grpc.StatusCode.RESOURCE_EXHAUSTED
    return _Status(code, denial.problem["detail"], (("grpc-retry-pushback-ms", str(pushback)),))


class _RpcRequest(Request):
    framework = "grpc"
    routed = True
    shows_limits = False
    native: Rpc

    def method(self) -> str:
        return "RPC"

    def matched_method(self) -> str:
        return self.native.method

    def path(self) -> str:
        return self.native.method

    def peer(self) -> str | None:
        # It is like "ipv4:192.0.2.1:5000", "ipv6:%5B::1%5D:5000" or "unix:/run/app".
        scheme, _, address = unquote(self.native.context.peer()).partition(":")
        return address if scheme in ("ipv4", "ipv6") else None

    def header(self, name: str) -> str | None:
        metadata = self.native.context.invocation_metadata() or ()
        values = [value for each, value in metadata if each == name]
        return ",".join(values) if values else None
