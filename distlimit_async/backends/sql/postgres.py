"""Runs batches on PostgreSQL.

1. Transactions run on the background loop. On the caller's, one that stalls in mid-transaction
   would keep its locks from the whole fleet, and from the renewal of its own leases.
2. A key is locked, not its rows, so a row that does not exist yet is locked too. The locks are
   advisory and are taken in order, and no row is written without its lock, so nothing deadlocks.
3. Nothing outlasts a transaction, which is all that a pooler in transaction mode allows. Only a
   direct connection keeps its settings and statements, and listens for wake-ups.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import finalize

import asyncpg

from distlimit_async._core.forks import restart_after_fork
from distlimit_async.backends.background import background
from distlimit_async.backends.sql import schema
from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import Database, Done, Sweeper
from distlimit_async.backends.sql.postgres_failures import translated
from distlimit_async.backends.sql.postgres_sql import Statements, lock_of
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

_LONGEST_CONNECT = 10.0  # seconds; an attempt outlives the calls that gave up on it

# A forked child must not let its parent's connections be collected: see `_Connection`.
_inherited: list[object] = []


class _Connection(asyncpg.Connection):
    def __del__(self) -> None:
        """asyncpg would say goodbye to the server here, even in a child that only inherited it."""


class Session:
    """One connection, and what is known of it."""

    def __init__(self, connection: _Connection, sql: Statements) -> None:
        self.connection, self._sql = connection, sql
        self.is_direct = self.is_listening = False
        self._prepared: dict[str, Callable[..., Awaitable[Any]]] = {}

    async def set_up(self, where: str) -> None:
        """Make the table if there is none, and check its version."""
        connection, sql = self.connection, self._sql
        await connection.execute(sql.begin_set_up)
        server_pid, exists, role = await self.fetch(sql.look_around, sql.table)
        if not exists:
            try:
                await connection.execute(sql.create)
            except asyncpg.InsufficientPrivilegeError as error:
                raise BackendMisconfigured(
                    f"the role {role!r} may not create a table in {where}. "
                    f"Have a role that may run this:\n{sql.create}\n{sql.grant(role)}"
                ) from error
        try:
            if row := await self.fetch(sql.read_version):
                schema.check_version(row["value"], where)
            else:
                await connection.execute(sql.write_version)
        except asyncpg.InsufficientPrivilegeError as error:
            raise BackendMisconfigured(
                f"the role {role!r} may not use the table in {where}. "
                f"Have its owner run this:\n{sql.grant(role)}"
            ) from error
        await connection.execute("COMMIT")
        # A pooler makes up the process id that it gives at login.
        self.is_direct = server_pid == connection.get_server_pid()
        if self.is_direct:
            await connection.execute(sql.set_for_session)

    async def fetch(self, query: str, *arguments: object) -> Any:
        """The first row. Call this only in a transaction, which keeps a pooler to one server."""
        if not self.is_direct:
            return await self.connection.fetchrow(query, *arguments)
        if query not in self._prepared:
            name = f"distlimit_{len(self._prepared)}"
            self._prepared[query] = (await self.connection.prepare(query, name=name)).fetchrow
        return await self._prepared[query](*arguments)


class Postgres(Database):
    """Everything but `run` and `aclose` happens on the background loop."""

    def __init__(
        self,
        url: str,
        where: str,
        sql: Statements,
        timeout: float,
        claimants: Mapping[int, Callable[[], None]],
    ) -> None:
        self.name = f"PostgreSQL at {where}"
        self._url, self._sql, self._timeout, self._claimants = url, sql, timeout, claimants
        self._sweeper = Sweeper()
        self._sessions: list[asyncio.Task[Session]] = []  # the latest attempt to connect, if any
        self._start_afresh()
        restart_after_fork(self)
        finalize(self, _drop_soon, self._sessions).atexit = False

    def run(self, batch: Batch, done: Done) -> None:
        then = partial(_call_on, asyncio.get_running_loop(), done)
        if background.is_running or background.start():
            background.post(partial(self._run, batch, then))
        else:
            done(BackendUnavailable(f"no thread could be started for {self.name}"))

    async def aclose(self) -> None:
        if self._sessions:
            loop, closed = asyncio.get_running_loop(), asyncio.Event()
            background.post(partial(self._close, partial(_call_on, loop, closed.set)))
            await closed.wait()

    async def _close(self, then: Callable[[], None]) -> None:
        async with self._turn:
            _drop(self._sessions)
            await asyncio.sleep(0)  # The socket is closed in the loop's next iteration.
        then()

    async def _run(self, batch: Batch, done: Done) -> None:
        failure: LimiterError | None = None
        try:
            async with asyncio.timeout(self._timeout), self._turn:
                await self._transact(batch)
        except Exception as error:
            failure = self._translated(error)
            if isinstance(failure, BackendUnavailable):
                failure._may_have_run = batch.is_in_doubt
        done(failure)

    async def _transact(self, batch: Batch) -> None:
        """A connection may have gone stale unseen. If nothing can have been done, try a new one."""
        was_connected = bool(self._sessions) and self._sessions[0].done()
        session = await self._connected()
        try:
            await self._decide(session, batch)
        except BaseException as error:
            is_stale = isinstance(error, _STALE) or session.connection.is_closed()
            _drop(self._sessions)  # which rolls back, and keeps a late reply from the next batch
            if batch.is_in_doubt or not (
                was_connected and is_stale and isinstance(error, Exception)
            ):
                raise
            batch.restart()
            await self._transact(batch)

    async def _decide(self, session: Session, batch: Batch) -> None:
        sql, connection = self._sql, session.connection
        if session.is_direct and not session.is_listening and batch.may_claim:
            await connection.add_listener(sql.channel, partial(_wake, self._claimants))
            session.is_listening = True
        locks = {lock_of(row_id) for row_id in batch.missing}
        await connection.execute(sql.begin(locks, is_set_up=session.is_direct))
        while batch.missing:
            found, now = await session.fetch(sql.load, batch.missing)
            batch.run(found, now)
        if batch.rows:
            ids, values, expiries = zip(*batch.rows, strict=True)
            await session.fetch(sql.write, ids, values, expiries, list(map(lock_of, ids)))
            if sweep := self._sweeper.after(batch):
                await session.fetch(sql.sweep, *sweep)
        commit = sql.commit([claim for claim in batch.woken if claim not in self._claimants])
        if connection.is_closed():
            raise ConnectionResetError("the connection was closed")
        batch.is_in_doubt = bool(batch.rows)
        try:
            await connection.execute(commit)
        except asyncpg.IdleInTransactionSessionTimeoutError:
            batch.is_in_doubt = False  # The server had rolled back before it was asked.
            raise

    async def _connected(self) -> Session:
        if not self._sessions:
            self._sessions.append(attempt := asyncio.create_task(self._connect()))
            attempt.add_done_callback(self._forget_if_failed)
        attempt = self._sessions[0]
        return attempt.result() if attempt.done() else await asyncio.shield(attempt)

    def _forget_if_failed(self, attempt: asyncio.Task[Session]) -> None:
        if (attempt.cancelled() or attempt.exception()) and attempt in self._sessions:
            self._sessions.clear()

    async def _connect(self) -> Session:
        seconds = max(self._timeout, _LONGEST_CONNECT)
        async with asyncio.timeout(seconds):
            connection = await asyncpg.connect(
                self._url, timeout=seconds, statement_cache_size=0, connection_class=_Connection
            )
            try:
                session = Session(connection, self._sql)
                await session.set_up(self.name)
            except BaseException:
                connection.terminate()
                raise
        return session

    def _translated(self, error: Exception) -> LimiterError:
        return translated(error, self.name, self._url, self._timeout)

    def _start_afresh(self) -> None:
        _inherited.extend(self._sessions)
        self._sessions.clear()
        self._turn = asyncio.Lock()  # for the connection, among the batches of several loops


_STALE = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.UndefinedTableError,  # A new connection makes the table again.
)


def _wake(claimants: Mapping[int, Callable[[], None]], *notification: Any) -> None:
    *_, payload = notification
    for word in payload.split():
        if word.isdecimal() and (wake := claimants.get(int(word))):
            wake()


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: Any) -> None:
    with suppress(RuntimeError):  # The loop was closed with its calls unanswered.
        loop.call_soon_threadsafe(function, *args)


def _drop(sessions: list[asyncio.Task[Session]]) -> None:
    while sessions:
        attempt = sessions.pop()
        if not attempt.cancel() and not attempt.cancelled() and not attempt.exception():
            attempt.result().connection.terminate()


def _drop_soon(sessions: list[asyncio.Task[Session]]) -> None:
    """The backend was dropped without being closed."""
    if sessions:
        background.call(partial(_drop, sessions))
