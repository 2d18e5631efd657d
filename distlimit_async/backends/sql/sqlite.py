"""Runs batches on a SQLite file.

A transaction runs on the caller's event loop from start to end, with no `await`. That takes less
time than to hand it to a thread, and a loop that is stalled can never be holding the file's lock.
Nothing that waits is done there: a busy lock is tried again from a timer, and what syncs the disk
(opening the file, checkpoints, closing) runs in a thread.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import chain
from weakref import finalize

from distlimit_async._core.clock import monotonic
from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.threads import native_lock
from distlimit_async._core.weak_set import WeakSet
from distlimit_async.backends.background import in_thread
from distlimit_async.backends.sql import schema
from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import Database, Done, Sweeper
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

CREATE = (
    """CREATE TABLE distlimit (
    id TEXT PRIMARY KEY,
    value TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID""",
    "CREATE INDEX distlimit_expires_at ON distlimit (expires_at)",
)

# Each statement takes one step, whatever the batch. Every step lets go of the interpreter's lock,
# which a busy thread may then keep for 5 ms while this one holds the file's.
_LOAD = """SELECT CAST(json_group_object(stored.id, CAST(stored.value AS TEXT)) AS BLOB)
FROM json_each(?) AS wanted CROSS JOIN distlimit AS stored ON stored.id = wanted.value"""
_SWEEP = """DELETE FROM distlimit
WHERE id IN (SELECT id FROM distlimit WHERE expires_at < ? ORDER BY expires_at LIMIT ?)"""
_REWRITE_VERSION = "REPLACE INTO distlimit SELECT * FROM distlimit WHERE id = 'version'"
_MOST_ROWS = 64  # in one statement

_CHECKPOINT_ROWS = 4_000  # are written between two checkpoints
_WAL_BYTES = 32 * 2**20  # A write-ahead log that has grown beyond this is cut back.
_CHECKPOINT_TIMEOUT = 20  # ms for which a checkpoint waits for others, and so holds them up
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01  # seconds between tries for the lock

_REMEDIES = {
    sqlite3.SQLITE_CANTOPEN: "it must be a file, in a folder that this user may write to",
    sqlite3.SQLITE_READONLY: "this user must be able to write to the file and to its folder",
    sqlite3.SQLITE_NOTADB: "give the path of a SQLite database, or of a file to create",
    sqlite3.SQLITE_CORRUPT: "restore the file, or delete it to start with fresh counts",
    sqlite3.SQLITE_ERROR: "the table named distlimit must be this library's own",
}


class SQLite(Database):
    def __init__(self, path: str, timeout: float) -> None:
        self.name = f"SQLite file {path}"
        self._path, self._timeout = path, timeout
        self._lock = native_lock()  # held by whoever uses the connection
        self._connection: sqlite3.Connection | None = None
        self._close: Callable[[], object] = lambda: None
        self._sweeper = Sweeper()
        self._since_checkpoint = 0  # rows written
        _databases.add(self)
        restart_after_fork(self)

    def run(self, batch: Batch, done: Done) -> None:
        self._attempt(batch, done, time_left=self._timeout)

    async def aclose(self) -> None:
        if self._connection is not None:
            await in_thread(self.close)

    def _attempt(self, batch: Batch, done: Done, time_left: float) -> None:
        """Run the batch if the lock is free, and else see to it that this is called again."""
        if self._connection is None or self._since_checkpoint >= _CHECKPOINT_ROWS:
            return self._maintain_first(batch, done, time_left)
        try:
            has_run = self._transact(batch)
        except BaseException as error:
            done(self._translated(error))
            if not isinstance(error, Exception):
                raise
        else:
            if has_run:
                done(None)
            else:
                self._try_later(batch, done, time_left)

    def _try_later(self, batch: Batch, done: Done, time_left: float) -> None:
        if time_left <= 0:
            return done(BackendUnavailable(f"{self.name} stayed locked for {self._timeout:g} s"))
        pause = min(max((self._timeout - time_left) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        started = monotonic()

        def again() -> None:
            # Time for which the loop was stalled is not the lock's fault.
            waited = min(monotonic() - started, max(self._timeout / 8, pause))
            self._attempt(batch, done, time_left - waited)

        asyncio.get_running_loop().call_later(pause, again)

    def _maintain_first(self, batch: Batch, done: Done, time_left: float) -> None:
        def then(outcome: asyncio.Future[bool]) -> None:
            if error := outcome.exception():
                done(self._translated(error))
            elif outcome.result():
                self._attempt(batch, done, time_left)
            else:
                self._try_later(batch, done, time_left)

        in_thread(self._maintain).add_done_callback(then)

    def _transact(self, batch: Batch) -> bool:
        """Return False, with nothing done, if another thread or process has the lock."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if (connection := self._connection) is None:
                return False
            try:
                connection.execute("BEGIN IMMEDIATE")
                self._decide(connection, batch)
                self._commit(connection)
            except BaseException as error:
                with suppress(sqlite3.Error):
                    connection.rollback()
                if _code_of(error) == sqlite3.SQLITE_BUSY:
                    batch.restart()
                    return False
                if _code_of(error) == sqlite3.SQLITE_ERROR:  # The table has been dropped.
                    self._disconnect()
                    batch.restart()
                    return False
                if _code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                    self._since_checkpoint = _CHECKPOINT_ROWS  # which frees the log's space
                raise
            return True
        finally:
            self._lock.release()

    def _decide(self, connection: sqlite3.Connection, batch: Batch) -> None:
        while batch.missing:
            ids = '["' + '","'.join(batch.missing) + '"]'
            [(found,)] = connection.execute(_LOAD, (ids,))
            batch.run(found.decode(errors="replace"))  # A damaged row may hold any bytes.
        if not (rows := batch.rows):
            return
        for start in range(0, len(rows), _MOST_ROWS):
            part = rows[start : start + _MOST_ROWS]
            connection.execute(_upsert(len(part)), tuple(chain.from_iterable(part)))
        if sweep := self._sweeper.after(batch):
            connection.execute(_SWEEP, sweep)
        self._since_checkpoint += len(rows)

    def _commit(self, connection: sqlite3.Connection) -> None:
        try:
            connection.execute("COMMIT")
        except sqlite3.Error as error:
            # A failed write leaves no whole commit in the log. Any other I/O error may have.
            is_io = _code_of(error) == sqlite3.SQLITE_IOERR
            if is_io and error.sqlite_errorcode != sqlite3.SQLITE_IOERR_WRITE:
                outage = BackendUnavailable(f"{self.name}: {error}")
                outage._may_have_run = True
                raise outage from error
            raise

    def _maintain(self) -> bool:
        """In a thread: open the file or make a checkpoint. Return False if the file is locked."""
        with self._lock:
            try:
                if self._connection is None:
                    self._connect()
                elif self._since_checkpoint >= _CHECKPOINT_ROWS:
                    self._since_checkpoint = 0
                    _checkpoint(self._connection)
            except sqlite3.Error as error:
                if _code_of(error) != sqlite3.SQLITE_BUSY:
                    raise
                return False
            return True

    def _connect(self) -> None:
        if not os.path.isdir(folder := os.path.dirname(self._path)):
            raise BackendMisconfigured(f"cannot open {self.name}: there is no folder {folder}")
        connection = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            self._set_up(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._close = connection, finalize(self, connection.close)
        self._close.atexit = False  # The calls that are made at exit still need it.

    def _set_up(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        connection.execute("BEGIN IMMEDIATE")
        if not connection.execute("PRAGMA table_info(distlimit)").fetchall():
            for statement in CREATE:
                connection.execute(statement)
        query = "SELECT value FROM distlimit WHERE id = 'version'"
        if row := connection.execute(query).fetchone():
            schema.check_version(row[0], self.name)
        # This also proves that the table can be written, and has the columns.
        connection.execute(
            f"REPLACE INTO distlimit (id, value, expires_at) VALUES {schema.VERSION_ROW}"
        )
        connection.execute(f"EXPLAIN {_upsert(1)}", ("", "", 0))
        connection.execute(_LOAD, ("[]",)).fetchall()
        connection.execute("COMMIT")
        _checkpoint_if_long(connection, self._path)

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        self._connection = None
        self._close()

    def _start_afresh(self) -> None:
        """A fork that ran no hooks has brought the connection along, which has to go first."""
        if self not in _held:
            self._lock = native_lock()
            self._disconnect()

    def _translated(self, error: BaseException) -> LimiterError:
        if isinstance(error, LimiterError):
            return error
        translated: LimiterError
        if remedy := _REMEDIES.get(_code_of(error)):
            translated = BackendMisconfigured(f"cannot use {self.name}: {error}; {remedy}")
        else:
            translated = BackendUnavailable(f"{self.name}: {str(error) or type(error).__name__}")
        translated.__cause__ = error
        return translated


def _code_of(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for an error that has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@cache
def _upsert(rows: int) -> str:
    return (
        f"INSERT INTO distlimit (id, value, expires_at) VALUES {', '.join(['(?, ?, ?)'] * rows)} "
        "ON CONFLICT (id) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"
    )


def _checkpoint(connection: sqlite3.Connection) -> None:
    """Copy the write-ahead log into the file, and start it again."""
    connection.execute("PRAGMA wal_checkpoint(PASSIVE)")  # The bulk of it holds nobody up.
    connection.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT}")
    try:
        connection.execute("PRAGMA wal_checkpoint(RESTART)")
        # The first write to a new log syncs its header, which is better done here.
        connection.execute(_REWRITE_VERSION)
    finally:
        connection.execute("PRAGMA busy_timeout = 0")


def _checkpoint_if_long(connection: sqlite3.Connection, path: str) -> None:
    """Short-lived processes each write too little to owe a checkpoint, but it adds up."""
    with suppress(FileNotFoundError):
        if os.path.getsize(f"{os.path.realpath(path)}-wal") > _WAL_BYTES:
            _checkpoint(connection)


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
