"""Keeps one link to a store for each event loop, and none across a fork."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary, finalize, ref

from distlimit_async._core.forks import notice_fork, restart_after_fork
from distlimit_async.errors import BackendMisconfigured


class LoopLink(Protocol):
    """Carries the calls that are made on one event loop."""

    loop: asyncio.AbstractEventLoop

    async def aclose(self) -> None:
        """Finish those calls, and let go of what it holds."""


L = TypeVar("L", bound=LoopLink)

_A_DAY = 86_400

# A forked child must not let its parent's links be collected: that would close their sockets'
# registrations in the poller, which the two processes share.
_inherited: list[object] = []


class _Owner(Generic[L]):
    """Makes a link the property of its loop, so that the two end together.

    Only a timer of the loop refers to this strongly. If the backend did, a loop that is dropped
    without `close()` could never be collected, and its descriptors would stay open.
    """

    def __init__(self, link: L) -> None:
        self.link, self.loop = link, link.loop
        self.is_open = True
        self._renew()
        self._closer: AsyncGenerator[None, None] | None = self._close_at_shutdown()
        with suppress(StopIteration):
            self._closer.asend(None).send(None)  # to its `yield`

    async def aclose(self) -> None:
        if self._closer:
            await self._closer.aclose()

    def close_soon(self) -> None:
        """From any thread. A loop closes an async generator that is no longer referred to."""
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(setattr, self, "_closer", None)

    def _renew(self) -> None:
        self._timer = self.loop.call_later(_A_DAY, self._renew, context=contextvars.Context())

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators as it shuts down, which no other hook reveals."""
        try:
            yield
        finally:
            self.is_open = False
            self._timer.cancel()
            await self.link.aclose()


class PerLoop(Generic[L]):
    def __init__(self, make: Callable[[], L], backend: str) -> None:
        """`make` is called on each loop that needs a link. `backend` is a name for messages."""
        self._make, self._backend = make, backend
        self._owners: WeakValueDictionary[int, _Owner[L]] = WeakValueDictionary()  # by id of loop
        self._last_used: Callable[[], _Owner[L] | None] = lambda: None
        finalize(self, _close_all_soon, self._owners).atexit = False
        restart_after_fork(self)

    @property
    def open(self) -> dict[asyncio.AbstractEventLoop, L]:
        return {owner.loop: owner.link for owner in _alive(self._owners) if owner.is_open}

    def if_open(self) -> L | None:
        """The running loop's link, if there is such a loop and it has one."""
        try:
            return self.open.get(asyncio.get_running_loop())
        except RuntimeError:
            return None

    def current(self) -> L:
        """The running loop's link, which this opens if need be."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            message = f"{self._backend} runs on asyncio only, not on trio"
            raise BackendMisconfigured(message) from None
        owner = self._last_used()
        if owner is None or owner.loop is not loop or not owner.is_open:
            notice_fork()
            owner = self._owners.get(id(loop))
            if owner is None or not owner.is_open:
                owner = self._owners[id(loop)] = _Owner(self._make())
            self._last_used = ref(owner)
        return owner.link

    async def aclose(self) -> None:
        """Close the running loop's link. Other loops close theirs when they end."""
        if owner := self._owners.pop(id(asyncio.get_running_loop()), None):
            await owner.aclose()

    def _start_afresh(self) -> None:
        _inherited.append(_alive(self._owners))
        self._owners.clear()
        self._last_used = lambda: None


def _alive(owners: WeakValueDictionary[int, _Owner[L]]) -> list[_Owner[L]]:
    """A copy, as other threads may add to them."""
    return [owner for weak in owners.valuerefs() if (owner := weak())]


def _close_all_soon(owners: WeakValueDictionary[int, _Owner[L]]) -> None:
    """The backend was dropped without being closed."""
    for owner in _alive(owners):
        owner.close_soon()
