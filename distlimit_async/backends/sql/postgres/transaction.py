"""Commits a batch on one connection, in as few round trips as it can.

1. The rules run on the rows as this process last saw them. One round trip then takes the keys'
   locks, writes only if the rows and the time are as the rules took them to be, and commits.
2. If they are not, that round trip brings the rows, and the batch tries again. So no lock is held
   while a reply travels, or while Python runs. While its guesses are wrong, it loads first.
3. A batch that writes nothing, such as a denial, needs no lock: it is one load.
4. Where processes race for a key, one that is far away could lose for ever. So after two tries a
   batch holds its locks from the load to the commit, which it does off the event loop.
5. A key is locked, not its rows, so a row that does not exist yet is locked too. The locks are
   advisory and are taken in order, and no row is written without its lock, so nothing deadlocks.
6. Nothing outlasts a transaction, which is all that a pooler in transaction mode allows.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psycopg
from psycopg.errors import LockNotAvailable, ReadOnlySqlTransaction
from psycopg.pq.abc import PGresult

from distlimit_async._core.clock import Clock, monotonic
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import KnownRows, Sweeper
from distlimit_async.backends.sql.listing import Span
from distlimit_async.backends.sql.postgres.connector import Connection, Connector
from distlimit_async.backends.sql.postgres.failures import translated
from distlimit_async.backends.sql.postgres.session import Silence, Trip
from distlimit_async.backends.sql.postgres.statements import (
    BEGIN,
    COMMIT,
    ROLLBACK,
    Statement,
)
from distlimit_async.backends.sql.schema import Texts, texts_of
from distlimit_async.backends.sql.steps import OFF_THE_LOOP, Steps
from distlimit_async.units import SECOND

_TRIES = 2  # to write without holding the locks
_MOST_LOADS = 3  # without them
_MOST_LOCKED = 255  # batches in a row, before one tries without again
# In seconds. An idle connection may have been cut unseen, which a load shows without harm.
_LONGEST_IDLE = 10.0
_OLDEST_TIME = 0.025  # by which a decision may be older than its write, beyond two round trips

# A new connection cures these: the server has ended the session, is a standby, or has lost the
# table or a prepared statement.
_STALE = None, "08006", "08P01", "25006", "25P03", "26000", "42P01", "57P01", "57P05"


@dataclass
class Process:
    """What a process's connections to one table have in common."""

    connector: Connector
    timeout: float
    clock: Clock | None  # None for the server's
    claimants: Claimants
    known: KnownRows = field(default_factory=KnownRows)
    sweeper: Sweeper = field(default_factory=Sweeper)
    is_direct: bool = False  # as its last connection was


class View(NamedTuple):
    """Rows, and the time that goes with them.

    That is never later than they were seen, unless a write will check them: a lease that has since
    been renewed would seem to have lapsed. So a user's clock is read before they are asked for.
    """

    rows: Texts
    server_time: int
    own_time: int | None

    @property
    def now(self) -> int:
        return self.server_time if self.own_time is None else self.own_time


class Transactor:
    """Has one connection, and serves one batch at a time."""

    def __init__(self, process: Process) -> None:
        self._process, self._timeout = process, process.timeout
        self._connection: Connection | None = None
        # The last round trip that could commit, its batch, and which result tells whether it did.
        self._commit: tuple[Trip, Batch, int | None] | None = None
        # After each race that it loses, it holds the locks for twice as many batches.
        self._to_lock = self._last_locked = 0
        self._guesses_well = True  # The last rows that it loaded were as the process knew them.

    def transact(self, batch: Batch) -> Steps[None]:
        """If the connection has gone stale and nothing can have been done, try a new one."""
        while True:
            was_connected = self._connection is not None
            try:
                yield from self._recover(batch)
                if not batch.is_committed:
                    yield from self._decide(batch)
                return
            except (psycopg.Error, Silence) as error:
                raise_if_interrupt(error)
                connector = self._process.connector
                if self._connection:
                    connector.shunned.add(self._connection.host)
                self.close()  # which rolls back, and keeps a late reply from the next batch
                is_stale = isinstance(error, psycopg.Error) and error.sqlstate in _STALE
                if batch.is_in_doubt or not (was_connected and is_stale):
                    raise translated(error, connector.name, connector.target) from error

    def close(self) -> None:
        connection, self._connection, self._commit = self._connection, None, None
        if connection:
            connection.session.close()

    def _recover(self, batch: Batch) -> Steps[None]:
        """Finish what an interrupt has cut short, and see that there is a connection."""
        if self._connection:
            session = self._connection.session
            if self._commit and self._commit[1] is batch and self._commit[0].sent:
                with suppress(LockNotAvailable):
                    yield from self._await_commit(batch)
                if batch.is_committed:
                    return
            batch.is_in_doubt = False
            if (trip := session.trip) and trip.sent and not trip.is_over:
                with suppress(LockNotAvailable):
                    yield from session.carry_on(trip, self._timeout)
            if session.is_stale():
                self.close()
            elif session.is_in_transaction:
                yield from self._send(ROLLBACK)
        if self._connection is None:
            yield OFF_THE_LOOP
            self._connection = self._process.connector.connect()
            self._process.is_direct = self._connection.session.is_direct

    def _decide(self, batch: Batch) -> Steps[None]:
        for span in batch.spans:
            yield from self._list_or_erase(span)
        holders: set[str] = set()
        if self._to_lock:
            self._to_lock -= 1
        else:
            try:
                if (yield from self._decide_without_locks(batch)):
                    return
            except LockNotAvailable:
                holders = yield from self._holders(batch)
            self._to_lock = self._last_locked = min(2 * self._last_locked + 1, _MOST_LOCKED)
        yield OFF_THE_LOOP
        while not batch.is_committed:
            try:
                yield from self._decide_under_locks(batch)
            except LockNotAvailable:  # A queue that moves is no outage, however long it is.
                before, holders = holders, (yield from self._holders(batch))
                if before & holders:
                    raise Silence(self._timeout) from None
        if not batch.rows:  # The key may be spent, and a denial needs no lock.
            self._to_lock = 0

    def _list_or_erase(self, span: Span) -> Steps[None]:
        """Either may safely be done twice."""
        sql, settings = self._connected().sql, self._process.connector.settings.patient
        if span.erases:
            yield from self._send(BEGIN, settings, *sql.erase_span(span), COMMIT)
            self._process.known.clear()
        else:
            *_, found, _ = yield from self._send(sql.list_span(span))
            span.found = json.loads(found.get_value(0, 0) or "[]")

    def _holders(self, batch: Batch) -> Steps[set[str]]:
        """The batch has just given up on a lock."""
        session, sql, *_ = self._connected()
        first = [ROLLBACK] if session.is_in_transaction else []
        *_, found, _ = yield from self._send(*first, sql.holders(batch))
        return set(json.loads(found.get_value(0, 0) or "[]"))

    def _decide_without_locks(self, batch: Batch) -> Steps[bool]:
        """Return False if it has lost the race."""
        session = self._connected().session
        is_guess = self._guesses_well and monotonic() < session.answered_at + _LONGEST_IDLE
        view = View(self._process.known, session.now(), self._own_time()) if is_guess else None
        tries = loads = 0
        while not batch.is_committed:
            if tries == _TRIES or (view is None and loads == _MOST_LOADS):
                return False
            if view is None:
                view, is_guess, loads = (yield from self._load(batch)), False, loads + 1
            if not batch.run(view.rows, view.now):
                view = None
            elif batch.rows or batch.woken:
                view = yield from self._write_if_unchanged(batch, view.server_time)
                tries, is_guess = tries + 1, False
            elif is_guess:
                view = None
            else:
                batch.is_committed = True
        self._last_locked //= 2
        return True

    def _load(self, batch: Batch) -> Steps[View]:
        session, sql, *_ = self._connected()
        first = [] if session.is_direct else [self._process.connector.settings.brief]
        own_time = self._own_time()
        *_, found, _ = yield from self._send(*first, sql.load(batch))
        return self._loaded(batch, batch.ids, found, own_time)

    def _write_if_unchanged(self, batch: Batch, earliest: int) -> Steps[View | None]:
        session, sql, *_ = self._connected()
        latest = earliest + int((_OLDEST_TIME + 2 * session.shortest_trip) * SECOND)
        statements = [sql.lock(batch), sql.write_if(batch, earliest, latest)]
        if session.is_direct:
            return self._write(batch, statements, verdict=1, last=[])
        settings = self._process.connector.settings.brief
        return self._write(batch, [BEGIN, settings, *statements], verdict=3, last=[COMMIT])

    def _decide_under_locks(self, batch: Batch) -> Steps[None]:
        session, sql, *_ = self._connected()
        settings = self._process.connector.settings.patient
        trip = session.begin([BEGIN, settings, sql.lock(batch), sql.load(batch)])
        *_, found, _ = yield from session.carry_on(trip, self._timeout + session.shortest_trip)
        first = view = self._loaded(batch, batch.ids, found, self._own_time())
        while not batch.run(view.rows, first.now):
            view = yield from self._load(batch)
        statements = [sql.write(batch)] if batch.rows else []
        yield from self._write(batch, statements, verdict=None, last=[COMMIT])

    def _write(
        self, batch: Batch, statements: list[Statement], verdict: int | None, last: list[Statement]
    ) -> Steps[View | None]:
        """Commit. Return the rows as they now are, if the statement at `verdict` did not write."""
        session, sql, *_ = self._connected()
        process = self._process
        if batch.rows and (sweep := process.sweeper.after(batch)):
            statements.append(sql.sweep(sweep))
        if batch.woken:
            statements += sql.notify(
                [each for each in batch.woken if each not in process.claimants]
            )
        self._commit = session.begin(statements + last), batch, verdict
        return (yield from self._await_commit(batch))

    def _await_commit(self, batch: Batch) -> Steps[View | None]:
        assert self._commit is not None
        (trip, _, verdict), session = self._commit, self._connected().session
        batch.is_in_doubt, own_time = bool(batch.rows), self._own_time()
        try:
            results = yield from session.carry_on(trip, self._timeout)
        except psycopg.Error:
            if trip.was_refused():
                batch.is_in_doubt, self._commit = False, None
            raise
        if verdict is not None:
            if results[verdict].get_value(0, 2) != b"t":
                batch.is_in_doubt, self._commit = False, None
                return self._loaded(batch, batch.read, results[verdict], own_time)
            session.set_clock(int(results[verdict].get_value(0, 0) or 0))
        batch.is_committed, self._commit = True, None
        if self._process.known.is_full:
            self._process.known.clear()
        self._process.known.learn_from(batch)
        return None

    def _send(self, *statements: Statement) -> Steps[list[PGresult]]:
        session = self._connected().session
        return session.carry_on(session.begin(statements), self._timeout)

    def _loaded(
        self, batch: Batch, ids: Iterable[str], result: PGresult, own_time: int | None
    ) -> View:
        if result.get_value(0, 2) == b"on":
            raise ReadOnlySqlTransaction("the server is read-only")
        self._connected().session.set_clock(server_time := int(result.get_value(0, 0) or 0))
        rows, known = texts_of(ids, result.get_value(0, 1)), self._process.known
        self._guesses_well = all(known.get(row_id) == rows[row_id] for row_id in batch.own_ids)
        if known.is_full:
            known.clear()
        known.update(rows)
        return View(rows, server_time, own_time)

    def _own_time(self) -> int | None:
        return self._process.clock.now() if self._process.clock else None

    def _connected(self) -> Connection:
        assert self._connection is not None
        return self._connection
