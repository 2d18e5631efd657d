"""gevent however it is patched, forks with no hooks, busy executors, frozen time, and exits."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import freezegun
import pytest
from redis.asyncio import Redis
from redis.credentials import CredentialProvider

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    Limiter,
    RedisBackend,
    SQLiteBackend,
    TokenBucket,
    backend_from_url,
)
from tests.blocking.test_processes import PATCH, posix, run
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Server, until, wait_until

PATCHES = ["", "thread=False", "select=False"]
THREADS = "import psutil; print(psutil.Process().num_threads())"


@pytest.fixture(params=["redis", "sqlite", pytest.param("postgres", marks=pytest.mark.wide)])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/limits.db"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.mark.parametrize("where", ["one server", "cluster", "twemproxy"])
def test_calls_that_need_nothing_between_them_start_no_thread(request, server, where):
    url = f"redis://localhost:{server.port}"
    if where != "one server":
        host = request.getfixturevalue("cluster" if where == "cluster" else "hosted")
        url = (host if where == "cluster" else host(where)).url
    program = f"""
        limiter.reset()
        limiter.acquire().settle(3), limiter.charge(cost=97), limiter.usage()
        pair = Limiter({{"org": "5/hour", "user": "5/hour"}}, backend, name="pair")
        print(limiter.try_acquire().allowed, pair.peek({{"org": "acme", "user": "ann"}}).allowed)
        {THREADS}
    """
    assert run(program, url) == ["False", "True", "1"]


@pytest.mark.parametrize("options", PATCHES)
def test_greenlets_decide_wait_and_hold_slots_however_gevent_is_patched(url, options):
    program = """
        import asyncio, gevent, gevent.pool
        slots = Limiter(Concurrency(2), backend, name="slots")
        running, loops = [], set()

        def job(_):
            with slots.throttle() as permit:
                running.append(permit)
                loops.add(asyncio._get_running_loop())
                gevent.sleep(0.001)
                most = len(running)
                running.remove(permit)
            return most

        native = gevent.get_hub().threadpool
        print(native.apply(limiter.try_acquire).remaining)  # the first call of all
        pool = gevent.pool.Pool(30)
        print(sum(map(bool, pool.map(limiter.try_acquire, [""] * 150))))
        print(max(pool.map(job, range(30))) <= 2, *loops, native.apply(limiter.peek).allowed)
    """
    first = f"from gevent import monkey; monkey.patch_all({options})\n"
    assert run(program, url, first=first) == ["99", "99", "True", "None", "False"]


@posix
def test_a_lease_is_renewed_while_a_greenlet_is_in_c(url):
    program = """
        import ctypes
        slots = Limiter(Concurrency(1, lease=2), backend, name="slots")
        with slots.throttle() as permit:
            ctypes.CDLL(None).sleep(3)
            print(permit.lost, slots.peek().allowed)
    """
    assert run(program, url, first=PATCH) == ["False", "False"]


def test_while_uwsgi_loads_an_app_a_call_leaves_the_background_thread_asleep(url):
    program = """
        from types import SimpleNamespace
        from distlimit_async.backends.background import background
        sys.modules["uwsgi"], done = SimpleNamespace(worker_id=lambda: 0), []
        limiter.peek()
        background.call(lambda: time.sleep(0.3) or done.append("done"))
        with Limiter(Concurrency(5), backend, name="slots"):
            print(*done)
    """
    assert run(program, url) == ["done"]


@posix
def test_a_fork_that_runs_no_hooks(url):
    program = """
        import ctypes
        slots = Limiter(Concurrency(5), backend, name="slots")
        with slots:
            limiter.acquire()
        # No thread may be waiting for the interpreter, in a fork that bypasses it. The roster of
        # the slots' holders has a timer of 0.1 s.
        time.sleep(0.5)
        if not (child := ctypes.PyDLL(None).fork()):
            with slots:
                left = [limiter.acquire("child").remaining for _ in range(100)]
            limiter.acquire()
            os._exit(left != list(range(99, -1, -1)))
        left = [limiter.acquire("parent").remaining for _ in range(100)]
        print(left == list(range(99, -1, -1)), os.waitpid(child, 0)[1], limiter.peek().remaining)
    """
    assert run(program, url) == ["True", "0", "98"]


@posix
def test_a_waiting_greenlet_is_served_in_both_the_parent_and_its_child(url):
    program = """
        import gevent, logging
        logging.disable()  # The fork may cut a poll short, which the child logs and rides out.
        limiter.acquire(cost=100)
        waiter = gevent.spawn(limiter.acquire, cost=10)
        while not limiter.waiters:
            time.sleep(0.01)
        if not (child := os.fork()):
            os._exit(not waiter.get(timeout=30))
        limiter.reset()
        print(waiter.get(timeout=30).allowed, os.waitpid(child, 0)[1], limiter.peek().remaining)
    """
    assert run(program, url, first=PATCH) == ["True", "0", "80"]


@posix
def test_a_child_leaves_the_reply_that_a_greenlet_awaits_to_its_parent(server, redis_url):
    program = """
        import gevent

        def call():
            try:
                return limiter.try_acquire().remaining
            except BackendUnavailable:
                return "forked"

        limiter.peek()
        calls = [gevent.spawn(call) for _ in range(2)]
        gevent.sleep(0)
        if not (child := os.fork()):
            monkey.get_original("time", "sleep")(0.3)  # The parent has read the reply by then.
            print(*[each.get() for each in calls], limiter.peek("other").remaining, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(*[each.get() for each in calls], limiter.peek().remaining)
    """
    with Proxy(server.port, delay=0.1) as proxy:
        assert run(program, proxy.url, first=PATCH) == ["forked", "forked", "100", "99", "98", "98"]


def test_the_first_call_may_come_at_exit_when_no_thread_can_start(url):
    program = """
        from distlimit_async._core import threads

        def refuse(*_):
            raise RuntimeError("can't create new thread at interpreter shutdown")  # as 3.12 does

        def at_exit():
            threads._start_new_thread = refuse
            with Limiter(Concurrency(1), backend, name="slots"):
                print(limiter.acquire().remaining)

        atexit.register(at_exit)
    """
    assert run(program, url) == ["99"]


async def test_the_applications_executor_may_be_full(url):
    loop, release = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    job = loop.run_in_executor(None, release.wait, 60)
    async with backend_from_url(url.replace(HOST, "localhost"), timeout=30) as backend:
        limiter = AsyncLimiter("10000/hour", backend, name="test")
        for first in range(0, 5000, 100):  # enough rows for a checkpoint on SQLite
            assert all(
                await asyncio.gather(*map(limiter.try_acquire, map(str, range(first, first + 100))))
            )
    assert not job.done()
    release.set()


def test_in_process_the_counts_follow_frozen_time_and_a_tick_ends_a_wait(threads):
    with freezegun.freeze_time("2027-01-01") as frozen:
        limiter = Limiter("1/minute")
        assert limiter.try_acquire() and not limiter.try_acquire()
        frozen.tick(60)
        assert limiter.try_acquire()
        waiter = threads.submit(limiter.acquire)
        wait_until(lambda: limiter.waiters, "the waiter")
        frozen.tick(60)
        assert waiter.result(30)


async def test_a_tick_ends_a_tasks_wait_too():
    with freezegun.freeze_time("2027-01-01") as frozen:
        limiter = AsyncLimiter("1/minute")
        await limiter.acquire()
        waiter = asyncio.create_task(limiter.acquire())
        while not limiter.waiters:
            await asyncio.sleep(0)
        frozen.tick(60)
        assert await waiter


@pytest.mark.parametrize("kind", [Limiter, AsyncLimiter])
async def test_under_frozen_time_a_wait_ends_by_the_servers_clock(redis_url, kind):
    async with RedisBackend(redis_url, timeout=30) as backend:
        limiter = kind(TokenBucket(1, 0.4), backend, name="test")
        with freezegun.freeze_time("2020-01-01"):
            for _ in range(2):
                permit = limiter.acquire() if kind is Limiter else await limiter.acquire()
    assert permit


async def test_no_caller_waits_for_a_locked_file_while_the_circuit_is_open(tmp_path):
    import sqlite3

    async with SQLiteBackend(tmp_path / "limits.db", timeout=0.05) as backend:
        limiter = AsyncLimiter("5/hour", backend, name="test", on_outage="allow")
        await until_answered(limiter)
        other = sqlite3.connect(backend.path, timeout=30, isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
        assert [(await limiter.try_acquire()).degraded for _ in range(2)] == [True, True]
        for _ in range(40):  # through several probes
            call = asyncio.create_task(limiter.try_acquire())
            await asyncio.sleep(0)
            assert call.result().degraded
            await asyncio.sleep(0.02)
        other.close()
        await until(lambda: not limiter._tier.gate.counts.is_down(("",)))
        assert (await until_answered(limiter)).remaining == 5


async def until_answered(limiter):
    while (decision := await limiter.peek()).degraded:
        await asyncio.sleep(0.01)
    return decision


def test_a_blocking_credential_provider_is_asked_on_the_callers_thread():
    class Provider(CredentialProvider):
        def get_credentials(self):
            asked_on.append(threading.get_ident())
            if len(asked_on) == 1:
                raise RuntimeError("no token today")
            return ("s3cret",)

    asked_on = []
    with Server("--requirepass", "s3cret") as server:
        client = Redis(host=HOST, port=server.port, credential_provider=Provider())
        with RedisBackend(client, timeout=30) as backend:
            limiter = Limiter("5/hour", backend, name="test")
            with pytest.raises(BackendUnavailable, match="no token today"):
                limiter.try_acquire()
            assert limiter.try_acquire().remaining == 4
    assert asked_on == [threading.get_ident()] * 2
