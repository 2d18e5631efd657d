"""Gives each batch one of a process's connections to PostgreSQL, which open as they are needed.

Blocking callers have one, and event loops another. A loop may stall with a reply unread, so one
that finds the loops' connection in use does not wait for it: it has a thread use a third.
"""

from weakref import finalize

from distlimit_async._core.clock import Clock
from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.threads import native_lock
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.request import own_copy
from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import Database
from distlimit_async.backends.sql.postgres.connector import Connector
from distlimit_async.backends.sql.postgres.listener import Listener
from distlimit_async.backends.sql.postgres.transaction import Process, Transactor
from distlimit_async.backends.sql.postgres.url import Target
from distlimit_async.backends.sql.steps import OFF_THE_LOOP, Steps, run_here
from distlimit_async.errors import LimiterError


class Postgres(Database):
    def __init__(
        self,
        target: Target,
        table: str,
        timeout: float,
        clock: Clock | None,
        claimants: Claimants,
    ) -> None:
        """With no `clock`, the time is the server's."""
        self.connector = connector = Connector(target, table, timeout)
        self.name = connector.name
        hosts = target.options.get("host", "").count(",") + 1
        self.longest_silence = max(timeout, hosts * connector.patience)
        self._process = Process(connector, timeout, clock, claimants)
        self._listener = Listener(connector, claimants)
        self._last_failure: LimiterError | None = None  # on the third connection
        self._start_afresh()
        restart_after_fork(self)
        finalize(self, self._listener.stop).atexit = False

    def run(self, batch: Batch) -> None:
        run_here(self._for_blocking.transact(batch))
        if self._process.claimants:
            self.listen()

    def steps(self, batch: Batch) -> Steps[None]:
        if (in_use := self._loops_lock).acquire(blocking=False):
            try:
                yield from self._for_loops.transact(batch)
            finally:
                in_use.release()
        else:
            yield OFF_THE_LOOP
            self._run_in_turn(batch)
        if self._process.claimants:
            self.listen()

    def listen(self) -> None:
        if self._process.is_direct:
            self._listener.start()

    def close(self, *, blocking: bool) -> None:
        self._listener.stop()
        self.connector.close()
        if blocking:
            return self._for_blocking.close()
        for lock, each in (self._loops_lock, self._for_loops), (self._turn, self._for_threads):
            if lock.acquire(blocking=False):  # Otherwise another loop is still using it.
                each.close()
                lock.release()

    def _run_in_turn(self, batch: Batch) -> None:
        """Those behind a batch that fails fail too, or each would wait for its own timeout."""
        failure_before = self._last_failure
        with self._turn:
            if self._last_failure and self._last_failure is not failure_before:
                raise own_copy(self._last_failure, may_have_run=False)
            try:
                run_here(self._for_threads.transact(batch))
            except LimiterError as error:
                self._last_failure = error
                raise

    def _start_afresh(self) -> None:
        """psycopg does not close a connection that a forked child drops."""
        self._for_blocking = Transactor(self._process)
        self._for_loops, self._loops_lock = Transactor(self._process), native_lock()
        self._for_threads, self._turn = Transactor(self._process), native_lock()
