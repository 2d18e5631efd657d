"""The command line on SQLite and PostgreSQL."""

import asyncio
import json
import sys

import pytest

from distlimit_async import AsyncLimiter
from tests.cli.process import Cli
from tests.support.servers import free_port
from tests.support.stores import backend_on, on_sql, query
from tests.support.timeline import admitted

API = "--name", "api", "--rate", "3/hour"


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
def test_a_key_is_reset(store):
    limiter = AsyncLimiter("3/hour", backend_on(store), name="api")
    assert asyncio.run(admitted(limiter, 4)) == 3
    Cli().ok("reset", "k", *API, "--url", store)
    assert asyncio.run(admitted(limiter, 4)) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["peek", "k", "--url", "sqlite:///a.db", "--prefix", "p"], "takes no --prefix"),
        (["peek", "k", "--url", "memory://"], "no counts that another process can reach"),
    ],
)
def test_what_does_not_apply(tmp_path, words, message):
    (tmp_path / "a.db").touch()
    assert message in Cli(cwd=tmp_path).error(*words, *API, status=2)


def doctor(url):
    """Its exit status, and the status of each check."""
    result = Cli(url)("doctor", "--json")
    assert result.stderr == ""
    return result.returncode, {each["check"]: each["status"] for each in json.loads(result.stdout)}


@on_sql
def test_doctor_passes_a_healthy_database(store):
    asyncio.run(admitted(AsyncLimiter("3/hour", backend_on(store), name="api"), 1))
    status, checks = doctor(store)
    assert (status, checks["reach"], checks["version"], checks["decision"]) == (0, "ok", "ok", "ok")
    # The tests' PostgreSQL does not sync, and a busy machine can slow a round trip.
    assert {name for name in checks if checks[name] != "ok"} <= {"persistence", "round trip"}
    assert checks.get("persistence") == (None if store.startswith("sqlite") else "warning")


def test_doctor_on_a_database_that_cannot_be_used(postgres, tmp_path):
    (tmp_path / "text").write_text("Dear diary. " * 100)
    urls = [postgres.url_for("postgres", "nope"), postgres.url_for("postgres", port=free_port())]
    for url in *urls, f"sqlite:///{tmp_path}/text", f"sqlite:///{tmp_path}/no/such.db":
        assert doctor(url) == (1, {"reach": "failed"})


def test_doctor_tries_the_folder_of_a_file_that_is_yet_to_be_made(tmp_path):
    status, checks = doctor(f"sqlite:///{tmp_path}/new.db")
    assert (status, checks["file"], checks["decision"]) == (0, "warning", "ok")
    assert list(tmp_path.iterdir()) == []


def test_doctor_warns_of_the_applications_own_file(tmp_path):
    query(None, url := f"sqlite:///{tmp_path}/app.db", "CREATE TABLE orders (id)")
    assert doctor(url)[1]["sharing"] == "warning"


def test_only_run_creates_a_file(tmp_path):
    cli, options = Cli(cwd=tmp_path), [*API, "--url", "sqlite:///typo.db"]
    for words in ["peek", "k"], ["block", "k", "1h"]:
        assert "there is no file" in cli.error(*words, *options, status=2)
    assert list(tmp_path.iterdir()) == []
    cli.ok("run", "k", *options, "--", sys.executable, "-c", "")
    cli.ok("peek", "k", *options)
