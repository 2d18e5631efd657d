"""Prints what the checks find."""

from collections.abc import Sequence

import click
from rich.text import Text

from distlimit_async import PostgresBackend, RedisBackend, SQLiteBackend, Strategy
from distlimit_async._core.policy import checked_name
from distlimit_async.backends.base import Backend
from distlimit_async.cli import naming, output
from distlimit_async.cli.doctor import redis, sqlite
from distlimit_async.cli.doctor.findings import Findings
from distlimit_async.cli.output import one_line

_STYLES = {"ok": "green", "unknown": "dim", "warning": "yellow", "failed": "bold red"}


@click.command()
@output.json_option
@naming.options
def doctor(as_json: bool) -> int:
    """Check that a store has what the library needs, and say how to fix what it lacks.

    This needs only --url or --limiter. The status is 1 if a check failed.
    """
    backend, name, limits = naming.store()
    namespace = "doctor" if name is None else checked_name("--name", name)
    findings = {
        server: [r._replace(found=one_line(r.found), mend=one_line(r.mend)) for r in results]
        for server, results in naming.complete(
            backend, _examine(backend, namespace, limits)
        ).items()
    }
    if as_json:
        output.print_json(
            [{"server": server, **r._asdict()} for server in findings for r in findings[server]]
        )
    else:
        _show(findings)
    return int(any(each.status == "failed" for results in findings.values() for each in results))


async def _examine(backend: Backend, namespace: str, limits: Sequence[Strategy]) -> Findings:
    if isinstance(backend, RedisBackend):
        return await redis.examine(backend, namespace, limits)
    if isinstance(backend, SQLiteBackend):
        return await sqlite.examine(backend, namespace)
    from distlimit_async.cli.doctor import postgres  # which needs an extra

    assert isinstance(backend, PostgresBackend)
    return await postgres.examine(backend, namespace)


def _show(findings: Findings) -> None:
    for server, results in findings.items():
        table = output.table("", "", "")
        table.show_header = False
        for check, status, found, mend in results:
            table.add_row(Text(status, _STYLES[status]), Text(check), Text(found))
            if mend:
                table.add_row("", "", Text(f"To mend: {mend}"))
        output.show(Text(one_line(server), "bold"), table)
