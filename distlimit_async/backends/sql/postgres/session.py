"""One connection to PostgreSQL, through libpq, and the round trips on it. Nothing here blocks.

An interrupt can come between any two steps. So a round trip keeps all that it knows in a `Trip`,
from which it can be carried on, and calls libpq from within `list.extend`, which runs in C and
records each result before an interrupt can be raised.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import starmap
from operator import call
from typing import Any

import psycopg
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus, PGconn, PollingStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from distlimit_async._core.clock import monotonic
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async.backends.sql.postgres.statements import Statement
from distlimit_async.backends.sql.steps import Steps, Wait, run_here
from distlimit_async.units import SECOND

_SYNC, _FAILED = int(ExecStatus.PIPELINE_SYNC), int(ExecStatus.FATAL_ERROR)

Send = tuple[Any, ...]  # a function of libpq's, and its arguments


class Silence(Exception):
    """The server has neither read nor answered for this many seconds."""

    def __init__(self, seconds: float, said_before: str = "") -> None:
        """libpq tries a login again without TLS, and may have been told why the first failed."""
        super().__init__(said_before)
        self.seconds = seconds


class Trip:
    """Statements that leave together. Unless they begin a transaction, they are one."""

    is_over = False

    def __init__(self, sends: list[Send]) -> None:
        self.sends = sends
        self.sent: list[None] = []  # an item for each send that has been made
        self.taken: list[PGresult | None] = []  # from libpq, which ends each statement with None

    @property
    def results(self) -> list[PGresult]:
        return [each for each in self.taken if each is not None]

    def error(self) -> psycopg.Error | None:
        for result in self.taken:
            if result is not None and result.status == _FAILED:
                return error_from_result(result)
        return None

    def was_refused(self) -> bool:
        """Whether the server itself failed a statement before the last, so nothing is committed.

        A connection that ends, by a pooler's doing or the server's, may do so after the commit.
        """
        if (error := self.error()) is None or not error.sqlstate or error.sqlstate[:2] == "08":
            return False
        is_first = self.results[0].status == _FAILED and len(self.sends) > 2
        return is_first or error.diag.severity_nonlocalized == "ERROR"


class Session:
    is_direct = False  # It has no pooler, so it keeps its settings and statements, and can listen.

    def __init__(self, conninfo: str, patience: float) -> None:
        """Connect. This blocks, and raises `Silence` if a step takes longer than `patience`."""
        self.connection = connection = PGconn.connect_start(conninfo.encode())
        self.trip: Trip | None = None  # the latest
        self.shortest_trip = patience  # in seconds
        self._names: dict[str, bytes] = {}  # of the prepared statements, by their texts
        self._sent_at = self.answered_at = 0.0
        self._clock_offset = 0
        try:
            self._log_in(patience)
            connection.nonblocking = 1
            connection.enter_pipeline_mode()
        except BaseException:
            connection.finish()
            raise

    @property
    def is_in_transaction(self) -> bool:
        return self.connection.transaction_status != TransactionStatus.IDLE

    def is_stale(self) -> bool:
        """Whether the server has closed it. Ask only while no reply is due."""
        try:
            self.connection.consume_input()  # This may read only the server's last words.
            self.connection.consume_input()
        except psycopg.OperationalError as error:
            raise_if_interrupt(error)
            return True
        return False

    def set_clock(self, server_time: int) -> None:
        """The server has read this time during the last round trip."""
        self._clock_offset = server_time - int(self.answered_at * SECOND)

    def now(self) -> int:
        """The server's time, less however long the last reply took to come."""
        return int(monotonic() * SECOND) + self._clock_offset

    def begin(self, statements: Iterable[Statement]) -> Trip:
        """A round trip that has yet to leave."""
        connection, sends = self.connection, list[Send]()
        for text, parameters in statements:
            if name := self._names.get(text):
                sends.append((connection.send_query_prepared, name, [*parameters]))
            else:
                sends.append((connection.send_query_params, text.encode(), [*parameters]))
        sends.append((connection.pipeline_sync,))
        return Trip(sends)

    def carry_on(self, trip: Trip, patience: float) -> Steps[list[PGresult]]:
        """Send it unless it has left, and return a result for each statement.

        Raises:
            psycopg.Error: A statement failed, or the connection did.
            Silence: The connection is of no more use.
        """
        connection, taken = self.connection, trip.taken
        try:
            if not trip.sent:
                self.trip, self._sent_at = trip, monotonic()
                trip.sent.extend(starmap(call, trip.sends))
            while connection.flush():
                if not (yield Wait(connection.socket, patience, to_write=True)):
                    raise Silence(patience)
            while not (taken and (last := taken[-1]) is not None and last.status == _SYNC):
                if connection.is_busy():
                    if not (yield Wait(connection.socket, patience)):
                        raise Silence(patience)
                    connection.consume_input()
                elif connection.status == ConnStatus.BAD or len(trip.sent) < len(trip.sends):
                    raise psycopg.OperationalError("the connection was closed")
                else:
                    taken.extend(map(call, (connection.get_result,)))
        except psycopg.OperationalError as lost:
            raise trip.error() or lost from None
        if not trip.is_over:
            self.answered_at = monotonic()
            self.shortest_trip = min(self.shortest_trip, self.answered_at - self._sent_at)
            trip.is_over = True
        if error := trip.error():
            raise error
        return trip.results

    def run(self, statements: Sequence[Statement], patience: float) -> list[PGresult]:
        """Make a round trip, and block until it is over."""
        return run_here(self.carry_on(self.begin(statements), patience))

    def ask(self, *statements: Statement, patience: float) -> Any:
        """Make a round trip, and block for the first value of its last statement, read as JSON."""
        *_, last, _ = self.run(statements, patience)
        return json.loads(last.get_value(0, 0) or "null") if last.ntuples else None

    def keep(self, settings: Statement, to_prepare: Iterable[str], patience: float) -> None:
        """It has turned out to be direct. Have the server keep these for as long as it lasts."""
        names = {text: b"distlimit_%d" % number for number, text in enumerate(to_prepare)}
        trip, prepare = self.begin([settings]), self.connection.send_prepare
        trip.sends[:0] = [(prepare, name, text.encode()) for text, name in names.items()]
        run_here(self.carry_on(trip, patience))
        self._names, self.is_direct = names, True

    def close(self) -> None:
        """The server rolls back what is not committed. A forked child must only drop a session."""
        self.connection.finish()

    def _log_in(self, patience: float) -> None:
        connection, state = self.connection, int(PollingStatus.WRITING)
        while state != PollingStatus.OK:
            if state == PollingStatus.FAILED or connection.status == ConnStatus.BAD:
                raise psycopg.OperationalError(connection.error_message.decode(errors="replace"))
            to_write = state == PollingStatus.WRITING
            if not Wait(connection.socket, patience, to_write).block():
                raise Silence(patience, connection.error_message.decode(errors="replace"))
            state = connection.connect_poll()
