"""PostgreSQL's own troubles: roles, locks, lost replies and restarts."""

import asyncio
import os
import time

import asyncpg
import pytest

from distlimit_async import AsyncLimiter, BackendMisconfigured, BackendUnavailable, PostgresBackend
from distlimit_async.backends.sql.postgres_sql import Statements, lock_of
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.servers import until, wait_until
from tests.support.timeline import admitted
from tests.waiting.crowd import Crowd


@pytest.fixture
async def limiter_on():
    backends = []

    def make(url, limits="5/hour", **options):
        backends.append(PostgresBackend(url, **{"timeout": 30, **options}))
        return AsyncLimiter(limits, backends[-1], name="test")

    yield make
    for backend in backends:
        await backend.aclose()


async def once_it_answers(limiter):
    while True:
        try:
            return await limiter.peek("k")
        except BackendUnavailable:
            await asyncio.sleep(0.05)


def test_the_table_and_its_locks_are_pinned():
    sql = Statements("distlimit", 1)
    assert " ".join(sql.create.split()) == (
        'CREATE TABLE "distlimit" ( id text COLLATE "C" PRIMARY KEY, value text NOT NULL, '
        "expires_at bigint NOT NULL, lock integer NOT NULL DEFAULT 0 ) WITH (fillfactor = 70); "
        'CREATE INDEX ON "distlimit" (expires_at);'
    )
    assert (sql.channel, lock_of("api|k|block")) == ("distlimit_1850929861", 2041)


@pytest.mark.parametrize("table", ['Odd "name"; --', "a.b $1 {} é", "x" * 63])
async def test_the_table_is_quoted(postgres, limiter_on, table):
    assert await admitted(limiter_on(postgres.url, table=table), 6) == 5
    assert table in postgres.sql("SELECT tablename FROM pg_tables").splitlines()


@pytest.mark.parametrize("table", ["", "x" * 64, "a\0", None])
def test_a_bad_table_name(table):
    with pytest.raises((ValueError, TypeError), match="table must be 1 to 63 bytes"):
        PostgresBackend("postgresql://", table=table)


async def test_a_role_that_may_not_create_tables_is_told_what_to_run(postgres, limiter_on):
    postgres.sql("CREATE ROLE app LOGIN PASSWORD 'pw'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    limiter = limiter_on(postgres.url_for("app:pw"), table="for_app")
    with pytest.raises(BackendMisconfigured, match="may not create a table") as error:
        await limiter.try_acquire("k")
    _, statements = str(error.value).split("\n", 1)
    postgres.sql(statements)
    assert await admitted(limiter, 6) == 5


@pytest.mark.parametrize(
    ("login", "database", "remedy"),
    [
        ("nobody:hunter2", "postgres", "user and password"),
        ("postgres", "nope", "create the database"),
    ],
)
async def test_a_wrong_url_is_no_outage(postgres, limiter_on, login, database, remedy):
    with pytest.raises(BackendMisconfigured, match=remedy) as error:
        await limiter_on(postgres.url_for(login, database)).try_acquire("k")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("connect_timeout=10", "connect_timeout.*remove or correct that option"),
        ("statement_timeout=abc", "statement_timeout.*remove or correct that option"),
        ("max_connections=5", "max_connections.*remove or correct that option"),
        ("sslmode=verify-full&sslrootcert=/no/such.pem", "sslrootcert must be a readable file"),
        ("sslmode=require&sslcert=/no/such.pem", "sslcert must be a readable file"),
        (f"sslmode=verify-full&sslrootcert={os.devnull}", "sslrootcert must be a readable file"),
        (f"sslmode=verify-full&sslrootcert={__file__}", "sslrootcert, sslcert and sslkey"),
    ],
    ids=lambda text: text[:40],
)
async def test_a_wrong_option_is_no_outage(postgres, limiter_on, option, remedy):
    with pytest.raises(BackendMisconfigured, match=remedy):
        await limiter_on(f"{postgres.url}?{option}").try_acquire("k")


async def test_an_option_that_a_pooler_refuses_is_no_outage(pgbouncer, limiter_on):
    with pytest.raises(BackendMisconfigured, match=r"keepalives.*remove or correct that option"):
        await limiter_on(f"{pgbouncer.url}?keepalives=1").try_acquire("k")


async def test_ssl_is_sqlalchemys_spelling_of_sslmode(postgres_url, limiter_on):
    assert await limiter_on(f"{postgres_url}?ssl=disable").try_acquire("k")
    with pytest.raises(BackendUnavailable, match="rejected SSL upgrade"):
        await limiter_on(f"{postgres_url}?ssl=require").try_acquire("k")


async def test_a_role_that_may_not_connect_is_told_so(postgres, limiter_on):
    postgres.sql("CREATE ROLE visitor LOGIN PASSWORD 'pw'")
    postgres.sql("CREATE DATABASE private")
    postgres.sql("REVOKE CONNECT ON DATABASE private FROM PUBLIC")
    with pytest.raises(BackendMisconfigured, match="needs the right to connect"):
        await limiter_on(postgres.url_for("visitor:pw", "private")).try_acquire("k")


async def test_a_lock_that_stays_busy_is_an_outage(postgres_url, limiter_on):
    limiter = limiter_on(postgres_url, timeout=0.5)
    await once_it_answers(limiter)
    other = await asyncpg.connect(postgres_url)
    await other.execute("BEGIN; LOCK TABLE distlimit")
    with pytest.raises(BackendUnavailable, match="locked") as outage:
        await limiter.try_acquire("k")
    await other.close()
    assert not outage.value._may_have_run
    assert (await once_it_answers(limiter)).remaining == 5


async def test_a_full_disk_is_an_outage(postgres, postgres_url, limiter_on):
    limiter = limiter_on(postgres_url)
    await limiter.peek("k")
    postgres.sql(
        "CREATE OR REPLACE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN RAISE disk_full; END';"
        "CREATE TRIGGER no_room BEFORE INSERT ON distlimit EXECUTE FUNCTION no_room()"
    )
    with pytest.raises(BackendUnavailable, match="disk_full") as outage:
        await limiter.try_acquire("k")
    assert not outage.value._may_have_run


async def test_a_lost_reply_never_charges_twice(postgres, postgres_url, limiter_on):
    with Proxy(postgres.port) as proxy:
        limiter = limiter_on(postgres.url_for("postgres", port=proxy.port))
        permit = await limiter.acquire("k")

        proxy.drop_reply(to=b"BEGIN")  # Nothing has been done, so the call is made again.
        assert (await limiter.try_acquire("k")).remaining == 3

        proxy.drop_reply(to=b"COMMIT\0")
        with pytest.raises(BackendUnavailable) as outage:
            await limiter.try_acquire("k")
        assert outage.value._may_have_run
        assert (await limiter.peek("k")).remaining == 2

        proxy.drop_reply(to=b"COMMIT\0")
        await permit.settle(2)
        await permit.settle(2)
        assert (await limiter.peek("k")).remaining == 1


async def test_a_blocked_event_loop_holds_no_lock(postgres, postgres_url, limiter_on):
    limiter = limiter_on(postgres_url)
    await limiter.peek("k")
    call = asyncio.create_task(limiter.try_acquire("k"))
    for _ in range(3):
        await asyncio.sleep(0)
    wait_until(lambda: postgres.sql("SELECT id FROM distlimit WHERE id <> 'version'"), "the commit")
    assert (await call).remaining == 4


async def test_it_recovers_from_a_restart(limiter_on):
    with Postgres() as server:
        limiter = limiter_on(server.url)
        assert await admitted(limiter, 2) == 2
        server.stop()
        server.start()
        assert await admitted(limiter, 1) == 1  # An idle connection that broke costs no call.
        server.stop()
        for _ in range(3):
            with pytest.raises(BackendUnavailable):
                await limiter.try_acquire("k")
        server.start()
        assert (await once_it_answers(limiter)).remaining == 2


async def test_another_process_is_woken_by_a_notification(postgres_url, limiter_on, clock):
    """The clock stands still, so the waiter never polls."""
    here, there = (limiter_on(postgres_url, "1/hour", clock=clock) for _ in range(2))
    await there.try_acquire("k")
    crowd = Crowd(here.backend)
    await crowd.join("a", here)
    assert (here.waiters, crowd.served) == (1, {})
    await there.refund("k", cost=1)
    await until(crowd.tasks["a"].done)
    assert crowd.served == {"a": 0}
    assert not await there.peek("k")


async def test_the_time_is_the_servers(postgres_url, limiter_on, postgres, monkeypatch):
    limiter = limiter_on(postgres_url)
    monkeypatch.setattr(limiter.backend.clock, "now", lambda: 0)
    await limiter.try_acquire("k")
    stamp = postgres.sql("SELECT value::json ->> 0 FROM distlimit WHERE id <> 'version'")
    assert int(stamp) / 10**6 == pytest.approx(time.time(), abs=600)
