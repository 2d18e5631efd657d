"""Fixtures for every test: a real server, a manual clock, and each kind of backend."""

import functools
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
from tests.support.servers import NoServer, NotInstalled, Server, find_server
from tests.support.stores import SQL, backend_on

pytest.register_assert_rewrite("tests.support.timeline")
from tests.support import timeline  # noqa: E402

START = timeline.START
# The folders that test both limiters.
BEHAVIOUR_SUITE = {"limiter", "strategies", "observing", "billing"}
# The folders whose tests run on each SQL store when no --store is given.
USUAL_PART = {
    "sqlite": ("backends", "cli", "limiter", "billing", "observing", "strategies"),
    "postgres": ("backends", "cli", "limiter"),
    "pgbouncer": ("backends",),
}

_unhurried = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile(
    "quick", _unhurried, derandomize=True, max_examples=25, phases=[Phase.generate]
)
settings.register_profile("deep", _unhurried, derandomize=False, max_examples=1000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--store",
        action="append",
        choices=[*SQL, *HOSTS],
        help="run only the behaviour suite, all of it, on this store or host of Redis",
    )
    parser.addoption("--wide", action="store_true", help="also run the tests that are marked wide")


def pytest_collection_modifyitems(config, items):
    """With --store, only what runs on those stores. Otherwise, what is worth its time."""
    chosen = config.getoption("store")

    def is_wanted(item):
        if item.get_closest_marker("wide") and not config.getoption("wide"):
            return False
        params = item.callspec.params if hasattr(item, "callspec") else {}
        store, is_blocking = params.get("store"), params.get("driver") == "blocking"
        if chosen:
            return store in chosen
        if store in SQL:
            return not is_blocking and item.path.parent.name in USUAL_PART[store]
        # fakeredis is slow, and says nothing more about the blocking limiter than Redis does.
        return store not in HOSTS and not (is_blocking and store == "fakeredis")

    items[:] = filter(is_wanted, items)


def pytest_configure(config):
    # This runs before pytest-xdist starts its workers, so a server is fetched only once.
    if server := find_server():
        os.environ["DISTLIMIT_TEST_SERVER"] = server
    elif os.environ.get("CI"):
        raise pytest.UsageError(f"CI needs a real server, but {NoServer()}")


def pytest_generate_tests(metafunc):
    if "make" in metafunc.fixturenames and metafunc.definition.path.parent.name in BEHAVIOUR_SUITE:
        async_only = metafunc.definition.get_closest_marker("async_only")
        metafunc.parametrize("driver", ["async"] if async_only else ["async", "blocking"])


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
    if request.param in ("redis", "postgres"):
        return request.getfixturevalue(f"{request.param}_url")
    if request.param == "pgbouncer":
        request.getfixturevalue("postgres_url")
        return request.getfixturevalue("pgbouncer").url
    if request.param == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/limits.db"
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
