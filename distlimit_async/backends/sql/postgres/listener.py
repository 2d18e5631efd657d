"""Hears other processes' wake-ups, with a connection of its own on the background loop."""

import asyncio
from enum import Enum, auto

import psycopg

from distlimit_async._core.clock import monotonic
from distlimit_async._core.forks import restart_after_fork
from distlimit_async.backends.background import background, in_thread
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.sql.postgres.connector import Connector
from distlimit_async.backends.sql.postgres.session import Session
from distlimit_async.backends.sql.postgres.statements import Statement, channel_of

_PAUSE = 1.0  # seconds between two attempts to connect; waiters poll meanwhile


class State(Enum):
    STOPPED = auto()
    STARTING = auto()
    LISTENING = auto()


class Listener:
    _state: State
    _session: Session | None  # while it listens
    _socket: int

    def __init__(self, connector: Connector, claimants: Claimants) -> None:
        self._connector, self._claimants = connector, claimants
        self._not_before = 0.0
        self._start_afresh()
        restart_after_fork(self)

    def start(self) -> None:
        """Listen, unless it does already. This never blocks."""
        if self._state is State.STOPPED and monotonic() >= self._not_before:
            background.call(self._open)

    def stop(self) -> None:
        if background.is_running:
            background.call(self._close)

    def _open(self) -> None:
        if self._state is State.STOPPED:
            self._state = State.STARTING
            in_thread(self._connect).add_done_callback(self._opened)

    def _connect(self) -> Session:
        connector = self._connector
        session = connector.connect().session
        session.run([Statement(f"LISTEN {channel_of(connector.table)}")], connector.patience)
        return session

    def _opened(self, opening: asyncio.Future[Session]) -> None:
        if opening.exception() is not None:
            self._not_before = monotonic() + _PAUSE
            self._close()
        elif self._state is not State.STARTING:
            opening.result().close()
        else:
            session = self._session = opening.result()
            self._socket = session.connection.socket
            opening.get_loop().add_reader(self._socket, self._read, session)
            self._claimants.wake_all()
            self._state = State.LISTENING

    def _read(self, session: Session) -> None:
        try:
            session.connection.consume_input()
        except psycopg.OperationalError:
            return self._close()
        while notification := session.connection.notifies():
            words = notification.extra.split()
            self._claimants.wake([int(word) for word in words if word.isdigit()])

    def _close(self) -> None:
        if self._session:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._session.close()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._state, self._session = State.STOPPED, None
