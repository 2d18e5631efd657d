"""A caller that is interrupted gets its own exception, and harms neither counts nor other callers.

The first tests raise at every point in turn, as test_interrupts.py does. The others use real
signals, in a process of their own.
"""

import dis
import itertools
import pkgutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from distlimit_async import (
    Concurrency,
    FixedWindow,
    Limiter,
    RedisBackend,
    SQLiteBackend,
    TokenBucket,
)
from distlimit_async.backends.background import background
from tests.blocking.test_interrupts import interrupt_at, pytestmark  # noqa: F401
from tests.blocking.test_processes import run
from tests.faults.test_access import authority, tls_server  # noqa: F401
from tests.support.proxy import Proxy
from tests.support.servers import HOST, wait_until
from tests.support.stores import url_of

ROOMY = FixedWindow(10**9, 3600, start="first_call")
has_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")


@pytest.fixture(params=["memory", "redis", "sqlite", "postgres"])
def where(request):
    """The arguments that have a program run on each backend."""
    return [] if request.param == "memory" else [url_of(request, request.param)]


def used(limiter, key):
    background.finish(30)
    return [usage.used for usage in limiter.usage(key).values()]


@pytest.mark.parametrize("verb", ["try_acquire", "acquire"])
def test_a_call_is_charged_only_if_it_returns(make, verb):
    limiter = make({"a": ROOMY, "b": TokenBucket(5, 60)}, observers=[lambda event: None])
    limiter.peek()
    for point in itertools.count():
        key, decision = str(point), None
        with interrupt_at(point) as reached:
            decision = getattr(limiter, verb)(key)
        assert limiter.try_acquire(f"next {key}", cost={"b": 3}).limits["b"].remaining == 2
        assert used(limiter, key) == [int(decision is not None)] * 2, reached
        if not reached:
            break
    assert point > 20


@pytest.mark.parametrize("form", ["with", "decorator"])
def test_a_slot_is_free_within_its_lease(make, clock, form):
    limiter, kept = make(Concurrency(1, lease=30)), []

    def statement():
        with limiter.throttle("k") as permit:
            kept.append(permit)  # so that the garbage collector is of no help

    call = statement if form == "with" else limiter.throttle("k")(lambda: None)
    limiter.peek()
    for point in itertools.count():
        with interrupt_at(point) as reached:
            call()
        held = [lease for due in limiter.backend.renewer._due.values() for lease in due]
        assert not [lease for lease in held if lease.state.name == "HELD"], reached
        background.finish(30)
        clock.advance(31)
        assert limiter.peek("k"), reached
        if not reached:
            break
    assert point > 50


def test_an_interrupted_leader_fails_none_of_those_whose_calls_it_carries(redis_url):
    with RedisBackend(redis_url, timeout=30) as backend, ThreadPoolExecutor(2) as threads:
        limiter = Limiter(ROOMY, backend, name="test")
        limiter.peek()
        (pipe,) = limiter._tier.gate.counts._current().pipes.values()
        for point in itertools.count():
            stalled = pipe._leader = type("Stalled", (), {"is_abandoned": False, "runner": 0})
            others = [threads.submit(limiter.try_acquire, "others") for _ in range(2)]
            wait_until(lambda: sum(bool(each.sleeper) for each in [*pipe._waiting]) == 2, "both")
            stalled.is_abandoned, decision = True, None
            with interrupt_at(point) as reached:
                decision = limiter.try_acquire(str(point))
            left = {10**9 - each.result(30).remaining for each in others}
            assert left == {2 * point + 1, 2 * point + 2}, reached
            assert used(limiter, str(point)) == [int(decision is not None)], reached
            if not reached:
                break
    assert point > 50


@pytest.mark.wide
def test_a_first_call_may_be_interrupted_anywhere(server, redis_url):
    for point in itertools.count():
        with RedisBackend(redis_url, timeout=30) as backend:
            limiter, decision = Limiter(ROOMY, backend, name="test"), None
            with interrupt_at(point) as reached:
                decision = limiter.try_acquire(str(point))
            assert used(limiter, str(point)) == [int(decision is not None)], reached
        if not reached:
            break


STORM = """
    import gc, random, traceback, warnings
    from distlimit_async.backends.background import background
    warnings.simplefilter("ignore")  # of coroutines that were never awaited
    limits = {{"rate": FixedWindow(10**9, 3600, start="first_call")}} | {limits}
    limiter = Limiter(limits, backend, name="test", observers=[lambda event: sum(range(50))])
    limiter.peek()
    gc.collect()  # Python drops an exception in any `__del__`, such as redis-py's for a connection.
    dice, raised, caught, returned, is_armed = random.Random(1), 0, 0, 0, False

    def handler(_, frame):
        global raised, last
        callers = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
        if "_warn_unawaited_coroutine" in callers:  # That runs in a finalizer too.
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
        elif is_armed:
            raised += 1
            raise (last := {error}())

    def keep_calling():  # On Python 3.13, a `try` does not cover a loop's jump back.
        global returned
        while raised == caught:
            {call}
                returned += 1

    signal.signal(signal.SIGALRM, handler)
    while caught < {interrupts}:
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-6, 4e-4))
            keep_calling()
            sys.exit(f"this was swallowed: {{traceback.format_exception(last)}}")
        except {error}:
            is_armed = False
            caught += 1
    background.finish(30)
    rate = limiter.usage()["rate"].used
"""
# A socket raises the first too, and Celery's time limit is a plain `Exception`.
ERRORS = [
    "TimeoutError",
    *(pytest.param(e, marks=pytest.mark.wide) for e in ("KeyboardInterrupt", "Exception")),
]


@has_timers
@pytest.mark.parametrize("error", ERRORS)
def test_thousands_of_signals_leave_the_count_exact(where, error):
    call = "if limiter.acquire() is not None:"
    program = STORM.format(limits="{}", error=error, interrupts=2000, call=call)
    assert run(f"{program}    print(rate - returned)", *where) == ["0"]


@has_timers
@pytest.mark.wide
def test_they_do_over_tls_too(authority):  # noqa: F811
    call = "if limiter.acquire() is not None:"
    program = STORM.format(limits="{}", error="TimeoutError", interrupts=2000, call=call)
    with tls_server(authority) as (_, port):
        url = f"rediss://{HOST}:{port}?ssl_ca_certs={authority}/ca.pem"
        assert run(f"{program}    print(rate - returned)", url) == ["0"]


@has_timers
def test_thousands_of_signals_leave_no_slot_held(where):
    limits, call = '{"slots": Concurrency(10**6, lease=1)}', "with limiter:"
    program = STORM.format(limits=limits, error="Exception", interrupts=2000, call=call)
    ending = """
    while limiter.usage()["slots"].used:
        time.sleep(0.05)
    print(rate - returned)
    """
    assert run(program + ending, *where) == ["0"]


def test_an_interrupt_is_not_lost_when_undoing_the_call_needs_more_of_a_log(tmp_path):
    program = """
        from distlimit_async._core.rules.admit import Rules
        from distlimit_async.backends.background import background

        def handler(frame, event, _):
            if frame.f_code is Rules.take.__code__:
                if "answer" in frame.f_locals and next(lines) == 4:  # as it saves the count
                    raise TimeoutError
                return handler

        limiter = Limiter({"slots": Concurrency(1000, lease=600)}, backend, name="test")
        held, interrupted = [], 0
        for _ in range(40):
            held.append(limiter.acquire())
            with backend_from_url(sys.argv[1]) as knows_no_page:
                lines = iter(range(100))
                sys.settrace(handler)
                try:
                    Limiter(limiter.limits, knows_no_page, name="test").acquire()
                except TimeoutError:
                    interrupted += 1
                background.finish(30)
        print(interrupted, limiter.usage()["slots"].used)
    """
    assert run(program, f"sqlite:///{tmp_path}/limits.db") == ["40", "40"]


def test_an_interrupt_that_is_kept_leaves_no_statement_open_on_sqlite(tmp_path):
    """Its traceback keeps the cursor alive, and with it an old snapshot of the file."""
    path = tmp_path / "limits.db"
    with SQLiteBackend(path) as backend, SQLiteBackend(path) as another:
        limiter, other = (Limiter(ROOMY, each, name="test") for each in (backend, another))
        limiter.peek()
        for point in itertools.count():
            kept = []
            with interrupt_at(point) as reached:
                try:
                    limiter.try_acquire(str(point))
                except BaseException as interrupt:
                    kept.append(interrupt)
                    raise
            background.finish(30)
            other.try_acquire("shared")
            assert limiter.try_acquire("shared").remaining == 10**9 - 2 * point - 2, reached
            if not reached:
                break
    assert point > 50


@has_timers
def test_thousands_of_signals_leave_the_queue_whole(where):
    limits, call = '{"pace": TokenBucket(2000, 1, burst=1)}', "if limiter.acquire() is not None:"
    program = STORM.format(limits=limits, error="Exception", interrupts=2000, call=call)
    ending = """
    print(limiter.waiters, limiter.acquire(max_wait=30).allowed, rate >= returned)
    """
    assert run(program + ending, *where) == ["0", "True", "True"]


@has_timers
def test_a_handlers_timeout_is_not_taken_for_the_servers_while_connecting(server):
    program = """
        def handler(*_):
            raise TimeoutError("mine")

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            Limiter("5/s", backend, name="test", on_outage="allow").try_acquire()
        except TimeoutError as error:
            print(error)
    """
    with Proxy(server.port) as proxy:
        proxy.go_silent()
        assert run(program, proxy.url) == ["mine"]


@has_timers
def test_a_handler_may_close_the_backend_under_a_call(server, redis_url):
    program = """
        limiter.peek()
        signal.signal(signal.SIGALRM, lambda *_: print(backend.close()))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        print(limiter.try_acquire().remaining, limiter.peek().remaining)
    """
    with Proxy(server.port, delay=0.2) as proxy:
        assert run(program, proxy.url) == ["None", "99", "99"]


def test_a_greenlet_that_connects_stops_no_other_though_nothing_is_patched(server):
    program = """
        import gevent
        with gevent.Timeout(0.1, False):
            limiter.peek()
        print("ended", flush=True)
        os._exit(0)
    """
    with Proxy(server.port) as proxy:
        proxy.go_silent()
        assert run(program, proxy.url) == ["ended"]


def test_a_greenlets_timeout_takes_its_admission_back(server, redis_url):
    program = """
        import gevent
        from distlimit_async.backends.background import background
        limiter.peek()

        def impatient():
            with gevent.Timeout(0.02, False):
                return limiter.try_acquire(cost=10)

        greenlets = [gevent.spawn(impatient) for _ in range(3)]
        patient = limiter.try_acquire("patient", cost=7)
        gevent.joinall(greenlets, raise_error=True)
        background.finish(30)
        print(patient.remaining, *{each.value for each in greenlets}, limiter.peek().remaining)
    """
    with Proxy(server.port, delay=0.1) as proxy:
        first = "from gevent import monkey; monkey.patch_all()\n"
        assert run(program, proxy.url, first=first) == ["93", "None", "100"]


@pytest.mark.parametrize(
    "function",
    [
        "_core.clock:ManualClock.advance",
        "_engine.waiting.wait:_until_due",
        "backends.background:background.run",
        "backends.memory.leases:InProcessRenewer.catch_up",
        "backends.memory.leases:InProcessRenewer.forget",
        "backends.redis.denials:Denials.recall",
        "backends.redis.denials:Denials.remember",
        "backends.redis.links.blocking:BlockingLink.send_all",
        "backends.redis.spread:_take",
        "backends.line:Line.close",
        "backends.sql.postgres.transaction:Transactor.transact",
        "backends.sql.sqlite.database:SQLite._transact",
    ],
)
def test_an_interrupt_between_a_loops_turns_reaches_its_clean_up(function):
    """Python 3.13 leaves a conditional jump back outside the `try` or `with` around its loop."""
    code = dis.Bytecode(pkgutil.resolve_name(f"distlimit_async.{function}"))

    def handler(offset):
        return next((e.target for e in code.exception_entries if e.start <= offset < e.end), None)

    guarded = [e for e in code if e.opname == "JUMP_BACKWARD" and handler(e.argval) is not None]
    assert all(handler(jump.offset) is not None for jump in guarded)
