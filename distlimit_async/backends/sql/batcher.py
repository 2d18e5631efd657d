"""Gathers one event loop's calls into transactions.

1. The calls made in one iteration of the loop leave together as it ends. There is no timer.
2. On SQLite, while calls come one at a time, each runs at once.
3. One batch runs at a time, so calls run in the order they were made. Two would only wait for each
   other's locks.
"""

import asyncio
import contextvars
from typing import Any

from distlimit_async.backends.request import keys_of
from distlimit_async.backends.sql.batch import LARGEST_BATCH, Batch, SQLRequest
from distlimit_async.backends.sql.shared import Shared
from distlimit_async.backends.sql.steps import OnLoop
from distlimit_async.backends.sql.workspace import Workspace


class Batcher:
    """The calls that wait for a transaction, and those in one."""

    def __init__(self, shared: Shared, workspace: Workspace) -> None:
        self.loop = asyncio.get_running_loop()
        self._shared, self._workspace, self._down = shared, workspace, shared.breaker.down
        self._on_loop = OnLoop(self._finished)
        self._context = contextvars.Context()  # A batch serves no one caller's request or trace.
        self._queue: list[SQLRequest] = []
        self._batch: Batch | None = None
        self._is_busy = False  # A batch is running, or a flush is due.
        self._is_quiet = False  # Its last call had no company.
        self._idle = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        return not self._is_busy

    def submit(self, request: SQLRequest) -> "asyncio.Future[Any]":
        if self._down and not request.is_probe:
            self._shared.admit()
        request.future = asyncio.Future(loop=self.loop)
        self._queue.append(request)
        if not self._is_busy:
            self._is_busy = True
            if not (self._is_quiet and self._shared.database.is_in_process):
                self.loop.call_soon(self._flush, context=self._context)
            else:
                contextvars.Context().run(self._flush)
                if request.future.done() and not self._is_busy:
                    # Its caller will not suspend, and must not keep the loop from other tasks.
                    self._is_busy = True
                    self.loop.call_soon(self._flush, context=self._context)
        return request.future

    def post(self, request: SQLRequest) -> None:
        """Submit changes whose result nobody waits for. It may be a finalizer that calls."""
        if self._down:
            self._shared.admit()
        self._queue.append(_unheeded(request))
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
            requests = [each for each in self._queue[:LARGEST_BATCH] if each.is_wanted()]
            del self._queue[:LARGEST_BATCH]
        if requests:
            self._batch = Batch(requests, self._workspace)
            self._on_loop.run(self._shared.database.steps(self._batch))
        else:
            self._rest()

    def _finished(self, error: BaseException | None) -> None:
        batch, self._batch = self._batch, None
        assert batch is not None
        if batch.is_committed:
            self._deliver(batch)
        else:
            waiting, self._queue = self._queue, []
            self._shared.fail(batch, waiting, error)
        self._is_quiet = len(batch.requests) == 1 and not self._queue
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
            elif changes := request.succeed(
                request.delivered(result) if request.choices else result
            ):
                undo = SQLRequest(request.program, keys_of(changes), True, changes)
                self._queue.insert(0, _unheeded(undo))
        if batch.woken:  # Later, so that waiters act on their answers before others ask.
            self.loop.call_soon(self._shared.claimants.wake, batch.woken, context=self._context)
        if self._down:
            self._shared.succeeded(batch)


def _unheeded(request: SQLRequest) -> SQLRequest:
    request.future = asyncio.Future()
    request.future.cancel()
    return request
