"""SQLite and PostgreSQL: beside pyrate-limiter's stores, and as they fill."""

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
    "thread": ("One blocking thread", 1, 0, 1),
    "1": ("One task", 1, 1, 1),
    "1-spread": ("One task on 1,000 keys", 1, 1, 1000),
    "64": ("64 tasks on one key", 1, 64, 1),
    "spread": ("64 tasks on 1,000 keys", 1, 64, 1000),
    "four": ("4 processes of 16 tasks on one key", 4, 16, 1),
    "workers": ("4 processes of one blocking thread, on one key", 4, 0, 1),
}
SIZES = {  # whether it is a log, then the smaller size and the larger
    "Keys, called at random by 64 tasks": (False, 100_000, 1_000_000),
    "Entries of one full log, called by one task": (True, 100, 10_000),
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
    rows = []
    with stores() as (makers, versions):
        for store, case in itertools.product(makers, options.chosen(CASES)):
            (title, processes, tasks, keys), url = CASES[case], makers[store]()
            with ExitStack() as stack:
                teams = [
                    [
                        stack.enter_context(Worker(job, url, tasks, keys, peer=job is not jobs[0]))
                        for _ in range(processes)
                    ]
                    for job in jobs
                ]
                ours, *peers = _take_turns(teams, options)
            beside = [f"{peers[0]:,.0f}", report.times(ours / peers[0])] if peers else ["", ""]
            rows.append([store, title, f"{ours:,.0f}", *beside])
    head = ["Store", "Case", "Admissions/s", "pyrate-limiter", "Ratio"]
    return [report.table(head, rows), versions]


def sql_scale(redis_url: str, options: Options) -> list[str]:
    rows = []
    with stores() as (makers, versions):
        for store, (title, (is_log, *sizes)) in itertools.product(makers, SIZES.items()):
            with ExitStack() as stack:
                teams = [
                    [stack.enter_context(Worker(sql_jobs.stored, makers[store](), size, is_log))]
                    for size in sizes
                ]
                small, large = _take_turns(teams, options)
            cells = (f"{number:,.0f}" for number in (*sizes, small, large))
            rows.append([store, title, *cells, report.times(large / small)])
    head = ["Store", "What is stored", "Few", "Many", "Decisions/s with few", "With many", "Ratio"]
    return [report.table(head, rows), versions]
