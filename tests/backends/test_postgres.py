"""PostgreSQL's own troubles: roles, locks, lost replies and restarts."""

import asyncio
import time

import psycopg
import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendMisconfigured,
    BackendUnavailable,
    Concurrency,
    FixedWindow,
    PostgresBackend,
    TokenBucket,
)
from distlimit_async.backends.sql.postgres import transaction
from distlimit_async.backends.sql.postgres.statements import Statements, channel_of, lock_of
from tests.backends.test_loops_and_processes import in_children
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.servers import until, wait_until
from tests.support.timeline import admitted
from tests.waiting.crowd import Crowd

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


async def once_it_answers(limiter):
    while True:
        try:
            return await limiter.peek("k")
        except BackendUnavailable:
            await asyncio.sleep(0.05)


def test_the_table_and_its_locks_are_pinned():
    table, index, *_ = Statements("public", "distlimit").create()
    assert " ".join(f"{table.text}; {index.text}".split()) == (
        'CREATE TABLE "public"."distlimit" ( id text COLLATE "C" PRIMARY KEY, value text NOT NULL, '
        "expires_at bigint NOT NULL, lock integer NOT NULL DEFAULT 0 ) WITH (fillfactor = 70); "
        'CREATE INDEX ON "public"."distlimit" (expires_at)'
    )
    assert (channel_of("distlimit"), lock_of("api|k|block")) == ("distlimit_1850929861", 2041)


@pytest.mark.parametrize("table", ['Odd "name"; --', "a.b $1 {} é", "\\'$revoke$%s", "x" * 63])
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


async def test_a_role_that_may_not_connect_is_told_so(postgres, limiter_on):
    postgres.sql("CREATE ROLE visitor LOGIN PASSWORD 'pw'")
    postgres.sql("CREATE DATABASE private")
    postgres.sql("REVOKE CONNECT ON DATABASE private FROM PUBLIC")
    with pytest.raises(BackendMisconfigured, match="needs the right to connect"):
        await limiter_on(postgres.url_for("visitor:pw", "private")).try_acquire("k")


@pytest.mark.parametrize(
    "lock",
    ["LOCK TABLE distlimit", f"SELECT pg_advisory_xact_lock(1850929861, {lock_of('test|k|')})"],
)
async def test_a_lock_that_stays_busy_is_an_outage(postgres_url, limiter_on, lock):
    limiter = limiter_on(postgres_url, timeout=1)
    await once_it_answers(limiter)
    with psycopg.connect(postgres_url) as other:
        other.execute(lock)
        with pytest.raises(BackendUnavailable, match="locked, for 1 s") as outage:
            await limiter.try_acquire("k")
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

        proxy.drop_reply(to=b"test|k|")  # Nothing has been done, so the call is made again.
        assert (await limiter.peek("k")).remaining == 4

        proxy.drop_reply(to=b"test|k|")
        with pytest.raises(BackendUnavailable) as outage:
            await limiter.try_acquire("k")
        assert outage.value._may_have_run
        assert (await limiter.peek("k")).remaining == 3

        proxy.drop_reply(to=b"test|k|")
        await permit.settle(2)
        await permit.settle(2)
        assert (await limiter.peek("k")).remaining == 2


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(
    "limit", ["1000/minute", TokenBucket(1000, 60), Concurrency(1000)], ids=str
)
async def test_round_trips(
    postgres, pgbouncer, postgres_url, limiter_on, clock, monkeypatch, pooled, limit
):
    monkeypatch.setattr(transaction, "_OLDEST_TIME", 30)  # A busy machine would cost some more.
    monkeypatch.setattr(transaction, "_LONGEST_IDLE", 300)

    async def trips_of(call):
        before = proxy.round_trips
        assert await call
        return proxy.round_trips - before

    with Proxy((pgbouncer if pooled else postgres).port) as proxy:
        here = limiter_on(postgres.url_for("postgres", port=proxy.port), limit, clock=clock)
        there = limiter_on(postgres_url, limit, clock=clock)
        await here.peek("k")
        verb = "peek" if isinstance(limit, Concurrency) else "try_acquire"
        for number in range(90):  # The log has several pages, of which the oldest expire.
            assert await trips_of(getattr(here, verb)("k")) == 1, number
            clock.advance(1)
        for number in range(40 if verb == "try_acquire" else 0):
            await there.try_acquire("k")
            clock.advance(1)
            assert await trips_of(here.try_acquire("k")) == 2, number
        assert await trips_of(here.peek("k")) == 1


async def test_what_another_process_did_is_never_missed(postgres_url, limiter_on):
    here, there = limiter_on(postgres_url, "2/hour"), limiter_on(postgres_url, "2/hour")
    assert await here.try_acquire("k")
    await there.block("k", 60)
    assert (await here.try_acquire("k")).blocked
    await there.unblock("k")
    assert await there.try_acquire("k")
    assert not await here.try_acquire("k")
    await there.reset("k")
    assert (await here.try_acquire("k")).remaining == 1


async def test_a_distant_process_gets_its_turn_beside_a_busy_one(
    postgres, postgres_url, limiter_on
):
    meter = FixedWindow(10**6, 3600, start="first_call")
    near, calls = limiter_on(postgres_url, meter), 0

    async def keep_calling():
        nonlocal calls
        while not far_calls.done():
            calls += bool(await near.try_acquire("k"))

    with Proxy(postgres.port, delay=0.01) as proxy:
        far = limiter_on(postgres.url_for("postgres", port=proxy.port), meter)
        far_calls = asyncio.create_task(admitted(far, 20))
        await keep_calling()
        assert await far_calls == 20
    assert (await near.peek("k", cost=0)).remaining == 10**6 - calls - 20


@pytest.mark.parametrize("step", [-3600, 3600])
async def test_a_wrong_idea_of_the_servers_time_is_not_written(
    postgres, postgres_url, limiter_on, step
):
    limiter = limiter_on(postgres_url)
    await limiter.peek("k")
    limiter.backend._shared.database._for_loops._connection.session._clock_offset += step * 10**6
    await limiter.try_acquire("k")
    stamp = postgres.sql("SELECT value::json ->> 0 FROM distlimit WHERE id <> 'version'")
    assert int(stamp) / 10**6 == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize("pooled", [False, True])
def test_processes_count_exactly_whatever_the_default_isolation(postgres, pgbouncer, pooled):
    postgres.sql(f"CREATE DATABASE {(name := f'strict_{pooled}'.lower())}")
    postgres.sql(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    backend = PostgresBackend(
        (pgbouncer if pooled else postgres).url_for("postgres", name), timeout=30
    )
    limiter = AsyncLimiter("100/hour", backend, name="test")
    assert sum(in_children(4, lambda: admitted(limiter, 40))) == 100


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
