"""An outgoing request of httpx or httpx2, async or blocking."""

import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import anyio

from distlimit_async import Permit
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._http.body import Body
from distlimit_async.integrations._http.client import OutgoingRequest
from distlimit_async.integrations._http.turn import Turn

_NO_CONNECTION = (
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "ProxyError",
    "UnsupportedProtocol",
)


class _Request(OutgoingRequest[Any]):
    def __init__(self, request: Any, transport: Any) -> None:
        self.native = request
        self._transport = transport
        library = library_of(request)
        self.tells_turn = type(transport) in (library.HTTPTransport, library.AsyncHTTPTransport)

    def host(self) -> str:
        host: str = self.native.url.host
        return host

    def is_repeatable(self) -> bool:
        return isinstance(self.native.stream, library_of(self.native).ByteStream)

    def was_never_sent(self, error: BaseException) -> bool:
        library = library_of(self.native)
        return isinstance(error, tuple(getattr(library, name) for name in _NO_CONNECTION))

    def head(self, response: Any) -> tuple[int, Iterable[tuple[str, str]]]:
        return response.status_code, response.headers.items()

    def leave(self, permit: Permit, response: Any) -> None:
        response.extensions["permit"] = permit
        response.request = self.native  # The client would set this too late for `settle`.

    @contextmanager
    def _traced(self, trace: Callable[[str, Any], Any]) -> Iterator[None]:
        """The first step that httpcore traces comes once its pool has given a connection."""
        extensions = self.native.extensions
        self.native.extensions = {**extensions, "trace": trace}
        try:
            yield
        finally:
            self.native.extensions = extensions


class AsyncRequest(_Request):
    async def send(self, turn: Turn | None) -> Any:
        theirs = self.native.extensions.get("trace")

        async def trace(step: str, details: Any) -> None:
            nonlocal turn
            if leaving := turn:
                turn = None
                await leaving.leave()
            if theirs:
                await theirs(step, details)

        with self._traced(trace):
            return await self._transport.handle_async_request(self.native)

    async def read_refusal(self, response: Any) -> None:
        with suppress(library_of(self.native).RequestError):
            await response.aread()

    async def watch(self, response: Any, body: Body) -> None:
        if response.is_closed:  # It was made with all of its content.
            return await body.end()
        kind = _stream_type(_WatchedAsyncStream, library_of(self.native).AsyncByteStream)
        response.stream = kind(response.stream, body)
        if body.is_to_settle:
            response.aread = partial(body.reading_whole_async, response.aread)

    async def discard(self, response: Any) -> None:
        with anyio.CancelScope(shield=True):
            await response.aclose()


class BlockingRequest(_Request):
    async def send(self, turn: Turn | None) -> Any:
        theirs = self.native.extensions.get("trace")

        def trace(step: str, details: Any) -> None:
            nonlocal turn
            if leaving := turn:
                turn = None
                run_blocking(leaving.leave())
            if theirs:
                theirs(step, details)

        with self._traced(trace):
            return self._transport.handle_request(self.native)

    async def read_refusal(self, response: Any) -> None:
        with suppress(library_of(self.native).RequestError):
            response.read()

    async def watch(self, response: Any, body: Body) -> None:
        if response.is_closed:
            return await body.end()
        kind = _stream_type(_WatchedStream, library_of(self.native).SyncByteStream)
        response.stream = kind(response.stream, body)
        if body.is_to_settle:
            response.read = partial(body.reading_whole, response.read)

    async def discard(self, response: Any) -> None:
        response.close()


class _WatchedAsyncStream:
    """A stream can be read only once, so it also ends when its reader fails or is dropped."""

    def __init__(self, stream: Any, body: Body) -> None:
        self._stream, self._body = stream, body

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._body.to_its_end_async(self._stream, self._body.reads)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._body.end()


class _WatchedStream:
    def __init__(self, stream: Any, body: Body) -> None:
        self._stream, self._body = stream, body

    def __iter__(self) -> Iterator[bytes]:
        return self._body.to_its_end(self._stream, self._body.reads)

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._body.end_blocking()


@cache
def _stream_type(ours: type, base: type) -> type:
    """A client accepts only a stream that derives from its own library's base class."""
    return type(ours.__name__, (ours, base), {})


def library_of(request: Any) -> ModuleType:
    return sys.modules[type(request.url).__module__.partition(".")[0]]
