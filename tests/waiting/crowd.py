"""Waiters in virtual time."""

import asyncio
from collections import Counter
from contextlib import contextmanager

from distlimit_async import PostgresBackend, RedisBackend
from distlimit_async.backends.background import Job, background
from distlimit_async.backends.sql.backend import SQLBackend
from distlimit_async.testing import ManualClock
from tests.support.timeline import START
from tests.waiting.paces import period_of, step_for
from tests.waiting.tap import Tap

MOST_ROUNDS = 5_000  # at one instant, so that a livelock fails and does not hang


class BookingClock(ManualClock):
    """A manual clock under which waiters are booked ahead, as they are in real time."""

    horizon = 100_000


class RealisticClock(BookingClock):
    """A manual clock that waiters take for a real one."""

    is_real = True


async def idle():
    """Return when no task can do anything until the clock moves or a server answers."""
    loop = asyncio.get_running_loop()
    for _ in range(MOST_ROUNDS):
        await asyncio.sleep(0)
        if not loop._ready:
            return
    raise AssertionError("the tasks keep waking each other while the clock stands still")


async def quiet(backend):
    """Return when no task can do anything until the clock moves."""
    for _ in range(MOST_ROUNDS):
        await idle()
        links = backend._links.open.values() if isinstance(backend, RedisBackend) else ()
        pipes = [pipe for link in links for pipe in link.pipes.values()]
        batchers = backend._loops.open.values() if isinstance(backend, SQLBackend) else ()
        if not all(batcher.is_idle for batcher in batchers):
            loop = asyncio.get_running_loop()
            own = [batcher for batcher in batchers if batcher.loop is loop and not batcher.is_idle]
            await (own[0].aclose() if own else asyncio.sleep(0.001))
        elif busy := [pipe for pipe in pipes if not pipe.is_idle]:
            await busy[0].drain()
        elif any(_is_subscribing(pipe.subscriber) for pipe in pipes) or _will_listen(backend):
            await asyncio.sleep(0.001)  # Once it listens, it has every waiter ask again.
        else:
            return
    raise AssertionError("the tasks keep calling the backend while the clock stands still")


def _is_subscribing(subscriber):
    return subscriber is not None and not subscriber.is_listening and not subscriber._retry


def _will_listen(backend):
    if not isinstance(backend, PostgresBackend):
        return False
    background.run(Job(lambda: asyncio.sleep(0)))  # It may have yet to hear that it is to start.
    return backend._shared.database._listener._state.name == "STARTING"


class Crowd:
    """Calls `acquire` in named tasks. `served` has when each returned, in order; `failed`, why.

    Make it before the limiters, or it cannot count or fail their calls.
    """

    def __init__(self, backend):
        self.backend, self.clock = backend, backend.clock
        self.tasks, self.served, self.failed = {}, {}, {}
        self.turns = Counter()  # of those who keep calling, by name
        self._tap = Tap(backend)

    @property
    def now(self):
        return round(self.clock() - START, 6)

    def add(self, name, limiter, key="k", **options):
        async def call():
            try:
                permit = await limiter.acquire(key, **options)
            except Exception as error:
                self.failed[name] = self.now, error
            else:
                self.served[name] = self.now
                return permit

        self.tasks[name] = asyncio.create_task(call())

    async def join(self, names, limiter, key="k", **options):
        """These arrive one after another."""
        for name in names:
            self.add(name, limiter, key, **options)
            await self.run()

    async def keep_calling(self, name, limiter, key="k", *, tasks=3, **options):
        """Start tasks that each call again as soon as they are served. See `turns`."""

        async def calls():
            while True:
                await limiter.acquire(key, **options)
                self.turns[name] += 1

        for _ in range(tasks):
            self.tasks[name, len(self.tasks)] = asyncio.create_task(calls())
        await self.run()

    async def stop_calling(self, name):
        await self.cancel(*(task for task in self.tasks if type(task) is tuple and task[0] == name))

    async def run_periods(self, strategy, periods):
        """Run for this many of the strategy's periods, and return the turns taken in them."""
        before = self.turns.copy()
        await self.run(periods * period_of(strategy), step_for(strategy))
        return self.turns - before

    async def run(self, seconds=0, step=0.25):
        await quiet(self.backend)
        for _ in range(round(seconds / step)):
            self.clock.advance(step)
            await quiet(self.backend)

    async def cancel(self, *names):
        for name in names:
            self.tasks[name].cancel()
        await self.run()

    async def disperse(self):
        await self.cancel(*self.tasks)
        assert all(task.done() for task in self.tasks.values())
        for task in self.tasks.values():
            if not task.cancelled():
                task.result()  # Raises the error of a task that was to keep calling.

    def count_calls(self):
        """A list that gains the verb of each backend call from now on."""
        self._tap.calls = []
        return self._tap.calls

    @contextmanager
    def outage(self):
        """Within this block, no call reaches the backend."""
        self._tap.is_down = True
        try:
            yield
        finally:
            self._tap.is_down = False

    async def kill(self, *names):
        """These waiters vanish with no word to the store, as they do when their process dies."""
        with self.outage():
            await self.cancel(*names)
