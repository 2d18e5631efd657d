"""The event loop for what has to happen between calls: leases, wake-ups and probes.

It also carries the calls of blocking callers to a store that has only an async driver.

1. A process has one, on a thread that starts when it is first needed. A forked child gets its own.
2. Jobs start in the order in which they were given. Those that arrive together start in one
   iteration of the loop, so a backend batches them as it does the calls of tasks.
3. A job is never cancelled. A caller that is interrupted leaves it to finish.
4. At exit the process waits, briefly, only for jobs that take back or complete a charge.
"""

import asyncio
import atexit
import concurrent.futures
import contextvars
import sys
from _thread import RLock
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from distlimit_async._core.clock import monotonic
from distlimit_async._core.forks import notice_fork, restart_after_fork
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.threads import (
    Sleeper,
    native_selector,
    start_thread,
    thread_id,
    unpatched,
)
from distlimit_async.errors import BackendUnavailable, LimiterError

T = TypeVar("T")

_GRACE_AT_EXIT, _TO_REST, _LONGEST_TO_REST = 0.25, 0.002, 5.0  # seconds
_LOOK_AGAIN = 0.5  # seconds after which a caller sees whether it has been forked, as greenlets are


def started(function: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
    """Call the function now, on the running loop. Even an error that it raises is in the future."""
    try:
        return asyncio.ensure_future(function())
    except Exception as error:
        failed: asyncio.Future[T] = asyncio.Future()
        failed.set_exception(error)
        return failed


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Run a function that blocks, for the running loop.

    The loop's default executor may be full of the application's jobs, or shut down.
    """
    loop, outcome = asyncio.get_running_loop(), asyncio.Future[T]()

    def finish(setter: Callable[[Any], None], value: object) -> None:
        if not outcome.done():
            setter(value)

    def work() -> None:
        try:
            ending = partial(finish, outcome.set_result, function())
        except Exception as error:
            ending = partial(finish, outcome.set_exception, error)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ending)

    try:
        start_thread(work)
    except RuntimeError:  # To hold the loop up is better than to fail.
        work()
    return outcome


class Job(Generic[T]):
    """A function to call on the loop, where its result is then awaited."""

    __slots__ = ("_function", "outcome")

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self._function = function
        self.outcome: asyncio.Future[T] | None = None  # from when it has started

    def start(self, then: Callable[[], None]) -> None:
        self.outcome = started(self._function)
        self.outcome.add_done_callback(lambda _: then())


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that neither gevent, freezegun nor the program's settings can disturb."""

    def __init__(self) -> None:
        super().__init__(native_selector())
        self.set_debug(False)

    def time(self) -> float:
        return monotonic()

    def _write_to_self(self) -> None:
        """asyncio's own swallows any `OSError`, even a `TimeoutError` from a signal handler."""
        with suppress(BlockingIOError):
            self._csock.send(b"\0")  # type: ignore[attr-defined]

    def run_in_executor(  # type: ignore[override]
        self, executor: concurrent.futures.Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        return in_thread(partial(func, *args))

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await in_thread(partial(unpatched("socket", "getaddrinfo"), *args, **options))


class Background:
    """Runs jobs on the loop, for any thread."""

    _is_called: bool  # The loop has been told of the jobs, and has yet to take them.
    _has_thread: bool
    _all_finished: Sleeper | None  # while somebody waits for what was posted
    _thread_id: int | None  # while the loop runs

    def __init__(self) -> None:
        self._loop: _Loop | None = None
        # A child must not let its parent's loop be collected, as the two share its poller.
        self._inherited: list[_Loop] = []
        self._context = contextvars.Context()  # A job serves no one caller's request or trace.
        self._start_afresh()
        restart_after_fork(self)

    @property
    def is_running(self) -> bool:
        notice_fork()
        return self._has_thread

    def run(self, job: Job[T], if_interrupted: Callable[[T], None] | None = None) -> T:
        """Block until the job has finished, and return its result or raise its error.

        If the wait is interrupted, as by Ctrl-C, `if_interrupted` is later given the result on the
        loop.
        """
        notice_fork()
        if sys.is_finalizing():  # Other threads have stopped for good.
            raise BackendUnavailable("the interpreter is shutting down")
        if thread_id() == self._thread_id:
            raise RuntimeError(
                "this blocking call cannot be made while an outage or a lost lease is being "
                "reported, because that happens on the thread that would have to answer it"
            )
        sleeper, jobs = Sleeper(), self._jobs
        try:
            jobs.append(partial(job.start, sleeper.wake))
            is_served = (self._is_called and self._has_thread) or self.start()
            while True:
                if job.outcome is not None and job.outcome.done():
                    break
                if jobs is not self._jobs:
                    raise forked_away()
                if is_served:
                    sleeper.sleep(_LOOK_AGAIN)
                else:
                    self._stand_in(job)
            self.rest_before_fork()
            if job.outcome.exception() is None:
                return job.outcome.result()
        except BaseException:
            if jobs is self._jobs:
                self.post(partial(_follow_up, job, if_interrupted))
            raise
        return job.outcome.result()

    def post(self, function: Callable[[], Awaitable[object]]) -> None:
        """Have a function called on the loop, and its result awaited. This never blocks.

        Nobody hears of an outage that it meets.
        """
        notice_fork()
        self._unfinished.add(job := Job(function))
        self.call(partial(job.start, partial(self._finished, job)))

    def call(self, function: Callable[[], object]) -> None:
        """Have a plain function called on the loop, in turn with the jobs. This never blocks."""
        notice_fork()
        if not sys.is_finalizing():
            self._jobs.append(function)
            self.start()

    def rest_before_fork(self) -> None:
        """While uWSGI loads an app, wait until the loop sleeps. Call this with no lock held.

        uWSGI then forks with no warning. If the loop's thread were waiting for the interpreter's
        lock just then, each worker would wait for ever to hand it over.
        """
        if (uwsgi := sys.modules.get("uwsgi")) and uwsgi.worker_id() == 0:
            sleeper = Sleeper()
            self.call(lambda: asyncio.get_running_loop().call_later(_TO_REST, sleeper.wake))
            sleeper.sleep(_LONGEST_TO_REST)

    def finish(self, seconds: float) -> None:
        """Wait for what has been posted, but no longer than this."""
        if self.is_running and self._unfinished:
            self._all_finished = sleeper = Sleeper()
            if self._unfinished:
                sleeper.sleep(seconds)

    def start(self) -> bool:
        """Tell the loop of the jobs. Return False if it has no thread and none can be had.

        That is so on Python 3.12 once the main thread has ended.
        """
        if self._loop is None:
            with self._starting:
                self._loop = self._loop or _Loop()
        self._is_called = True
        self._loop.call_soon_threadsafe(self._start_jobs, context=self._context)
        if not self._has_thread:
            try:
                start_thread(self._run_loop)
            except RuntimeError as error:
                raise_if_interrupt(error)
                return self._thread_id == thread_id()
            self._has_thread = True
        return True

    def _run_loop(self) -> None:
        """Callers that race, or are interrupted, may start more threads than one."""
        assert self._loop is not None
        if self._threads.setdefault("first", thread_id()) == thread_id():
            with self._running:
                self._thread_id = thread_id()
                self._loop.run_forever()

    def _stand_in(self, job: Job[T]) -> None:
        """Run the loop on the caller's thread until the job is done."""
        assert self._loop is not None
        if self._running.acquire(timeout=_LOOK_AGAIN):
            try:
                self._thread_id = thread_id()
                self._loop.run_until_complete(_until_done(job))
            finally:
                self._thread_id = None
                self._running.release()

    def _start_jobs(self) -> None:
        self._is_called = False
        try:
            while self._jobs:
                self._jobs.popleft()()
        finally:
            if self._jobs:  # A plain function has raised, which must not strand those behind it.
                asyncio.get_running_loop().call_soon(self._start_jobs)

    def _finished(self, job: Job[object]) -> None:
        self._unfinished.discard(job)
        if self._all_finished and not self._unfinished:
            self._all_finished.wake()
        assert job.outcome is not None
        with suppress(LimiterError):
            job.outcome.result()

    def _start_afresh(self) -> None:
        if self._loop is not None:
            self._inherited.append(self._loop)
        self._loop = self._thread_id = self._all_finished = None
        self._starting, self._running = RLock(), RLock()
        self._threads: dict[str, int] = {}
        self._jobs: deque[Callable[[], object]] = deque()
        self._is_called = self._has_thread = False
        self._unfinished: set[Job[object]] = set()  # of those that were posted


def forked_away() -> BackendUnavailable:
    """What a greenlet gets in a forked child, for a call whose answer goes to the parent."""
    outage = BackendUnavailable("the process forked while the call was on its way")
    outage._may_have_run = True
    return outage


async def _until_done(job: Job[T]) -> None:
    assert job.outcome is not None  # It was given first.
    await asyncio.wait([job.outcome])


async def _follow_up(job: Job[T], then: Callable[[T], None] | None) -> None:
    if job.outcome is not None:  # Otherwise the interruption came before it was handed over.
        result = await job.outcome
        if then is not None:
            then(result)


background = Background()
atexit.register(background.finish, _GRACE_AT_EXIT)
