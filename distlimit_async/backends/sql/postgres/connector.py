"""Opens sessions on whichever of a URL's hosts is writable. This blocks."""

from collections.abc import Mapping
from contextlib import suppress
from os import R_OK, access
from os.path import isfile
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_attempts, make_conninfo

from distlimit_async._core.clock import monotonic
from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.threads import beside_greenlets, start_thread
from distlimit_async.backends.sql.postgres.failures import translated
from distlimit_async.backends.sql.postgres.session import Session, Silence
from distlimit_async.backends.sql.postgres.set_up import SetUp, Surroundings
from distlimit_async.backends.sql.postgres.statements import BEGIN, COMMIT, Settings, Statements
from distlimit_async.backends.sql.postgres.url import Target
from distlimit_async.errors import BackendMisconfigured, LimiterError

# In seconds. Once its server has refused a login, PgBouncer says nothing for 15 s.
_LONGEST_CONNECT = _FAULT_LASTS = 30.0
_TLS_FILES = "sslrootcert", "sslcert", "sslkey", "sslcrl"


class Connection(NamedTuple):
    """A session that is set up."""

    session: Session
    sql: Statements
    around: Surroundings
    host: str


class Connector:
    def __init__(self, target: Target, table: str, timeout: float) -> None:
        self.target, self.table, self.name = target, table, f"PostgreSQL at {target}"
        self.patience = target.connect_timeout or timeout  # for each step, with each host
        self.settings = Settings.for_timeout(timeout)
        self.shunned: set[str] = set()  # hosts that have failed, and are tried last
        self._fault: tuple[BackendMisconfigured, float] | None = None  # and until when it stands
        self._start_afresh()
        restart_after_fork(self)

    def connect(self) -> Connection:
        """Raises a `LimiterError` if no host will do."""
        with suppress(IndexError):
            spare = self._spare.pop()
            if not spare.session.is_stale():
                return spare
        try:
            return self._connect(self.patience)
        except LimiterError as error:
            raise_if_interrupt(error)
            if isinstance(error, BackendMisconfigured) or not isinstance(error.__cause__, Silence):
                raise
            self._try_patiently()
            if self._fault and monotonic() < self._fault[1]:
                raise BackendMisconfigured(*self._fault[0].args) from self._fault[0].__cause__
            raise

    def close(self) -> None:
        self._start_afresh()

    def _try_patiently(self) -> None:
        """A slow login would never succeed if each attempt ended with its callers' wait."""
        spare, trying = self._spare, self._trying

        def attempt() -> None:
            try:
                with suppress(LimiterError):
                    spare[:] = [self._connect(_LONGEST_CONNECT)]
            finally:
                trying.clear()

        if self.patience < _LONGEST_CONNECT and trying.setdefault("attempt", attempt) is attempt:
            try:
                start_thread(attempt)
            except RuntimeError as error:
                trying.clear()
                raise_if_interrupt(error)

    def _connect(self, patience: float) -> Connection:
        errors: list[LimiterError] = []
        for host, options in self._hosts():
            try:
                connection = self._open(host, options, patience)
            except (psycopg.Error, Silence, BackendMisconfigured) as error:
                raise_if_interrupt(error)
                errors.append(translated(error, self.name, self.target))
                self.shunned.add(host)
            else:
                self._fault = None
                self.shunned.discard(host)
                return connection
        for failure in errors:
            if isinstance(failure, BackendMisconfigured):
                self._fault = failure, monotonic() + _FAULT_LASTS
                raise failure
        raise next((each for each in errors if isinstance(each.__cause__, Silence)), errors[0])

    def _hosts(self) -> list[tuple[str, Mapping[str, Any]]]:
        options = self.target.options
        for option in _TLS_FILES:  # libpq would connect without a file that it cannot find.
            path = options.get(option, "system")
            if path != "system" and not (isfile(path) and access(path, R_OK)):
                raise BackendMisconfigured(f"{option} must be a readable file, not {path!r}")
        try:
            attempts = beside_greenlets(lambda: conninfo_attempts(options))
        except (psycopg.Error, UnicodeError) as error:
            raise_if_interrupt(error)
            raise translated(error, self.name, self.target) from error
        hosts = [(f"{a.get('hostaddr') or a.get('host')}:{a.get('port')}", a) for a in attempts]
        return sorted(hosts, key=lambda host: host[0] in self.shunned)

    def _open(self, host: str, options: Mapping[str, Any], patience: float) -> Connection:
        session = Session(make_conninfo(**options), patience)
        try:
            sql, around = SetUp(session, self.target, self.table, self.name, patience).run()
            # A pooler makes up the process id that it gives at login.
            is_own = around.server_pid == session.connection.backend_pid
            if is_own and not self.target.is_pooled:
                frequent = BEGIN.text, COMMIT.text, self.settings.patient.text, *sql.frequent
                session.keep(self.settings.for_session, frequent, patience)
        except BaseException:
            session.close()
            raise
        return Connection(session, sql, around, host)

    def _start_afresh(self) -> None:
        self._spare: list[Connection] = []  # from a patient attempt; it closes if it is dropped
        self._trying: dict[str, object] = {}
