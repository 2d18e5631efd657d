"""Keeps a request's slots until its response is over, which may be long after its handler."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Generic, TypeVar
from weakref import finalize

from distlimit_async._core.stepping import run_blocking
from distlimit_async._engine.blocking import BlockingPermit
from distlimit_async._engine.nesting import Form
from distlimit_async._engine.permit import Permit, holds_slots
from distlimit_async.integrations._http.runners import Runner

Chunk = TypeVar("Chunk")


class Hold:
    """A permit with slots. A response can end in several ways, and the first one releases it."""

    def __init__(self, permit: Permit) -> None:
        assert permit._slots is not None
        self._permit: Permit | None = permit
        self._holding = permit._slots.holding
        # A server may drop a response without closing it, as Werkzeug's does after a hang-up.
        self._if_dropped = None
        if isinstance(permit, BlockingPermit):
            self._if_dropped = finalize(self, permit.release)
            self._if_dropped.atexit = False

    @classmethod
    def of(cls, permit: Permit | None) -> "Hold | None":
        """None if there is nothing to release, so that such a response is left as it is."""
        return cls(permit) if permit is not None and holds_slots(permit) else None

    def lend(self) -> None:
        """From now a `throttle` in this task or thread uses these slots, as inside another."""
        self._holding.form = Form.BODY
        self._holding.move_here()

    def stop_lending(self) -> None:
        self._holding.form = Form.PERMIT

    def renew_only_with(self, progress: Callable[[], object]) -> None:
        if self._permit is not None and self._permit._slots is not None:
            self._permit._slots.renew_only_with(progress)

    async def release(self, runner: Runner) -> None:
        if (permit := self._take()) is not None:
            await runner.call(permit.release)

    def release_blocking(self, runner: Runner) -> None:
        run_blocking(self.release(runner))

    def start_release(self, *_: object) -> None:
        """For a callback on the event loop. It is sent before any later call from that loop."""
        if (permit := self._take()) is not None and permit._slots is not None:
            permit._slots.start_release()

    def _take(self) -> Permit | None:
        permit, self._permit = self._permit, None
        if self._if_dropped:
            self._if_dropped.detach()
        return permit


class HeldBody(Generic[Chunk]):
    """A blocking body, which releases when it ends, fails or is closed."""

    def __init__(self, body: Iterable[Chunk], hold: Hold, runner: Runner) -> None:
        self._body, self._hold, self._runner = body, hold, runner
        self._chunks: Iterator[Chunk] | None = None

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)
        except BaseException:  # which includes its end
            self._hold.release_blocking(self._runner)
            raise

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._hold.release_blocking(self._runner)


async def held_chunks(
    body: AsyncIterable[Chunk], hold: Hold, runner: Runner
) -> AsyncIterator[Chunk]:
    """An async body, which releases when it ends or fails."""
    try:
        async for chunk in body:
            yield chunk
    finally:
        await hold.release(runner)
