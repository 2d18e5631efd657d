"""What the SQL backends have in common: all but the database."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from distlimit_async._core.changes import Change, Changes, Read, Result, only_withdraw
from distlimit_async._core.clock import ManualClock, as_clock
from distlimit_async._core.forks import notice_fork, restart_after_fork
from distlimit_async.backends.background import in_thread
from distlimit_async.backends.base import SharedBackend, checked_timeout
from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.listing import Kind, Page, Scope
from distlimit_async.backends.per_loop import PerLoop
from distlimit_async.backends.probes import Prober
from distlimit_async.backends.request import keys_of
from distlimit_async.backends.sql import listing
from distlimit_async.backends.sql.batch import Program, SQLRequest
from distlimit_async.backends.sql.batcher import Batcher
from distlimit_async.backends.sql.blocking import BlockingSQLRequest, SQLLine
from distlimit_async.backends.sql.database import Database
from distlimit_async.backends.sql.shared import Shared
from distlimit_async.backends.sql.workspace import Workspace
from distlimit_async.calls import UNCHECKED, Answer, Basis, Call, Keys, Limit, StoredKey
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable
from distlimit_async.units import Duration

UsersClock = ManualClock | Callable[[], float] | None


class SQLBackend(SharedBackend):
    """A subclass calls `_attach` with its database, once it has read its arguments."""

    def __init__(self, timeout: Duration, clock: UsersClock) -> None:
        super().__init__(as_clock(clock))
        self._timeout = checked_timeout(timeout)
        self._options = {"timeout": timeout, "clock": clock}

    def _attach(self, database: Database, source: str) -> None:
        self._source, self.address = source, (database.name, self.scope)
        breaker = Breaker(self.listeners, database.longest_silence, database.name)
        self._shared = Shared(database, breaker, Prober(breaker, self._probe), self.claimants)
        self._loops = _Loops(self._shared, type(self).__name__)
        self._threads = _Threads(self._shared, self._loops)

    def prepare(self, limits: Sequence[Limit]) -> Counts:
        return _LoopCounts(limits, self._shared, self._loops)

    def prepare_blocking(self, limits: Sequence[Limit]) -> Counts:
        return _BlockingCounts(limits, self._shared, self._threads)

    def listen(self) -> None:
        self._shared.database.listen()

    def _probe(self, failed: SQLRequest) -> Awaitable[object]:
        changes = [Read(0, failed.call.keys[0])]
        read = SQLRequest(failed.program, keys_of(changes), True, changes)
        probe = self._loops.request_like(read)
        probe.is_probe = True
        return self._loops.current().submit(probe)

    async def _disconnect(self) -> None:
        self._shared.prober.stop()
        await self._loops.aclose()
        await in_thread(partial(self._shared.database.close, blocking=False))

    def _has_blocking_connections(self) -> bool:
        return self._threads.is_used

    def _disconnect_blocking(self) -> None:
        self._threads.close()
        self._shared.database.close(blocking=False)  # A loop does not close that as it ends.


class _Loops(PerLoop[Batcher]):
    """A batcher for each event loop."""

    def __init__(self, shared: Shared, backend: str) -> None:
        self.workspace = Workspace()
        super().__init__(partial(Batcher, shared, self.workspace), backend)

    def request_like(self, other: SQLRequest) -> SQLRequest:
        """The same request for a loop, though the other may be a blocking caller's."""
        program = Program(other.program.limits, self.workspace)
        return SQLRequest(program, other.call, other.writes, other.changes)

    def hand_over(self, request: SQLRequest) -> Awaitable[Any]:
        return self.current().submit(self.request_like(request))


class _Threads:
    """The one line of all blocking callers.

    It has a workspace of its own, so that a signal handler can call while its thread is in a batch.
    """

    def __init__(self, shared: Shared, loops: _Loops) -> None:
        self.loops, self.workspace, self.is_used = loops, Workspace(), False
        self._new_line = partial(SQLLine, shared, self.workspace, loops.hand_over)
        self._line = self._new_line()
        restart_after_fork(self)

    def line(self) -> SQLLine:
        notice_fork()
        self.is_used = True
        return self._line

    def close(self) -> None:
        self.line().close()
        self.is_used = False

    def _start_afresh(self) -> None:
        line, self._line = self._line, self._new_line()
        line.disown()


class _SQLCounts(Counts):
    def __init__(self, limits: Sequence[Limit], shared: Shared, workspace: Workspace) -> None:
        self.limits, self._shared = limits, shared
        self.plan = self._program = Program(limits, workspace)

    def take(self, call: Call) -> Awaitable[Answer]:
        return self._send(call, True, ())

    def peek(self, call: Call) -> Awaitable[Answer]:
        return self._send(call, False, ())

    def adjust(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> Awaitable[list[Result]]:
        return self._send(keys_of(changes, basis), True, changes)

    async def page(self, scope: Scope, cursor: object) -> Page:
        (page,) = await self.adjust([listing.span_of(self.limits[0].namespace, scope, cursor)])
        return page

    async def erase(self, key: StoredKey) -> None:
        await self.adjust([listing.span_of(self.limits[0].namespace, Scope(key), erases=True)])

    def kind_of(self, limit: Limit) -> Kind:
        return listing.kind_of(limit)

    def is_down(self, keys: Keys) -> bool:
        return self._shared.breaker.is_open(self._shared.database.name)

    @abstractmethod
    def _send(self, call: Call, writes: bool, changes: Changes) -> Awaitable[Any]: ...


class _LoopCounts(_SQLCounts):
    def __init__(self, limits: Sequence[Limit], shared: Shared, loops: _Loops) -> None:
        super().__init__(limits, shared, loops.workspace)
        self._loops = loops

    def post(self, changes: Changes) -> None:
        if self._loops.if_open() or not only_withdraw(changes):
            request = SQLRequest(self._program, keys_of(changes), True, changes)
            with suppress(BackendMisconfigured, BackendUnavailable):  # no loop, or an open circuit
                self._loops.current().post(request)

    def _send(self, call: Call, writes: bool, changes: Changes) -> Awaitable[Any]:
        return self._loops.current().submit(SQLRequest(self._program, call, writes, changes))


class _BlockingCounts(_SQLCounts):
    suspends = False

    def __init__(self, limits: Sequence[Limit], shared: Shared, threads: _Threads) -> None:
        super().__init__(limits, shared, threads.workspace)
        self._threads = threads

    @cached_property
    def on_background_loop(self) -> Counts:
        return _LoopCounts(self.limits, self._shared, self._threads.loops)

    def post(self, changes: Changes) -> None:
        if self._threads.is_used or not only_withdraw(changes):
            request = self._send(keys_of(changes), True, changes)
            request.line.dispatch(request)

    def _send(self, call: Call, writes: bool, changes: Changes) -> BlockingSQLRequest:
        return BlockingSQLRequest(self._threads.line(), self._program, call, writes, changes)
