"""What the SQL backends have in common: all but the database."""

from asyncio import Future
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distlimit_async._core.changes import Change, Changes, Read, Result, only_withdraw
from distlimit_async._core.clock import ManualClock, as_clock
from distlimit_async.backends.base import SharedBackend, checked_timeout
from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.per_loop import PerLoop
from distlimit_async.backends.probes import Prober
from distlimit_async.backends.sql.batch import Program, SQLRequest
from distlimit_async.backends.sql.batcher import Batcher, Shared
from distlimit_async.backends.sql.database import Database
from distlimit_async.backends.sql.workspace import Workspace
from distlimit_async.calls import Answer, Call, Keys, Limit
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable
from distlimit_async.units import Duration

UsersClock = ManualClock | Callable[[], float] | None


class SQLBackend(SharedBackend):
    """A subclass calls `_attach` with its database, once it has read its arguments."""

    def __init__(self, timeout: Duration, clock: UsersClock) -> None:
        super().__init__(as_clock(clock))
        self._timeout = checked_timeout(timeout)
        self._options = {"timeout": timeout, "clock": clock}

    def _attach(self, database: Database, source: str, has_own_clock: bool) -> None:
        self._source, self.address = source, (database.name, self.scope)
        clock = None if has_own_clock and self._options["clock"] is None else self.clock
        breaker = Breaker(self.listeners, self._timeout, database.name)
        prober = Prober(breaker, self._probe)
        self._shared = Shared(database, Workspace(), breaker, prober, clock, self.claimants)
        self._batchers = PerLoop(partial(Batcher, self._shared), type(self).__name__)

    def prepare(self, limits: Sequence[Limit]) -> "SQLCounts":
        return SQLCounts(limits, self._shared, self._batchers)

    def _probe(self, failed: SQLRequest) -> Future[Any]:
        probe = SQLRequest.adjusting(Future(), failed.program, [Read(0, failed.call.keys[0])])
        probe.is_probe = True
        self._batchers.current().submit(probe)
        return probe.future

    async def _disconnect(self) -> None:
        self._shared.prober.stop()
        await self._batchers.aclose()
        await self._shared.database.aclose()


class SQLCounts(Counts):
    """Each verb gives a request to the running loop's batcher."""

    def __init__(self, limits: Sequence[Limit], shared: Shared, batchers: PerLoop[Batcher]) -> None:
        self.limits = limits
        self._program = Program(limits, shared.workspace)
        self._shared, self._batchers = shared, batchers

    def take(self, call: Call) -> Future[Answer]:
        return self._submit(call, writes=True)

    def peek(self, call: Call) -> Future[Answer]:
        return self._submit(call, writes=False)

    def adjust(self, changes: Sequence[Change[Result]]) -> Future[list[Result]]:
        batcher = self._batchers.current()
        future: Future[list[Result]] = Future(loop=batcher.loop)
        batcher.submit(SQLRequest.adjusting(future, self._program, changes))
        return future

    def post(self, changes: Changes) -> None:
        if self._batchers.if_open() or not only_withdraw(changes):
            with suppress(BackendMisconfigured, BackendUnavailable):  # no loop, or an open circuit
                self.adjust(changes).cancel()

    def is_down(self, keys: Keys) -> bool:
        return self._shared.breaker.is_open(self._shared.database.name)

    def _submit(self, call: Call, writes: bool) -> Future[Answer]:
        batcher = self._batchers.current()
        future: Future[Answer] = Future(loop=batcher.loop)
        batcher.submit(SQLRequest(future, self._program, call, writes))
        return future
