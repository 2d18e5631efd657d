"""Runs batches on a SQLite file.

A transaction runs on the caller's thread from start to end, even on an event loop. That takes less
time than to hand it over, and a loop that is stalled can never be holding the file's lock. A busy
lock is tried again from a timer. What syncs the disk (opening, checkpoints) runs on a thread.
"""

import atexit
import json
import os
import sqlite3
from _thread import RLock
from collections.abc import Iterator
from contextlib import closing, suppress
from enum import Enum, auto
from itertools import chain
from weakref import finalize

from distlimit_async._core.clock import Clock, monotonic
from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.threads import native_lock
from distlimit_async._core.weak_set import WeakSet
from distlimit_async.backends.sql import schema
from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import Database, KnownRows, Sweeper
from distlimit_async.backends.sql.sqlite import statements
from distlimit_async.backends.sql.sqlite.files import OpenFile, remove_stray_log
from distlimit_async.backends.sql.steps import OFF_THE_LOOP, Pause, Steps
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

_CHECKPOINT_ROWS = 4_000  # are written between two checkpoints
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01  # seconds between tries for the lock

_REMEDIES = {
    sqlite3.SQLITE_CANTOPEN: "it must be a file, in a folder that this user may write to",
    sqlite3.SQLITE_READONLY: "this user must be able to write to the file and to its folder",
    sqlite3.SQLITE_NOTADB: "give the path of a SQLite database, or of a file to create",
    sqlite3.SQLITE_CORRUPT: "restore the file, or delete it to start with fresh counts",
    sqlite3.SQLITE_ERROR: "the table named distlimit must be this library's own",
}


class Outcome(Enum):
    COMMITTED = auto()
    BUSY = auto()  # Another connection has the file's lock.
    WOULD_BLOCK = auto()  # It has to wait for another thread, or to sync the disk.


class SQLite(Database):
    is_in_process = True

    def __init__(self, path: str, timeout: float, clock: Clock) -> None:
        self.name, self.longest_silence = f"SQLite file {path}", timeout
        self._path, self._clock = path, clock
        self._lock = RLock()  # held by whoever uses the connection
        self._connection: sqlite3.Connection | None = None
        self._file: OpenFile | None = None
        self._finalizer: finalize[..., SQLite] | None = None
        self._sweeper, self._known = Sweeper(), KnownRows()
        self._data_version = 0  # which another connection's commit changes; 0 if not known
        self._since_checkpoint = 0  # rows written
        self._turns = 0  # that have been taken with the connection
        _databases.add(self)
        restart_after_fork(self)

    def run(self, batch: Batch) -> None:
        if self._try(batch) is Outcome.BUSY:
            for pause in self._pauses():
                pause.block()
                if self._try(batch) is Outcome.COMMITTED:
                    return

    def steps(self, batch: Batch) -> Steps[None]:
        pauses, attempt = self._pauses(), self._try_on_loop
        while (outcome := attempt(batch)) is not Outcome.COMMITTED:
            if outcome is Outcome.BUSY:
                yield next(pauses)
            else:
                attempt = self._try_in_turn
                yield OFF_THE_LOOP

    def close(self, *, blocking: bool) -> None:
        with self._lock:
            # It is in a transaction only if a signal handler has interrupted that to close it.
            if not (self._connection and self._connection.in_transaction):
                self._disconnect()

    def _pauses(self) -> Iterator[Pause]:
        """Those between tries for the file's lock, until the timeout."""
        waited = 0.0
        while waited < self.longest_silence:
            pause, began = min(max(waited / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE), monotonic()
            yield Pause(pause)
            # Time for which this process was stalled is not the lock's fault.
            waited += min(monotonic() - began, max(self.longest_silence / 8, pause))
        raise self._stayed_locked()

    def _try_on_loop(self, batch: Batch) -> Outcome:
        if not self._lock.acquire(blocking=False):
            return Outcome.WOULD_BLOCK
        try:
            return self._try(batch, may_block=False)
        finally:
            self._lock.release()

    def _try_in_turn(self, batch: Batch) -> Outcome:
        """Wait for the connection for as long as other threads are getting on with it."""
        turns = self._turns
        while not self._lock.acquire(timeout=self.longest_silence):
            if turns == (turns := self._turns):
                raise self._stayed_locked()
        try:
            return self._try(batch)
        finally:
            self._lock.release()

    def _try(self, batch: Batch, may_block: bool = True) -> Outcome:
        with self._lock:
            self._turns += 1
            if self._connection and self._connection.in_transaction:
                return Outcome.BUSY  # A signal handler is calling from within a transaction.
            try:
                is_due = self._since_checkpoint >= _CHECKPOINT_ROWS
                if is_due or not (self._file and self._file.has_its_name()):
                    if not may_block:
                        return Outcome.WOULD_BLOCK
                    self._maintain()
                self._transact(batch)
            except (sqlite3.Error, OSError) as error:
                raise_if_interrupt(error)
                if _code_of(error) != sqlite3.SQLITE_BUSY:
                    raise self._translated(error) from error
            return Outcome.COMMITTED if batch.is_committed else Outcome.BUSY

    def _transact(self, batch: Batch) -> None:
        connection = self._connection
        assert connection is not None
        cursor = connection.cursor()
        try:
            cursor.execute("BEGIN IMMEDIATE")
            self._decide(cursor, batch)
            batch.is_in_doubt = True
            cursor.execute("COMMIT")
            batch.is_committed = True
        except sqlite3.Error as error:
            # A failed write leaves no whole commit in the log. Any other I/O error may have.
            code = _code_of(error)
            if code != sqlite3.SQLITE_IOERR or error.sqlite_errorcode == sqlite3.SQLITE_IOERR_WRITE:
                batch.is_in_doubt = False
            self._roll_back(cursor)
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                self._since_checkpoint = _CHECKPOINT_ROWS  # which frees the log's space
            if code != sqlite3.SQLITE_ERROR:
                raise
            self._disconnect()  # The table has been dropped, and a new connection makes it again.
        except BaseException:
            # An interrupt comes before the commit or after it, and SQLite knows which.
            batch.is_committed = batch.is_in_doubt and not connection.in_transaction
            batch.is_in_doubt = False
            self._roll_back(cursor)
            raise

    def _decide(self, cursor: sqlite3.Cursor, batch: Batch) -> None:
        known, now = self._known, self._clock.now()
        (data_version,) = cursor.execute("PRAGMA data_version").fetchone()
        if data_version != self._data_version or known.is_full:
            known.clear()
            self._data_version = data_version
        for span in batch.spans:
            if span.erases:
                known.clear()
                cursor.execute(statements.ERASE, (span.after, span.before))
            else:
                (found,) = cursor.execute(statements.LIST, (span.after, span.before)).fetchone()
                span.found = json.loads(found)
        while True:
            if missing := [row_id for row_id in batch.ids if row_id not in known]:
                ids = '["' + '","'.join(missing) + '"]'
                (found,) = cursor.execute(statements.LOAD, (ids,)).fetchone()
                known.update(schema.texts_of(missing, found))
            if batch.run(known, now):
                break
        if not (rows := batch.rows):
            return
        row_id, value, expires_at = rows[0]
        if (
            len(rows) > 1
            or not cursor.execute(statements.UPDATE, (value, row_id, expires_at)).rowcount
        ):
            for start in range(0, len(rows), statements.MOST_ROWS):
                part = rows[start : start + statements.MOST_ROWS]
                cursor.execute(statements.upsert(len(part)), tuple(chain.from_iterable(part)))
        known.learn_from(batch)
        self._since_checkpoint += len(rows)
        if sweep := self._sweeper.after(batch):
            cursor.execute(statements.SWEEP, sweep)
            assert self._file is not None
            self._file.mark_log()

    def _roll_back(self, cursor: sqlite3.Cursor) -> None:
        self._data_version = 0
        with suppress(sqlite3.Error):
            cursor.close()  # A row that it has not fetched would hold on to an old snapshot.
            cursor.connection.rollback()

    def _maintain(self) -> None:
        """Open the file that has the name, and make a checkpoint if one is due."""
        if not (self._file and self._file.has_its_name()):
            self._disconnect()
            self._connect()
        if self._since_checkpoint >= _CHECKPOINT_ROWS:
            self._checkpoint()

    def _connect(self) -> None:
        if sqlite3.sqlite_version_info < statements.OLDEST:
            raise BackendMisconfigured(f"SQLite {sqlite3.sqlite_version} is older than 3.24")
        if not os.path.isdir(folder := os.path.dirname(self._path)):
            raise BackendMisconfigured(f"cannot open {self.name}: there is no folder {folder}")
        remove_stray_log(self._path)
        connection = self._new_connection()
        try:
            statements.set_up(connection, self.name)
            file = OpenFile(self._path)
            finalizer = finalize(self, _close, connection, file)
        except BaseException:
            connection.close()
            raise
        finalizer.atexit = False  # The calls that are made at exit still need it.
        self._connection, self._file, self._finalizer = connection, file, finalizer
        self._data_version = 0
        if (
            file.log_size() > statements.WAL_BYTES
        ):  # Short-lived processes each write too little to owe one.
            self._since_checkpoint = _CHECKPOINT_ROWS

    def _new_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)

    def _checkpoint(self) -> None:
        """Copy the write-ahead log into the file, and start it again.

        A second connection holds the write lock meanwhile. Before SQLite 3.51.3, a commit that
        starts the log again just as a checkpoint begins can be lost.
        """
        assert self._connection is not None and self._file is not None
        self._file.sync_log()  # That is most of the work, and holds nobody up.
        with closing(self._new_connection()) as writer:
            writer.execute("BEGIN IMMEDIATE")
            self._since_checkpoint = 0
            self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        self._file.mark_log()
        # The first write to a new log syncs its header, which is better done here.
        self._connection.execute(statements.REWRITE_VERSION)

    def _disconnect(self) -> None:
        connection, file, finalizer = self._connection, self._file, self._finalizer
        self._connection = self._file = self._finalizer = None
        if connection and file and finalizer:
            finalizer.detach()  # To call it would do nothing once the process is exiting.
            _close(connection, file)

    def _start_afresh(self) -> None:
        """A fork that ran no hooks has brought the connection along, which has to go first."""
        if self not in _held:
            self._lock = RLock()
            self._disconnect()

    def _stayed_locked(self) -> BackendUnavailable:
        return BackendUnavailable(
            f"{self.name} stayed locked for {self.longest_silence:g} s, most likely by an open "
            "transaction; commit that before calling the limiter, or give the limiter its own file"
        )

    def _translated(self, error: Exception) -> LimiterError:
        if remedy := _REMEDIES.get(_code_of(error)):
            return BackendMisconfigured(f"cannot use {self.name}: {error}; {remedy}")
        return BackendUnavailable(f"{self.name}: {error}")


def _code_of(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for an error that has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _close(connection: sqlite3.Connection, file: OpenFile) -> None:
    if file.has_left_its_log():
        with suppress(sqlite3.Error):  # A file that was only moved keeps its last commits.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        file.remove_log()
    connection.close()
    file.close()


@atexit.register
def _close_those_replaced() -> None:
    """Once this process has gone, nobody could tell that their logs are not the new files'."""
    for database in _databases:
        if database._file and database._file.has_left_its_log():
            database.close(blocking=True)


# SQLite's record of its locks must not be carried into a child, which would believe that it holds
# them. So every connection is closed before a fork, and each side opens its own afterwards.
_databases: WeakSet[SQLite] = WeakSet()
_forking = native_lock()
_held: list[SQLite] = []


def _close_all() -> None:
    _forking.acquire()
    for database in _databases:
        database._lock.acquire()
        _held.append(database)
        database._disconnect()


def _release_all() -> None:
    while _held:
        _held.pop()._lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_close_all, after_in_parent=_release_all, after_in_child=_release_all
    )
