"""What `doctor` asks of a SQLite file."""

import os
import sqlite3
import tempfile
from contextlib import closing

from distlimit_async import AsyncLimiter, LimiterError, SQLiteBackend
from distlimit_async.cli.doctor.findings import Findings, Result, decision

_MEND = "the file must be on a local disk that has room"


async def examine(backend: SQLiteBackend, namespace: str) -> Findings:
    if os.path.exists(backend.path):
        return {backend.path: await _checks(backend, namespace)}
    # A mistyped path must not leave a file behind, so a temporary one beside it stands in.
    try:
        folder = tempfile.TemporaryDirectory(dir=os.path.dirname(backend.path))
    except OSError as error:
        found = f"there is no file, and none can be made: {error.strerror}"
        mend = "correct the path, or make a folder that this user may write to"
        return {backend.path: [Result("reach", "failed", found, mend)]}
    with folder:
        async with SQLiteBackend(os.path.join(folder.name, "trial.db")) as stand_in:
            results = await _checks(stand_in, namespace)
    mend = "if there should be one, correct the path; otherwise the first call makes it"
    return {backend.path: [Result("file", "warning", "there is none yet", mend), *results]}


async def _checks(backend: SQLiteBackend, namespace: str) -> list[Result]:
    try:
        await AsyncLimiter("1/s", backend, name=namespace).peek()
    except LimiterError as error:
        found, _, mend = str(error).partition("; ")
        return [Result("reach", "failed", found, mend or _MEND)]
    with closing(sqlite3.connect(backend.path)) as connection:
        results = [
            Result("reach", "ok", "opened"),
            Result("version", "ok", f"SQLite {sqlite3.sqlite_version}"),
            _integrity(connection),
            _other_tables(connection),
        ]
    return [*results, await decision(backend, namespace, _MEND)]


def _integrity(connection: sqlite3.Connection) -> Result:
    try:
        (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict == "ok":
        return Result("integrity", "ok", "the file is whole")
    mend = "restore the file, or delete it to start with fresh counts"
    return Result("integrity", "failed", verdict, mend)


def _other_tables(connection: sqlite3.Connection) -> Result:
    query = "SELECT count(*) FROM sqlite_master WHERE type = 'table' AND name <> 'distlimit'"
    (others,) = connection.execute(query).fetchone()
    if others:
        found = f"the file has other tables ({others}), and calls wait while those are written"
        return Result("sharing", "warning", found, "give the limiter a file of its own")
    return Result("sharing", "ok", "the file is the limiter's own")
