"""What `doctor` asks of PostgreSQL."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import psycopg

from distlimit_async import BackendMisconfigured, LimiterError, PostgresBackend
from distlimit_async.backends.sql.postgres.connector import Connection, Connector
from distlimit_async.backends.sql.postgres.database import Postgres
from distlimit_async.backends.sql.postgres.failures import translated
from distlimit_async.backends.sql.postgres.session import Silence
from distlimit_async.backends.sql.postgres.set_up import Grantee
from distlimit_async.backends.sql.postgres.statements import Statement, Statements, quoted
from distlimit_async.cli.doctor.findings import Findings, Result, decision, round_trip

_SETTINGS = Statement(
    "SELECT json_object_agg(name, setting) FROM pg_settings "
    "WHERE name IN ('server_version', 'fsync', 'synchronous_commit', 'autovacuum')"
)


async def examine(backend: PostgresBackend, namespace: str) -> Findings:
    """The checks block, as nothing else runs meanwhile."""
    connector = cast(Postgres, backend._shared.database).connector
    try:
        results = await _checks(connector)
    except (LimiterError, psycopg.Error, Silence) as error:
        results = [_unreachable(translated(error, connector.name, connector.target))]
    else:
        mend = "the role needs SELECT, INSERT, UPDATE and DELETE on the table"
        results.append(await decision(backend, namespace, mend))
    return {str(connector.target): results}


def _unreachable(error: LimiterError) -> Result:
    mend = "check the URL's host and port, and that a writable server runs there"
    if isinstance(error, BackendMisconfigured):
        mend = "do as that says"
    return Result("reach", "failed", str(error), mend)


async def _checks(connector: Connector) -> list[Result]:
    connection = connector.connect()
    session, sql = connection.session, connection.sql
    ask: Callable[[Statement], Any] = partial(session.ask, patience=connector.patience)

    async def ping() -> None:
        ask(Statement("SELECT 1"))

    try:
        settings, how = ask(_SETTINGS), "with" if session.connection.ssl_in_use else "without"
        return [
            Result("reach", "ok", f"connected {how} TLS"),
            Result("version", "ok", f"PostgreSQL {settings['server_version']}"),
            _pooling(session.is_direct),
            _table(connection, connector),
            _access(sql, [Grantee(*each) for each in ask(sql.grantees())]),
            _persistence(settings),
            _vacuum(settings),
            await round_trip(ping),
        ]
    finally:
        session.close()


def _pooling(is_direct: bool) -> Result:
    if is_direct:
        return Result("topology", "ok", "a direct connection: waiters are notified")
    return Result("topology", "ok", "a pooler: waiters poll for what other processes free")


def _table(connection: Connection, connector: Connector) -> Result:
    table, target = connection.sql.table, connector.target
    tables = [f"{quoted(t.schema)}.{quoted(connector.table)}" for t in connection.around.tables]
    others = [each for each in tables if each != table]
    if others and not (target.schema or target.has_search_path):
        found = f"this role counts in {table}, and others may count apart in {', '.join(others)}"
        return Result("table", "warning", found, "choose one with schema= in every process's URL")
    return Result("table", "ok", table)


def _access(sql: Statements, grantees: list[Grantee]) -> Result:
    if by_default := [each.role for each in grantees if each.has_the_defaults]:
        found = f"default privileges have opened the table to {', '.join(by_default)}"
        mend = f"for those that run no limiter, have its owner run: {sql.revoke(by_default).text};"
        return Result("access", "warning", found, mend)
    others = "".join(f", {each.role}" for each in grantees)
    return Result("access", "ok", f"granted to its owner{others}")


def _persistence(settings: dict[str, str]) -> Result:
    if off := [name for name in ("fsync", "synchronous_commit") if settings[name] == "off"]:
        found = f"{off[0]} is off, so a crash can forget calls that were answered"
        return Result("persistence", "warning", found, f"turn {off[0]} on")
    return Result("persistence", "ok", "each commit is synced")


def _vacuum(settings: dict[str, str]) -> Result:
    if settings["autovacuum"] == "off":
        found = "autovacuum is off, so the table grows with every call"
        return Result("vacuum", "warning", found, "turn autovacuum on")
    return Result("vacuum", "ok", "autovacuum is on")
