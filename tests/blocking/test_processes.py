"""Whole programs: their threads, forks, signals and exits, with and without gevent."""

import os
import subprocess
import sys
import textwrap

import pytest

from distlimit_async import Limiter, RedisBackend
from tests.support.proxy import Proxy

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")

PATCH = "from gevent import monkey; monkey.patch_all()\n"
PRELUDE = """
import atexit, os, signal, sys, threading, time
from distlimit_async import *
backend = backend_from_url(sys.argv[1], timeout=300) if sys.argv[1:] else MemoryBackend()
limiter = Limiter("100/hour", backend, name="test")

def soon(function, *args, when=lambda: True):
    def wait_and_call():
        while not when():
            time.sleep(0.01)
        function(*args)
    threading.Thread(target=wait_and_call, daemon=True).start()

def ctrl_c(when):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job lacks
    soon(os.kill, os.getpid(), signal.SIGINT, when=when)
"""
either_way = pytest.mark.parametrize("first", ["", PATCH], ids=["threads", "gevent"])


def run(program, *url, first=""):
    """The words that the program prints. It must end by itself, and warn of nothing."""
    # Python 3.12 warns of any fork in a process that has threads.
    options = ["-X", "dev", "-W", "ignore::DeprecationWarning"]
    source = first + PRELUDE + textwrap.dedent(program)
    done = subprocess.run(
        [sys.executable, *options, "-c", source, *url], capture_output=True, text=True, timeout=50
    )
    # In this mode asyncio also remarks on every slow callback, as on a busy machine.
    expected = "Executing <", "a call to limiter 'test' is waiting for limit '1h'"
    errors = [line for line in done.stderr.splitlines() if not line.startswith(expected)]
    assert (done.returncode, errors) == (0, []), done.stderr
    return done.stdout.split()


def remaining(url):
    with RedisBackend(url, timeout=30) as backend:
        return Limiter("100/hour", backend, name="test").peek().remaining


def test_in_process_it_starts_no_thread():
    program = """
        limiter = Limiter(TokenBucket(1, 0.05))
        limiter.acquire(), limiter.acquire().settle(0), limiter.backend.close()
        print(threading.active_count())
    """
    assert run(program) == ["1"]


@either_way
def test_it_exits_quietly_with_an_open_backend_and_a_waiting_daemon(redis_url, first):
    program = """
        print(threading.active_count())
        limiter.acquire(cost=100)
        soon(limiter.acquire)
        while not limiter.waiters:
            time.sleep(0.01)
    """
    assert run(program, redis_url, first=first) == ["1"]


def test_it_works_after_the_main_thread_has_ended(server, redis_url):
    program = """
        def late():
            threading.main_thread().join()
            limiter.acquire()
        threading.Thread(target=late).start()
        atexit.register(limiter.acquire)
        limiter.peek()
        if sys.version_info[:2] != (3, 12):  # which starts no thread by then, even for a look-up
            backend.close()
    """
    run(program, f"redis://localhost:{server.port}")
    assert remaining(redis_url) == 98


@posix
@either_way
def test_forked_children_and_their_parent_get_their_own_replies(redis_url, first):
    program = """
        def use(key):
            left = [limiter.try_acquire(key).remaining for _ in range(100)]
            assert left == list(range(99, -1, -1)), left
            limiter.acquire()

        limiter.peek()
        children = []
        for key in "ab":
            if not (pid := os.fork()):
                sys.exit(use(key))
            children.append(pid)
        use("parent")
        print(*[os.waitpid(pid, 0)[1] for pid in children], limiter.peek().remaining)
    """
    assert run(program, redis_url, first=first) == ["0", "0", "97"]


@posix
@pytest.mark.parametrize("shared", [False, True])
def test_ctrl_c_ends_a_wait_and_charges_nothing(redis_url, shared):
    program = """
        limiter.acquire(cost=60)
        ctrl_c(when=lambda: limiter.waiters)
        try:
            limiter.acquire(cost=60)
        except KeyboardInterrupt:
            print(limiter.waiters, limiter.try_acquire(cost=40).allowed)
    """
    assert run(program, *[redis_url] * shared) == ["0", "True"]


def interrupted_in_a_round_trip(redis_url, ending):
    """A program that gets Ctrl-C once its call is charged. Its `direct` passes by any proxy."""
    program = f"""
        direct = Limiter("100/hour", RedisBackend({redis_url!r}, timeout=30), name="test")
        direct.peek()  # so that the server has the script
        ctrl_c(when=lambda: direct.peek().remaining == 40)
        try:
            limiter.acquire(cost=60)
        except KeyboardInterrupt:
            print("interrupted", direct.peek().remaining)
    """
    return textwrap.dedent(program) + textwrap.dedent(ending)


@posix
def test_ctrl_c_during_a_round_trip_undoes_the_call(server, redis_url):
    ending = """
        direct.acquire("go on")
        while direct.peek().remaining == 40:
            time.sleep(0.01)
        print(direct.peek().remaining)
    """
    with Proxy(server.port) as proxy:
        proxy.hold_reply(until=lambda: server.cli("KEYS", "*go on*"))
        words = run(interrupted_in_a_round_trip(redis_url, ending), proxy.url)
    assert words == ["interrupted", "40", "100"]


@posix
def test_an_exit_waits_for_an_undo(server, redis_url):
    ending = """
        from distlimit_async.backends.background import background
        atexit.register(background.finish, 30)  # longer than it would, for a busy machine
        atexit.register(direct.acquire, "exiting")
    """
    with Proxy(server.port, delay=0.05) as proxy:
        proxy.hold_reply(until=lambda: server.cli("KEYS", "*exiting*"))
        words = run(interrupted_in_a_round_trip(redis_url, ending), proxy.url)
    assert (words, remaining(redis_url)) == (["interrupted", "40"], 100)


@posix
def test_an_exit_does_not_wait_on_a_silent_server(server, redis_url):
    with Proxy(server.port) as proxy:
        proxy.drop_reply(close=False)
        words = run(interrupted_in_a_round_trip(redis_url, ending=""), proxy.url)
    assert (words, remaining(redis_url)) == (["interrupted", "40"], 40)


@pytest.mark.parametrize("shared", [False, True])
def test_greenlets_wait_in_order_and_see_no_event_loop(redis_url, shared):
    program = """
        import asyncio, gevent
        assert sum(map(bool, gevent.pool.Pool(50).map(limiter.try_acquire, [""] * 150))) == 100
        order, waiters = [], []
        for number in range(5):
            waiters.append(gevent.spawn(lambda n: limiter.acquire() and order.append(n), number))
            while limiter.waiters <= number:
                time.sleep(0.01)
        with gevent.Timeout(0.05, False):
            limiter.acquire()
        assert asyncio._get_running_loop() is None
        limiter.reset()
        gevent.joinall(waiters, raise_error=True)
        print(*order, limiter.peek().remaining)
    """
    first = f"{PATCH}import gevent.pool\n"
    assert run(program, *[redis_url] * shared, first=first) == [*"01234", "95"]


@posix
@either_way
def test_a_forked_child_neither_renews_nor_releases_its_parents_slot(redis_url, first):
    program = """
        from distlimit_async.testing import ManualClock
        clock = ManualClock()
        backend = RedisBackend(sys.argv[1], clock=clock, timeout=300)
        slots = Limiter(Concurrency(1, lease=30), backend, name="slots")

        def lease_left(key):
            return round(slots.peek(key).reset_after)

        def renewed(key):
            clock.advance(10)
            while lease_left(key) < 30:
                time.sleep(0.01)

        with slots.throttle("parent") as permit:
            if not (child := os.fork()):
                permit.release()
                own = slots.acquire("child")
                renewed("child"), renewed("child")
                print(permit.lost, own.lost, lease_left("parent"), flush=True)
                os._exit(0)  # with its own slot unreleased
            os.waitpid(child, 0)
            for _ in range(5):  # until the child's lease has ended, by this process's clock
                renewed("parent")
            print(permit.lost, slots.peek("parent").remaining, slots.peek("child").remaining)
    """
    assert run(program, redis_url, first=first) == ["True", "False", "10", "False", "0", "1"]
