"""Fixtures for every test: a real server, a manual clock, and each kind of backend."""

import functools
import gc
import os
from contextlib import ExitStack

import pytest
from fakeredis import FakeAsyncRedis, FakeServer
from hypothesis import HealthCheck, Phase, settings

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend
from distlimit_async.testing import ManualClock
from tests.support.blocking import awaited
from tests.support.hosts import HOSTS
from tests.support.postgres import PgBouncer, Postgres
from tests.support.servers import Cluster, NoServer, NotInstalled, Server, find_server
from tests.support.stores import SQL, backend_on, url_of

pytest.register_assert_rewrite("tests.support.timeline")
from tests.support import timeline  # noqa: E402

pytest_plugins = ["tests.selection"]

START = timeline.START

_unhurried = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile(
    "quick", _unhurried, derandomize=True, max_examples=25, phases=[Phase.generate]
)
settings.register_profile("deep", _unhurried, derandomize=False, max_examples=1000)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last for the whole run, so the garbage collector need never visit them.

    Each full collection would otherwise stop a test for a third of a second.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    # This runs before pytest-xdist starts its workers, so a server is fetched only once.
    if server := find_server():
        os.environ["DISTLIMIT_TEST_SERVER"] = server
    elif os.environ.get("CI"):
        raise pytest.UsageError(f"CI needs a real server, but {NoServer()}")


def pytest_report_header():
    return f"server: {find_server() or 'none, so only memory and fakeredis are tested'}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Report a test that needs a program as skipped where there is none, unless this is CI."""
    error = call.excinfo and call.excinfo.value
    if isinstance(error, NoServer | NotInstalled) and not os.environ.get("CI"):
        reason = "needs a real server" if isinstance(error, NoServer) else str(error)
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.skip(reason), call.when).excinfo
    return (yield)


def pytest_terminal_summary(terminalreporter):
    if not find_server():
        skipped = len(terminalreporter.stats.get("skipped", []))
        terminalreporter.section("no real Redis was tested", yellow=True)
        terminalreporter.line(
            f"The Lua scripts ran on fakeredis only, because {NoServer()}.\n"
            f"Left out: {skipped} tests that need a real server, such as those of Cluster, "
            "Sentinel, network faults and several processes."
        )


@pytest.fixture(scope="session")
def server():
    """A server shared by the tests of one process. Start your own to stop or reconfigure it."""
    with Server() as server:
        yield server


@pytest.fixture
def redis_url(server):
    server.cli("FLUSHALL")
    return server.url


@pytest.fixture(scope="session")
def running_cluster():
    with Cluster() as cluster:
        for server in cluster.servers:  # A busy machine must not make a node pass for dead.
            server.cli("CONFIG", "SET", "cluster-node-timeout", 60_000)
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """Three emptied primaries, which the tests of one process share. They may move its slots."""
    for server in running_cluster.servers:
        server.cli("FLUSHALL")
    return running_cluster


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture(scope="session")
def hosted():
    """Gives a host by its name in `HOSTS`, emptied. The tests of one process share it."""
    with ExitStack() as stack:
        started = functools.cache(lambda name: stack.enter_context(HOSTS[name]()))

        def emptied(name):
            started(name).flush()
            return started(name)

        yield emptied


@pytest.fixture(scope="session")
def postgres():
    """A server shared by the tests of one process. Start your own to stop it."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture
def postgres_url(postgres):
    """Of a database with no table yet."""
    postgres.sql("DROP TABLE IF EXISTS distlimit")
    return postgres.url


@pytest.fixture(params=["memory", "redis", "fakeredis", *SQL, *HOSTS])
def store(request):
    """What `backend` is built on: None, a URL, or a fakeredis client."""
    if request.param in HOSTS:
        return request.getfixturevalue("hosted")(request.param).url
    if request.param in ("redis", "postgres", "sqlite"):
        return url_of(request, request.param)
    if request.param == "pgbouncer":
        request.getfixturevalue("postgres_url")
        return request.getfixturevalue("pgbouncer").url
    return FakeAsyncRedis(server=FakeServer()) if request.param == "fakeredis" else None


@pytest.fixture
async def backend(store, clock):
    if store is None:
        yield MemoryBackend(clock=clock)
    else:
        async with backend_on(store, clock=clock) as backend:
            yield backend


@pytest.fixture
def driver():
    """Which limiter `make` builds. The behaviour suite also runs with "blocking"."""
    return "async"


@pytest.fixture
def make(backend, driver):
    """Builds limiters on `backend`, by default all of one name."""
    kind = AsyncLimiter if driver == "async" else Limiter
    return lambda limits, name="test", **options: awaited(
        kind(limits, backend, name=name, **options)
    )


@pytest.fixture
def play(make, clock):
    """Plays the rows of a timeline on a new limiter with these limits."""
    return lambda limits, *rows: timeline.play(make(limits), clock, rows)


@pytest.fixture(params=timeline.STRATEGIES)
def strategy(request):
    """Each kind of strategy in turn, with a limit of 10."""
    return timeline.STRATEGIES[request.param]
