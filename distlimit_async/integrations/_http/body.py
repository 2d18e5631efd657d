"""What has to wait for the end of a response's body: its slots, and its settlement."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.runners import Runner


class ResponseNotRead(Exception):
    """A function wants a body that is the caller's to read. httpx raises its own of this name."""


@contextmanager
def unreadable(response: object, method: str) -> Iterator[None]:
    """Meanwhile, the method that reads the body raises instead."""

    def refuse(*_: object) -> None:
        raise ResponseNotRead

    members = vars(response)
    own, members[method] = members.get(method), refuse
    try:
        yield
    finally:
        del members[method]
        members.update({method: own} if own else {})


class Reads:
    """Put around each read. It is in use if one is under way, or has been since the last look."""

    under_way = finished = 0

    def __enter__(self) -> None:
        self.under_way += 1

    def __exit__(self, *_: object) -> None:
        self.under_way -= 1
        self.finished += 1

    def progress(self) -> object:
        return object() if self.under_way else self.finished


class Body:
    """It can end in several ways, and the first one counts.

    Attributes:
        gathering: Put around code that gathers what `settle` needs, and then call `end`. A library
            closes its response before it keeps the content, which is too early to settle.
    """

    def __init__(
        self, runner: Runner, hold: Hold | None, settle: Callable[[], Awaitable[object]] | None
    ) -> None:
        self._runner, self.hold, self._settle = runner, hold, settle
        self.reads, self.gathering = Reads(), Reads()
        if hold:
            hold.renew_only_with(self.reads.progress)

    @property
    def is_to_settle(self) -> bool:
        return self._settle is not None

    async def end(self) -> None:
        if self.hold:
            await self.hold.release(self._runner)
        if not self.gathering.under_way:
            settle, self._settle = self._settle, None
            if settle:
                await settle()

    def end_blocking(self) -> None:
        run_blocking(self.end())

    def to_its_end(
        self, chunks: Iterable[bytes], around: AbstractContextManager[None]
    ) -> Iterator[bytes]:
        """The same chunks. The body ends when they do, when they fail, or when this is dropped."""
        try:
            iterator = iter(chunks)
            while True:
                with around:
                    chunk = next(iterator, None)
                if chunk is None:
                    return
                yield chunk
        finally:
            self.end_blocking()

    async def to_its_end_async(
        self, chunks: AsyncIterable[bytes], around: AbstractContextManager[None]
    ) -> AsyncIterator[bytes]:
        try:
            iterator = aiter(chunks)
            while True:
                with around:
                    chunk = await anext(iterator, None)
                if chunk is None:
                    return
                yield chunk
        finally:
            await self.end()

    def reading_whole(self, read: Callable[[], bytes]) -> bytes:
        try:
            with self.gathering:
                return read()
        finally:
            self.end_blocking()

    async def reading_whole_async(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        try:
            with self.gathering:
                return await read()
        finally:
            await self.end()
