"""A SQLite file that is deleted or replaced while a process has it open."""

import os
import sqlite3
from contextlib import closing

import pytest

from distlimit_async import Limiter, SQLiteBackend
from tests.blocking.test_processes import posix, run

pytestmark = posix

LOGS = pytest.mark.parametrize("with_logs", [False, True], ids=["alone", "with its logs"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "limits.db"


@pytest.fixture
def limiter(path):
    """It has made 30 calls, which are all in the write-ahead log."""
    with SQLiteBackend(path, timeout=30) as backend:
        limiter = Limiter("100/hour", backend, name="test")
        for _ in range(30):
            limiter.try_acquire()
        yield limiter


def call_from_a_new_process(path):
    return int(run("print(limiter.try_acquire().remaining)", f"sqlite:///{path}")[0])


def call_from_a_new_backend(path):
    with SQLiteBackend(path, timeout=30) as backend:
        return Limiter("100/hour", backend, name="test").try_acquire().remaining


NEWCOMERS = pytest.mark.parametrize("newcomer", [call_from_a_new_process, call_from_a_new_backend])


def delete_logs(path):
    for suffix in "-wal", "-shm":
        os.unlink(f"{path}{suffix}")


def replace(path):
    """Put a file in its place that has 7 calls, and a table of the application's."""
    other = path.with_name("other.db")
    with closing(sqlite3.connect(other)) as connection, connection:
        connection.execute("CREATE TABLE orders (note)")
        connection.executemany("INSERT INTO orders VALUES (?)", [("x" * 100,)] * 500)
    with SQLiteBackend(other) as backend:
        Limiter("100/hour", backend, name="test").try_acquire(cost=7)
    other.replace(path)


def assert_is_whole(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("SELECT count(*) FROM orders").fetchall() == [(500,)]


@LOGS
@NEWCOMERS
@pytest.mark.parametrize("newcomer_is_first", [False, True])
@pytest.mark.parametrize("change", [os.unlink, replace])
def test_all_count_in_the_file_that_has_the_name(
    path, limiter, change, with_logs, newcomer, newcomer_is_first
):
    change(path)
    if with_logs:
        delete_logs(path)
    turns = [lambda: limiter.try_acquire().remaining, lambda: newcomer(path)]
    first, second = turns[::-1] if newcomer_is_first else turns
    left = 93 if change is replace else 100
    assert [first(), second(), first()] == [left - 1, left - 2, left - 3]
    limiter.backend.close()
    if change is replace:
        assert_is_whole(path)


def test_closing_takes_the_old_log_away(path, limiter):
    replace(path)
    limiter.backend.close()
    assert_is_whole(path)


def test_so_does_an_exit(path):
    replace(path.with_name("new.db"))
    program = f"limiter.try_acquire(); os.replace({str(path.with_name('new.db'))!r}, backend.path)"
    run(program, f"sqlite:///{path}")
    assert_is_whole(path)


def test_a_file_that_is_moved_keeps_its_last_calls(path, limiter):
    moved = path.rename(path.with_name("moved.db"))
    assert limiter.try_acquire().remaining == 99
    assert call_from_a_new_backend(moved) == 69


def test_a_link_that_is_changed_leaves_the_first_file_its_log(path, limiter):
    (link := path.with_name("link.db")).symlink_to(path)
    with SQLiteBackend(link) as backend:
        linked = Limiter("100/hour", backend, name="test")
        assert linked.try_acquire().remaining == 69
        link.unlink()
        link.symlink_to(path.with_name("next.db"))
        assert linked.try_acquire().remaining == 99
    assert (limiter.try_acquire().remaining, call_from_a_new_process(path)) == (68, 67)


def test_the_log_of_a_killed_process_is_kept_also_in_a_copy(path, tmp_path):
    run("limiter.try_acquire(cost=40); os._exit(0)", f"sqlite:///{path}")
    for suffix in "", "-wal":
        (tmp_path / f"copy.db{suffix}").write_bytes((tmp_path / f"limits.db{suffix}").read_bytes())
    assert [call_from_a_new_backend(each) for each in (path, tmp_path / "copy.db")] == [59, 59]
