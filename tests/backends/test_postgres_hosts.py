"""PostgreSQL as it is hosted: far away, asleep, behind a pooler, with a standby."""

import asyncio
import ssl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from distlimit_async import (
    AsyncLimiter,
    BackendMisconfigured,
    BackendUnavailable,
    Limiter,
    backend_from_url,
)
from tests.backends.test_postgres import once_it_answers
from tests.support.postgres import PgBouncer, Postgres, Standby
from tests.support.proxy import Proxy
from tests.support.servers import HOST, free_port, wait_until
from tests.support.timeline import admitted

PASSWORD = "p@ss w/rd%:?#é"
LOGIN = f"app:{quote(PASSWORD, safe='')}"


@pytest.fixture(scope="module")
def running():
    with Postgres(tls=True) as server:
        server.sql(
            f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'; GRANT ALL ON SCHEMA public TO app"
        )
        server.sql("CREATE ROLE raw LOGIN SUPERUSER PASSWORD 'a%zz [b]:+&='")
        yield server


@pytest.fixture
def host(running):
    """A server with TLS and SCRAM, and no table."""
    running.sql("DROP TABLE IF EXISTS distlimit")
    return running


def uses_tls(server):
    query = "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'app'"
    return {"t": True, "f": False}[server.sql(f"{query} ORDER BY backend_start DESC LIMIT 1")]


@pytest.mark.parametrize("kind", ["async", "blocking"])
async def test_a_distant_server_works_with_the_default_timeout(host, limiter_on, kind):
    with Proxy(host.port, delay=0.15) as proxy:
        url = host.url_for(LOGIN, port=proxy.port) + "?sslmode=require"
        if kind == "async":
            assert await admitted(limiter_on(url, "2/hour", timeout=1), 3) == 2
        else:
            with backend_from_url(url) as backend:
                limiter = Limiter("2/hour", backend, name="test")
                assert [bool(limiter.try_acquire()) for _ in range(3)] == [True, True, False]


async def test_with_connect_timeout_the_first_call_waits_for_a_server_to_wake(host, limiter_on):
    with Proxy(host.port) as proxy:
        proxy.delay_reply(2, to=b"")
        url = host.url_for(LOGIN, port=proxy.port) + "?connect_timeout=30"
        assert await limiter_on(url, timeout=1).try_acquire("k")


async def test_a_login_that_is_always_slow_succeeds_in_the_end(postgres, postgres_url, limiter_on):
    with Proxy(postgres.port) as proxy:
        for _ in range(100):
            proxy.delay_reply(0.6, to=b"client_encoding")
        limiter = limiter_on(postgres.url_for("postgres", port=proxy.port), timeout=0.3)
        with pytest.raises(BackendUnavailable):
            await limiter.try_acquire("k")
        async with asyncio.timeout(20):
            assert (await once_it_answers(limiter)).remaining == 5


@pytest.mark.parametrize(
    ("scheme", "query", "is_encrypted"),
    [
        ("postgresql", "sslmode=require&channel_binding=require", True),
        ("postgres", "sslmode=require&supa=base-pooler.x&pgbouncer=true&connection_limit=1", True),
        ("postgresql", "schema=public&connect_timeout=15&pool_timeout=15", True),
        ("postgresql", "keepalives=1&keepalives_idle=60&gssencmode=disable", True),
        ("postgresql", "sslmode=verify-full&sslrootcert={ca}", True),
        ("postgresql", "sslcert={ca}&sslaccept=strict", True),
        ("postgresql", "sslMode=Require&options=-c%20statement_timeout%3D5000", True),
        ("postgresql", "application_name=my+app&statement_timeout=5s&search_path=a,+public", True),
        ("postgres", "sslmode=no-verify", True),
        ("jdbc:postgresql", "ssl=true&ApplicationName=app&currentSchema=public", True),
        ("postgresql+asyncpg", "ssl=require&prepared_statement_cache_size=0", True),
        ("postgresql+asyncpg", "ssl=disable", False),
        ("postgresql+psycopg", "target_session_attrs=any&", True),
        ("postgresql+psycopg2", "ssl=False", False),
        ("postgis", "", True),
    ],
)
async def test_urls_as_hosts_and_frameworks_give_them(host, scheme, query, is_encrypted):
    url = f"{scheme}://{LOGIN}@{HOST}:{host.port}/postgres?{query.format(ca=host.ca)}"
    with backend_from_url(f' "{url}"\r\n', timeout=30) as backend:
        assert Limiter("5/hour", backend, name="test").try_acquire().remaining == 4
        assert uses_tls(host) == is_encrypted


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://raw:a%zz [b]:+&=@{host}:{port}/postgres",
        "postgresql:///postgres?host={host}&port={port}&user=app&password={password}",
        "postgresql://postgres@/postgres?host={folder}&port={port}",
        "postgresql://postgres@localhost:{port}/postgres?host={folder}",
        "postgresql://postgres@{quoted_folder}:{port}/postgres",
        "postgresql://postgres@[::1]:{closed},{host}:{port}/postgres",
        "postgresql://postgres@/?host={host}:{port}&host=[::1]:{closed}&database=postgres",
    ],
)
async def test_passwords_and_addresses(host, limiter_on, url):
    names = {"host": HOST, "port": host.port, "closed": free_port(), "folder": host.directory}
    quoted = {"password": quote(PASSWORD), "quoted_folder": quote(str(host.directory), safe="")}
    assert await limiter_on(url.format(**names, **quoted)).try_acquire("k")


@pytest.mark.parametrize("query", ["sslrootcert=system", "sslmode=verify-full"])
async def test_the_systems_roots(host, limiter_on, monkeypatch, query):
    url = f"{host.url_for(LOGIN)}?{query}"
    with pytest.raises(BackendMisconfigured, match="certificate"):
        await limiter_on(url).try_acquire("k")
    monkeypatch.setattr(
        ssl, "get_default_verify_paths", lambda: SimpleNamespace(cafile=str(host.ca))
    )
    assert await limiter_on(url).try_acquire("k")


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("colour=red", "colour.*remove or correct that option"),
        ("statement_timeout=abc", "statement_timeout.*remove or correct that option"),
        ("max_connections=5", "max_connections.*remove or correct that option"),
        ("keepalives=often", "keepalives.*remove or correct that option"),
        ("channel_binding=maybe", "channel_binding.*remove or correct that option"),
        ("schema=nope", "create the schema"),
        ("search_path=nope", "search_path"),
        ("sslmode=require&sslrootcert=/no/such.pem", "sslrootcert must be a readable file"),
        ("sslmode=require&sslcert=/no/such.pem", "sslcert must be a readable file"),
        # This server has no TLS, and trusts the role.
        ("ssl=true", "sslmode"),
        ("ssl=true&sslmode=prefer", "sslmode"),
        (f"sslrootcert={__file__}", "sslmode"),
        ("channel_binding=require", "channel_binding"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("gssencmode=require", "gssencmode"),
    ],
    ids=lambda text: text[:40],
)
async def test_an_option_that_cannot_be_honoured_is_named(postgres_url, limiter_on, option, remedy):
    with pytest.raises(BackendMisconfigured, match=remedy):
        await limiter_on(f"{postgres_url}?{option}").try_acquire("k")


async def test_direct_tls_with_a_server_that_is_too_old_for_it(host, limiter_on):
    if int(host.sql("SHOW server_version_num")) >= 170_000:
        pytest.skip("this server can do it")
    with pytest.raises(BackendMisconfigured, match="sslnegotiation"):
        await limiter_on(f"{host.url}?sslmode=require&sslnegotiation=direct").try_acquire("k")


async def test_a_certificate_that_does_not_fit_is_no_outage(host, limiter_on):
    wrong_name = f"postgresql://{LOGIN}@elsewhere:{host.port}/postgres?hostaddr={HOST}"
    for url in f"{wrong_name}&sslrootcert={host.ca}", f"{host.url}?sslrootcert={__file__}":
        with pytest.raises(BackendMisconfigured, match="sslrootcert"):
            await limiter_on(f"{url}&sslmode=verify-full").try_acquire("k")


@pytest.mark.parametrize(
    ("login", "database", "remedy"),
    [
        ("nobody:hunter2", "postgres", "user and password"),
        ("app", "postgres", "user and password"),
        ("postgres", "recovery", "create the database"),
    ],
)
async def test_a_wrong_login_is_no_outage(host, limiter_on, login, database, remedy):
    with pytest.raises(BackendMisconfigured, match=remedy) as error:
        await limiter_on(host.url_for(login, database)).try_acquire("k")
    assert "hunter2" not in f"{error.value} {error.value.__cause__}"


async def test_a_wrong_password_is_named_on_a_server_that_takes_only_tls(limiter_on):
    with Postgres(tls=True) as server:
        rules = server.directory / "data" / "pg_hba.conf"
        rules.write_text(rules.read_text().replace("host all all", "hostssl all all"))
        server.sql("SELECT pg_reload_conf()")
        with pytest.raises(BackendMisconfigured, match=r"pg_hba\.conf.*user and password"):
            await limiter_on(server.url_for("nobody:hunter2")).try_acquire("k")


async def test_a_server_with_no_room_for_the_role_is_an_outage(host, limiter_on):
    host.sql("CREATE ROLE late LOGIN PASSWORD 'pw' CONNECTION LIMIT 0")
    with pytest.raises(BackendUnavailable, match="too many connections"):
        await limiter_on(host.url_for("late:pw")).try_acquire("k")


async def test_a_setting_that_a_pooler_refuses_is_named(pgbouncer, limiter_on):
    with pytest.raises(BackendMisconfigured, match=r"search_path=a.*schema="):
        await limiter_on(f"{pgbouncer.url}?search_path=a").try_acquire("k")


@pytest.mark.parametrize("kind", ["postgres", "host"])  # After TLS, libpq tries again without.
@pytest.mark.parametrize(("login", "database"), [("postgres", "nope"), ("stranger:pw", "postgres")])
async def test_a_poolers_silence_after_a_refusal_is_no_outage(
    request, limiter_on, kind, login, database
):
    with PgBouncer(request.getfixturevalue(kind), login_retry=15) as pooler:
        limiter = limiter_on(pooler.url_for(login, database), timeout=0.7)
        for _ in range(3):
            with pytest.raises(BackendMisconfigured, match=r"nope|stranger"):
                await limiter.try_acquire("k")


async def test_a_queue_for_a_key_that_moves_is_no_outage(postgres, postgres_url, limiter_on):
    """Each holds the key's lock for a round trip, so the last in line waits beyond its timeout."""
    with Proxy(postgres.port) as proxy:
        url = postgres.url_for("postgres", port=proxy.port) + "?connect_timeout=30"
        limiters = [limiter_on(url, "30/hour", timeout=1) for _ in range(12)]
        for limiter in limiters:
            await limiter.peek("k")
        proxy.delay = 0.12
        assert sum(await asyncio.gather(*(admitted(each, 3) for each in limiters))) == 30


async def test_a_silent_first_host_is_passed_over(postgres, postgres_url, limiter_on):
    with Proxy(postgres.port) as proxy:
        proxy.go_silent()
        url = f"postgresql://postgres@{HOST}:{proxy.port},{HOST}:{postgres.port}/postgres"
        limiter = limiter_on(f"{url}?connect_timeout=1")
        assert await admitted(limiter, 2) == 2
        await limiter.backend.aclose()
        assert await admitted(limiter, 4) == 3
        assert proxy.accepted == 1


async def test_the_writable_host_is_found_before_and_after_a_promotion(limiter_on):
    with Postgres() as primary, Standby(primary) as standby:
        first, second = f"{HOST}:{standby.port}", f"{HOST}:{primary.port}"
        listed = limiter_on(f"postgresql://postgres@{first},{second}/postgres")
        repeated = limiter_on(f"postgresql://postgres@/postgres?host={second}&host={first}")
        assert (await admitted(listed, 1), await admitted(repeated, 1)) == (1, 1)
        standby.catch_up()
        primary.stop()
        for limiter in listed, repeated, limiter_on(standby.url):
            with pytest.raises(BackendUnavailable):
                await limiter.peek("k")
        standby.promote()
        await once_it_answers(repeated)
        assert await admitted(repeated, 1) == 1
        assert (await once_it_answers(listed)).remaining == 2


async def test_a_server_that_turns_read_only_is_an_outage_also_for_a_peek(limiter_on):
    with Postgres() as server, PgBouncer(server) as pooler:
        limiters = [limiter_on(each.url) for each in (server, pooler)]
        for limiter in limiters:
            assert await limiter.try_acquire("k")
        server.sql("ALTER SYSTEM SET default_transaction_read_only = on")
        server.sql("SELECT pg_reload_conf()")
        wait_until(lambda: server.sql("SHOW transaction_read_only") == "on", "the reload")
        for limiter in limiters:
            with pytest.raises(BackendUnavailable, match="read-only"):
                await limiter.peek("k")


def test_many_event_loops_share_two_connections(postgres, postgres_url):
    with Proxy(postgres.port) as proxy:
        with backend_from_url(postgres.url_for("postgres", port=proxy.port), timeout=30) as backend:
            limiter = AsyncLimiter("100/hour", backend, name="test")
            with ThreadPoolExecutor(12) as threads:
                assert (
                    sum(threads.map(lambda _: asyncio.run(admitted(limiter, 10)), range(12))) == 100
                )
            assert proxy.accepted <= 2
        wait_until(lambda: not proxy.connections, "the connections to close")
