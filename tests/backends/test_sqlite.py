"""SQLite's own troubles: its lock, its file and its disk."""

import asyncio
import multiprocessing
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendMisconfigured,
    BackendUnavailable,
    FixedWindow,
    Limiter,
    SQLiteBackend,
)
from distlimit_async.backends.sql.sqlite import database as sqlite
from tests.backends.test_loops_and_processes import in_children
from tests.support.blocking import threaded
from tests.support.timeline import admitted, remaining

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

METER = FixedWindow(10**9, 3600, start="first_call")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "limits.db"


def limiter_on(path, limits="5/hour", timeout=30, **options):
    return AsyncLimiter(limits, SQLiteBackend(path, timeout=timeout), name="test", **options)


def other_connection(path):
    return closing(sqlite3.connect(path, isolation_level=None))


async def test_the_table_is_pinned_and_other_tables_are_left_alone(path):
    with other_connection(path) as other:
        other.executescript(
            "CREATE TABLE mine (a); INSERT INTO mine VALUES (1); PRAGMA user_version=7"
        )
        await limiter_on(path).try_acquire("k")
        assert other.execute(
            "SELECT a, user_version FROM mine, pragma_user_version"
        ).fetchall() == [(1, 7)]
        made = other.execute("SELECT sql FROM sqlite_master WHERE tbl_name <> 'mine'")
        assert [" ".join(text.split()) for (text,) in made] == [
            "CREATE TABLE distlimit ( id TEXT PRIMARY KEY, value TEXT NOT NULL, "
            "expires_at INTEGER NOT NULL ) WITHOUT ROWID",
            "CREATE INDEX distlimit_expires_at ON distlimit (expires_at)",
        ]


async def test_the_loop_runs_on_while_a_call_waits_for_the_lock(path):
    limiter = limiter_on(path)
    await limiter.try_acquire("k")
    with other_connection(path) as other:
        other.execute("BEGIN IMMEDIATE")
        call = asyncio.create_task(limiter.try_acquire("k"))
        await asyncio.sleep(0.05)
        assert not call.done()
    assert (await call).remaining == 3


async def test_a_lock_that_stays_busy_is_an_outage(path):
    limiter = limiter_on(path, timeout=0.1)
    lenient = AsyncLimiter("5/hour", limiter.backend, name="test", on_outage="allow")
    await limiter.try_acquire("k")
    with other_connection(path) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(BackendUnavailable, match="stayed locked") as outage:
            await limiter.try_acquire("k")
        assert not outage.value._may_have_run
        assert (await lenient.try_acquire("k")).degraded
    while (decision := await lenient.peek("k")).degraded:
        await asyncio.sleep(0.05)
    assert decision.remaining == 4


async def test_a_full_disk_is_an_outage(path):
    limiter = limiter_on(path)
    await limiter.try_acquire("k")
    connection = limiter.backend._shared.database._connection
    connection.execute("PRAGMA max_page_count = 1")  # which keeps it at its present size
    with pytest.raises(BackendUnavailable, match="full") as outage:
        for number in range(1000):
            await limiter.try_acquire(str(number))
    assert not outage.value._may_have_run
    connection.execute("PRAGMA max_page_count = 1000")
    assert (await limiter.try_acquire(str(number))).remaining == 4


async def test_the_write_ahead_log_stays_bounded(path, monkeypatch):
    monkeypatch.setattr(sqlite, "_CHECKPOINT_ROWS", 50)
    limiter = limiter_on(path, METER)
    await admitted(limiter, 400)
    assert os.path.getsize(f"{path}-wal") < 200 * 4096


@pytest.mark.parametrize(
    ("name", "message"),
    [("no/such.db", "there is no folder"), ("text", "not a database"), ("", "must be a file")],
)
async def test_a_path_that_cannot_work(tmp_path, name, message):
    (tmp_path / "text").write_text("Dear diary. " * 100)
    with pytest.raises(BackendMisconfigured, match=message):
        await limiter_on(tmp_path / name, on_outage="allow").try_acquire("k")
    assert (tmp_path / "text").read_text() == "Dear diary. " * 100


def test_close_lets_go_of_the_file(path):
    limiter = limiter_on(path)
    with limiter.backend:
        asyncio.run(admitted(limiter, 1))
    assert list(path.parent.iterdir()) == [path]


def test_a_read_only_file(path):
    async def first_call():
        async with (limiter := limiter_on(path)).backend:
            await limiter.try_acquire("k")

    asyncio.run(first_call())
    data = bytearray(path.read_bytes())
    data[18] = 3  # SQLite may read such a file but not write it, which unlike a mode binds root.
    path.write_bytes(data)
    with pytest.raises(BackendMisconfigured, match="must be able to write"):
        asyncio.run(first_call())


@pytest.mark.parametrize("bad", ["", ":memory:", "sqlite:///a.db", "a\0", None, b"a.db"])
def test_what_is_not_a_path(bad):
    with pytest.raises((ValueError, TypeError), match="path must"):
        SQLiteBackend(bad)


def test_a_child_keeps_its_counts_when_its_parent_closes_the_file(path):
    """A child that inherited SQLite's record of the locks would write to a log that is deleted."""
    context, limiter = multiprocessing.get_context("fork"), limiter_on(path)
    turns = context.Barrier(2, timeout=60)

    def child():
        asyncio.run(admitted(limiter, 1))
        turns.wait()
        turns.wait()
        asyncio.run(admitted(limiter, 1))

    asyncio.run(admitted(limiter, 1))
    (process := context.Process(target=child, daemon=True)).start()
    turns.wait()
    asyncio.run(admitted(limiter, 1))
    asyncio.run(limiter.backend.aclose())
    turns.wait()
    process.join()
    assert in_children(1, lambda: admitted(limiter, 5)) == [1]


def test_the_file_is_whole_after_a_kill_in_mid_write(path):
    context, limiter = (
        multiprocessing.get_context("fork"),
        limiter_on(path, {"a": METER, "b": METER}),
    )
    answered = context.RawValue("q", 0)

    async def calls():
        while await limiter.try_acquire("k"):
            answered.value += 1

    for kills in range(1, 6):
        before = answered.value
        (child := context.Process(target=lambda: asyncio.run(calls()), daemon=True)).start()
        while answered.value < before + 20 and child.is_alive():
            time.sleep(0.005)
        child.kill()
        child.join()
        left = asyncio.run(remaining(limiter))
        assert left["a"] == left["b"]
        assert before < answered.value <= METER.limit - left["a"] <= answered.value + kills
    with other_connection(path) as other:
        assert other.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_row_that_is_not_even_text_fails_no_other_key(tmp_path):
    async with SQLiteBackend(tmp_path / "limits.db", timeout=30) as backend:
        limiter = AsyncLimiter("5/hour", backend, name="n")
        await limiter.try_acquire("k")
        with closing(sqlite3.connect(backend.path)) as other, other:
            other.execute("UPDATE distlimit SET value = x'ff0022' WHERE id LIKE 'n|k|%'")
        error, sound = await asyncio.gather(*map(limiter.peek, "kj"), return_exceptions=True)
        assert (type(error), sound.remaining) == (BackendMisconfigured, 5)


@pytest.mark.parametrize("kind", [AsyncLimiter, Limiter])
async def test_by_default_a_call_waits_out_the_applications_write(path, kind):
    async with SQLiteBackend(path) as backend:
        limiter = threaded(kind("5/hour", backend, name="test"))
        with other_connection(path) as other:
            other.executescript("CREATE TABLE mine (a); BEGIN; INSERT INTO mine VALUES (1)")
            call = asyncio.create_task(limiter.try_acquire("k"))
            await asyncio.sleep(1.5)
            other.execute("COMMIT")
        assert (await call).remaining == 4


def test_the_callers_own_transaction_is_named_as_the_likely_cause(path):
    with SQLiteBackend(path, timeout=0.1) as backend, other_connection(path) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(BackendUnavailable, match=r"for 0\.1 s, most likely by an open trans"):
            Limiter("5/hour", backend, name="test").try_acquire()


async def test_nobody_can_commit_during_a_checkpoint(path, monkeypatch):
    """Older SQLite can lose a commit that starts the log again just as a checkpoint begins."""
    monkeypatch.setattr(sqlite, "_CHECKPOINT_ROWS", 5)
    limiter, could_write = limiter_on(path, METER), []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as other:
                with suppress(sqlite3.OperationalError):
                    other.execute("BEGIN IMMEDIATE")
                could_write.append(other.in_transaction)

    await limiter.try_acquire("k")
    limiter.backend._shared.database._connection.set_trace_callback(try_to_write)
    await admitted(limiter, 16)
    assert could_write == [False] * 3


def test_no_event_loop_starves_on_the_others(path):
    limiter = limiter_on(path, METER, timeout=1)
    with limiter.backend, ThreadPoolExecutor(40) as threads:
        asyncio.run(admitted(limiter, 1))
        counts = threads.map(lambda _: asyncio.run(admitted(limiter, 200)), range(40))
        assert sum(counts) == 8000 == METER.limit - 1 - asyncio.run(remaining(limiter))["1h"]


async def test_calls_that_are_answered_at_once_leave_the_loop_to_other_tasks(path):
    limiter = limiter_on(path, METER)
    await admitted(limiter, 2)
    other = asyncio.create_task(asyncio.sleep(0))
    await admitted(limiter, 6)
    assert other.done()


def test_a_signal_handler_may_call_within_a_transaction_and_is_told_why_it_cannot(path):
    errors = []

    def clock():  # which is read within the transaction
        if errors == ["armed"]:
            errors.clear()
            with pytest.raises(BackendUnavailable, match="open transaction") as caught:
                limiter.try_acquire()
            errors.append(caught.value)
        return time.time()

    with SQLiteBackend(path, timeout=0.1, clock=clock) as backend:
        limiter = Limiter("5/hour", backend, name="test")
        errors.append("armed")
        assert limiter.try_acquire().remaining == 4
        assert len(errors) == 1 and errors != ["armed"]
