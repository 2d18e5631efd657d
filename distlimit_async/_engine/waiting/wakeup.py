"""How a waiter sleeps: until a time, or until any thread wakes it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from distlimit_async._core.clock import Clock, ManualClock, is_time_frozen
from distlimit_async._core.threads import Sleeper, thread_id
from distlimit_async._engine.waiting.budget import Budget, budgets
from distlimit_async.backends.background import background
from distlimit_async.units import DAY, SECOND


class Wakeup(ABC):
    """A wake-up is remembered until the next sleep, so none is lost between a look and a sleep."""

    __slots__ = ()

    # Whether others run, and may call for it, between the backend's answer and its sleep.
    is_thread = False

    @abstractmethod
    def wake(self) -> None:
        """End the sleep. This takes no lock, and any thread may call it."""

    async def sleep(self, clock: Clock, until: int | None) -> None:
        """Sleep until woken, or until `clock.steady()` reaches `until`."""
        if until is None:
            await self._sleep(None)
        elif isinstance(clock, ManualClock):
            with clock.alarm(until, self.wake):
                await self._sleep(None)
        else:
            # Each system has its own longest timeout, and waking early is harmless.
            await self._sleep(min(max(until - clock.steady(), 0), DAY) / SECOND)
        await self.let_others_run()

    @abstractmethod
    async def _sleep(self, seconds: float | None) -> None: ...

    @classmethod  # noqa: B027
    async def let_others_run(cls) -> None:
        """Return when a waiter may take its next step: see budget.py."""

    @property
    def loop(self) -> object:
        """The event loop that it sleeps on, if any."""
        return None

    @property
    def abandoned(self) -> bool:
        """Whether the sleeper will never run again."""
        return False


class TaskWakeup(Wakeup):
    """The wake-up of a task, on asyncio or trio."""

    __slots__ = ("_end_sleep", "_loop", "_thread", "_woken")

    def __init__(self) -> None:
        self._loop = _running_loop()
        self._thread = thread_id()
        self._end_sleep: Callable[[], None] | None = None
        self._woken = False

    def wake(self) -> None:
        self._woken = True
        if (end_sleep := self._end_sleep) is None:
            return
        with suppress(RuntimeError):  # its loop has closed
            if thread_id() == self._thread:
                end_sleep()
            elif isinstance(self._loop, asyncio.AbstractEventLoop):
                self._loop.call_soon_threadsafe(end_sleep)
            else:
                self._loop.run_sync_soon(end_sleep)

    async def _sleep(self, seconds: float | None) -> None:
        # On asyncio a cancel scope would also swallow a `Task.cancel` that came in the same
        # iteration as its deadline, so there the alarm is a timer.
        timer = None
        if seconds is not None and is_time_frozen():  # So are its own loop's timers.
            background.call(lambda: asyncio.get_running_loop().call_later(seconds, self.wake))
        try:
            if isinstance(self._loop, asyncio.AbstractEventLoop):
                future = self._loop.create_future()
                self._end_sleep = partial(_resolve, future)
                if not self._woken:
                    timer = None if seconds is None else self._loop.call_later(seconds, self.wake)
                    await future
            else:
                event = anyio.Event()
                self._end_sleep = event.set
                if not self._woken:
                    with anyio.move_on_after(seconds):
                        await event.wait()
        finally:
            self._end_sleep, self._woken = None, False
            if timer is not None:
                timer.cancel()

    @classmethod
    async def let_others_run(cls) -> None:
        loop = _running_loop()
        if (budget := budgets.get(id(loop))) is None:
            is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
            budget = budgets[id(loop)] = Budget(
                loop.call_soon if is_asyncio else loop.run_sync_soon
            )
        if budget.is_spent:
            budget.defer((later := cls()).wake)
            await later._sleep(None)
        budget.spend()

    @property
    def loop(self) -> object:
        return self._loop

    @property
    def abandoned(self) -> bool:
        return isinstance(self._loop, asyncio.AbstractEventLoop) and self._loop.is_closed()


class ThreadWakeup(Wakeup):
    """The wake-up of a thread, or of one of gevent's greenlets. Its `sleep` blocks."""

    __slots__ = ("_sleeper",)

    is_thread = True

    def __init__(self) -> None:
        self._sleeper = Sleeper()

    def wake(self) -> None:
        self._sleeper.wake()

    async def _sleep(self, seconds: float | None) -> None:
        self._sleeper.sleep(seconds)


def _running_loop() -> Any:
    """asyncio's loop, or trio's token."""
    return asyncio._get_running_loop() or anyio.lowlevel.current_token().native_token


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
