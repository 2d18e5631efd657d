"""SQLite and PostgreSQL, beside pyrate-limiter's stores."""

import itertools
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from tests.support.postgres import Postgres

from . import report, sql_jobs
from .race import Options
from .worker import Worker

CASES = {  # the title, then processes, tasks in each (or 0 for a blocking thread), and keys
    "thread": ("One thread", 1, 0, 1),
    "task": ("One task", 1, 1, 1),
    "task-spread": ("One task on 1,000 keys", 1, 1, 1000),
    "tasks": ("64 tasks", 1, 64, 1),
    "spread": ("64 tasks on 1,000 keys", 1, 64, 1000),
    "four": ("4 processes of 16 tasks", 4, 16, 1),
    "workers": ("4 processes of one thread", 4, 0, 1),
}


@contextmanager
def stores() -> Iterator[tuple[dict[str, Callable[[], str]], str]]:
    """For each store, a function that gives the URL of an empty database; and their versions."""
    serials = itertools.count()
    with tempfile.TemporaryDirectory() as folder, Postgres(fsync=True) as server:

        def database() -> str:
            server.sql(f"CREATE DATABASE {(name := f'db{next(serials)}')}")
            return server.url_for("postgres", name)

        makers = {"SQLite": lambda: f"sqlite:///{folder}/{next(serials)}", "PostgreSQL": database}
        postgres = server.sql("SHOW server_version").split()[0]
        yield makers, f"SQLite {sqlite3.sqlite_version} and PostgreSQL {postgres}."


def _take_turns(teams: list[list[Worker]], options: Options) -> list[float]:
    """Each team's median rate. A team's processes run at once."""
    rates: list[list[float]] = [[] for _ in teams]
    for worker in itertools.chain(*teams):
        worker.send()
    for worker in itertools.chain(*teams):
        worker.receive()
    for _ in range(options.rounds):
        for team, own in zip(teams, rates, strict=True):
            for worker in team:
                worker.send(options.seconds)
            own.append(sum(worker.receive() for worker in team))
    return list(map(median, rates))


def sql(redis_url: str, options: Options) -> list[str]:
    jobs = [sql_jobs.ours] if options.alone else [sql_jobs.ours, sql_jobs.pyrate]

    def cell(url: str, processes: int, tasks: int, keys: int) -> str:
        with ExitStack() as stack:
            teams = [
                [
                    stack.enter_context(Worker(job, url, tasks, keys, peer=job is not jobs[0]))
                    for _ in range(processes)
                ]
                for job in jobs
            ]
            ours, *peers = _take_turns(teams, options)
        return f"{ours:,.0f}" + (f" ({report.times(ours / peers[0])})" if peers else "")

    with stores() as (makers, versions):
        rows = [
            [title, *(cell(new_url(), *load) for new_url in makers.values())]
            for title, *load in map(CASES.get, options.chosen(CASES))
        ]
    return [report.table(["Case", *makers], rows), versions]
