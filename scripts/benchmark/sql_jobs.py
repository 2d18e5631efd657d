"""The workers' jobs for `sql`. Each yields its admissions a second, by turn."""

import asyncio
import itertools
import time

ROOM = 10**9  # No call is over the limit.


async def _turns(call, tasks):
    async def keep_calling(until):
        admitted = 0
        while time.perf_counter() < until:
            admitted += bool(await call())
        return admitted

    while not await call():  # The first call connects.
        pass
    seconds = yield
    while True:
        start = time.perf_counter()
        counts = await asyncio.gather(*(keep_calling(start + seconds) for _ in range(tasks)))
        seconds = yield sum(counts) / (time.perf_counter() - start)


def ours(url, tasks, keys):
    """With no `tasks`, one thread calls the blocking limiter."""
    from distlimit_async import AsyncLimiter, Limiter, backend_from_url

    kind = AsyncLimiter if tasks else Limiter
    limiter = kind(f"{ROOM}/s", backend_from_url(url, timeout=30), name=f"{keys} keys")
    names = itertools.cycle(map(str, range(keys)))

    async def blocking_call():
        return limiter.try_acquire(next(names))

    return _turns(
        (lambda: limiter.try_acquire(next(names))) if tasks else blocking_call, tasks or 1
    )


def pyrate(url, tasks, keys):
    """Its bucket is one count, whatever the key."""
    import pyrate_limiter as lib
    from psycopg_pool import ConnectionPool

    rates = [lib.Rate(ROOM, lib.Duration.SECOND)]
    has_file_lock = url.startswith("sqlite")
    if has_file_lock:  # It comes with WAL and synchronous=NORMAL, and works only if waited for.
        path = url.removeprefix("sqlite:///") + "-peer"
        bucket = lib.SQLiteBucket.init_from_file(rates, db_path=path, use_file_lock=True)
    else:
        bucket = lib.PostgresBucket(ConnectionPool(url, open=True), "peer", rates)
    limiter = lib.Limiter(bucket)

    async def call():  # Both buckets block, so `try_acquire_async` would only add a lock.
        return limiter.try_acquire("k", blocking=has_file_lock)

    return _turns(call, tasks or 1)
