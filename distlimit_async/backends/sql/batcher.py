"""Gathers one event loop's calls into transactions.

1. There is no timer. The calls made in one iteration of the loop leave together as it ends.
2. One batch runs at a time, so calls run in the order they were made. Two would only wait for each
   other's locks.
3. A batch that may have been committed is never run again.
"""

import asyncio
import contextvars
from collections.abc import Callable
from typing import NamedTuple

from distlimit_async._core.clock import Clock
from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.probes import Prober
from distlimit_async.backends.sql.batch import Batch, SQLRequest
from distlimit_async.backends.sql.database import Database
from distlimit_async.backends.sql.workspace import Workspace
from distlimit_async.errors import BackendUnavailable, LimiterError

_LARGEST_BATCH = 128  # A larger one saves little, and keeps the locks from other processes.


class Shared(NamedTuple):
    """What all the batchers and counts of one backend have in common."""

    database: Database
    workspace: Workspace
    breaker: Breaker
    prober: Prober
    clock: Clock | None  # None for the database's
    claimants: dict[int, Callable[[], None]]


class Batcher:
    """The calls that wait for a transaction, and those in one."""

    def __init__(self, shared: Shared) -> None:
        self.loop = asyncio.get_running_loop()
        self._shared, self._down = shared, shared.breaker.down
        self._context = contextvars.Context()  # A batch serves no one caller's request or trace.
        self._queue: list[SQLRequest] = []
        self._batch: Batch | None = None
        self._is_busy = False  # A batch is running, or a flush is due.
        self._idle = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        return not self._is_busy

    def submit(self, request: SQLRequest) -> None:
        if self._down and not request.is_probe:
            self._shared.breaker.admit(self._shared.database.name)
        self._queue.append(request)
        if not self._is_busy:
            self._is_busy = True
            self.loop.call_soon(self._flush, context=self._context)

    async def aclose(self) -> None:
        """Wait until every call has its answer or its error."""
        while self._is_busy:
            self._idle.clear()
            await self._idle.wait()

    def _flush(self) -> None:
        requests: list[SQLRequest] = []
        while self._queue and not requests:
            requests = [each for each in self._queue[:_LARGEST_BATCH] if each.is_wanted()]
            del self._queue[:_LARGEST_BATCH]
        if requests:
            self._batch = Batch(requests, self._shared.workspace, self._shared.clock)
            self._shared.database.run(self._batch, self._finished)
        else:
            self._rest()

    def _finished(self, error: LimiterError | None) -> None:
        batch, self._batch = self._batch, None
        assert batch is not None
        if error is None:
            self._deliver(batch)
        else:
            self._fail(batch, error)
        if self._queue:
            # This runs after those just answered have made their next calls.
            self.loop.call_soon(self._flush, context=self._context)
        else:
            self._rest()

    def _rest(self) -> None:
        self._is_busy = False
        self._idle.set()

    def _deliver(self, batch: Batch) -> None:
        for request, result in zip(batch.requests, batch.results, strict=True):
            if isinstance(result, Exception):
                request.fail(result)
            elif undoing := request.succeed(result):
                (unheeded := self.loop.create_future()).cancel()
                self._queue.insert(0, SQLRequest.adjusting(unheeded, request.program, undoing))
        if batch.woken:  # This comes after the answers, which tell waiters their claims.
            self.loop.call_soon(self._wake, batch.woken, context=self._context)
        if self._down and not all(request.is_probe for request in batch.requests):
            self._shared.breaker.recovered(self._shared.database.name)

    def _wake(self, claims: list[int]) -> None:
        for claim in claims:
            if wake := self._shared.claimants.get(claim):
                wake()

    def _fail(self, batch: Batch, error: LimiterError) -> None:
        """The calls that wait fail too, or each batch of them would wait for its own timeout."""
        waiting, self._queue = self._queue, []
        is_outage = isinstance(error, BackendUnavailable)
        may_have_run = isinstance(error, BackendUnavailable) and error._may_have_run
        for request in batch.requests:
            request.fail(error, may_have_run)
        for request in waiting:
            request.fail(error)
        breaker, name = self._shared.breaker, self._shared.database.name
        if is_outage:
            breaker.failed(name, str(error))
            self._shared.prober.watch(name, batch.requests[0])
        else:
            breaker.recovered(name)  # or the open circuit would hide the fault
