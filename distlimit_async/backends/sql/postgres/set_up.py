"""What a new connection does first: find the table or make it, and check its version."""

import logging
from typing import Any, NamedTuple

from psycopg.errors import InsufficientPrivilege

from distlimit_async.backends.sql.postgres.session import Session
from distlimit_async.backends.sql.postgres.statements import (
    BEGIN,
    COMMIT,
    Statement,
    Statements,
    configure,
    lock_for_set_up,
    look_around,
    quoted,
)
from distlimit_async.backends.sql.postgres.url import Target
from distlimit_async.backends.sql.schema import check_version
from distlimit_async.errors import BackendMisconfigured

OLDEST = 12

_LONGEST_IDLE = 5.0  # seconds, or `patience` if that is more, for which one holds others up

_log = logging.getLogger("distlimit_async")


class Found(NamedTuple):
    """A table with our name."""

    schema: str
    is_on_search_path: bool  # and the first there
    has_unreviewed_grants: bool  # It is this role's own, and was made with default privileges.


class Surroundings(NamedTuple):
    server_pid: int
    role: str
    current_schema: str | None  # where a new table would go
    time: int
    tables: list[Found]


class Grantee(NamedTuple):
    role: str  # quoted
    has_the_defaults: bool  # Its privileges are just those that new tables are given.
    may_log_in: bool  # or one who inherits from it may, so a limiter could be using them


class SetUp:
    def __init__(
        self, session: Session, target: Target, table: str, where: str, patience: float
    ) -> None:
        self._session, self._target, self._table = session, target, table
        self._where, self._patience = where, patience

    def run(self) -> tuple[Statements, Surroundings]:
        if (major := self._session.connection.server_version // 10_000) < OLDEST:
            raise BackendMisconfigured(f"{self._where} is version {major}; {OLDEST} is the oldest")
        around = self._look_around()
        schema, found = self._choose_schema(around)
        if found is None or found.has_unreviewed_grants:  # Others may be about to do the same.
            idle = max(self._patience, _LONGEST_IDLE)
            around = self._look_around(BEGIN, configure(idle, idle), lock_for_set_up(self._table))
            schema, found = self._choose_schema(around)
        sql = Statements(schema, self._table)
        if found is None:
            self._create(sql, around.role)
        self._check_version(sql, around.role)
        if found and found.has_unreviewed_grants:
            self._review_grants(sql)
        if self._session.is_in_transaction:
            self._run(COMMIT)
        return sql, around

    def _look_around(self, *first: Statement) -> Surroundings:
        pid, role, schema, time, tables = self._run(*first, look_around(self._table))
        self._session.set_clock(time)
        return Surroundings(pid, role, schema, time, [Found(*each) for each in tables])

    def _choose_schema(self, around: Surroundings) -> tuple[str, Found | None]:
        """A role's own schema comes first on its search_path, which must not split the counts."""
        chosen = self._target.schema
        for found in around.tables:
            if found.schema == chosen if chosen else found.is_on_search_path:
                return found.schema, found
        if not (schema := chosen or around.current_schema):
            raise BackendMisconfigured(
                f"no schema on the search_path of the role {around.role!r} exists in "
                f"{self._where}; create one, or choose another with schema="
            )
        if around.tables and not (chosen or self._target.has_search_path):
            other, table = around.tables[0].schema, quoted(self._table)
            raise BackendMisconfigured(
                f"{self._where} has the table {quoted(other)}.{table}, and the role "
                f"{around.role!r} would count apart from it in {quoted(schema)}.{table}; add "
                f"schema={other} to the URL to share the counts, or schema={schema} to part them"
            )
        return schema, None

    def _create(self, sql: Statements, role: str) -> None:
        try:
            self._run(*sql.create(), sql.write_version)
        except InsufficientPrivilege as error:
            raise BackendMisconfigured(
                f"the role {role!r} may not create a table in {self._where}. "
                f"Have a role that may run this:\n{_script(*sql.create(), sql.grant(role))}"
            ) from error

    def _check_version(self, sql: Statements, role: str) -> None:
        try:
            if (version := self._run(sql.read_version)) is not None:
                check_version(version, self._where)
            else:
                self._run(sql.write_version)
        except InsufficientPrivilege as error:
            mend = [sql.grant_schema(role), sql.grant(role)]
            if "row-level security" in str(error):  # Its grants alone keep others out.
                mend = [Statement(f"ALTER TABLE {sql.table} DISABLE ROW LEVEL SECURITY")]
            raise BackendMisconfigured(
                f"the role {role!r} may not use the table in {self._where}. "
                f"Have its owner run this:\n{_script(*mend)}"
            ) from error

    def _review_grants(self, sql: Statements) -> None:
        """Close a table that default privileges opened, to roles that no limiter can be using."""
        grantees = [Grantee(*each) for each in self._run(sql.grantees())]
        roles = [each.role for each in grantees if each.has_the_defaults and not each.may_log_in]
        self._run(*([sql.revoke(roles)] if roles else []), sql.comment)
        if roles:
            message = "%s in %s was open by default privileges to %s, which are now revoked"
            _log.warning(message, sql.table, self._where, ", ".join(roles))

    def _run(self, *statements: Statement) -> Any:
        return self._session.ask(*statements, patience=self._patience)


def _script(*statements: Statement) -> str:
    return "\n".join(f"{each.text};" for each in statements)
