"""Using either kind of limiter from an async test."""

import asyncio
import inspect

from distlimit_async import Concurrency

ONE_SLOT = {"running": Concurrency(1)}


async def done(result):
    """The result of a verb of either kind of limiter or permit."""
    return await result if inspect.isawaitable(result) else result


async def queued(limiter, coroutine):
    """Start a request, and check that it has to wait."""
    task = asyncio.ensure_future(coroutine)
    async with asyncio.timeout(30):
        while not (limiter.waiters or task.done()):
            await asyncio.sleep(0.001)
    assert not task.done()
    return task


async def slots_in_use(limiter, key):
    status = (await done(limiter.peek(key, cost=0))).limits["running"]
    return status.capacity - status.remaining


async def released(limiter, key):
    """Wait until no slot is in use, where a server releases just after its client has the reply."""
    async with asyncio.timeout(30):
        while await slots_in_use(limiter, key):
            await asyncio.sleep(0.001)


async def until(is_so):
    async with asyncio.timeout(30):
        while not is_so():
            await asyncio.sleep(0.001)


async def comes_to(value, function, *arguments):
    """Wait until an async function gives this value, which a task or a finalizer brings about."""
    async with asyncio.timeout(30):
        while await function(*arguments) != value:
            await asyncio.sleep(0.001)
