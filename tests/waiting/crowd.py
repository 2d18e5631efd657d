"""Waiters in virtual time."""

import asyncio

from distlimit_async import RedisBackend
from distlimit_async.testing import ManualClock
from tests.support.timeline import START


class BookingClock(ManualClock):
    """A manual clock under which waiters are booked ahead, as they are in real time."""

    horizon = 100_000


async def quiet(backend):
    """Return when no task can do anything until the clock moves."""
    loop = asyncio.get_running_loop()
    while True:
        await asyncio.sleep(0)
        if loop._ready:
            continue
        links = backend._links.open.values() if isinstance(backend, RedisBackend) else ()
        busy = [pipe for link in links for pipe in link.pipes.values() if not pipe.is_idle]
        if not busy:
            return
        await busy[0].drain()


class Crowd:
    """Calls `acquire` in named tasks. `served` has when each returned, in order; `failed`, why."""

    def __init__(self, backend):
        self.backend, self.clock = backend, backend.clock
        self.tasks, self.served, self.failed = {}, {}, {}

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

    def count_calls(self):
        """A list that gains each backend call from now on, apart from a call's first attempt."""
        calls, run = [], self.backend.run
        self.backend.run = lambda call: calls.append(call) or run(call)
        return calls
