"""The event loop that carries the network for blocking callers.

1. A process has one, on a daemon thread that starts at the first call. A forked child gets its own.
2. Jobs start in the order in which they were given. Those that arrive together start in one
   iteration of the loop, so a backend batches them as it does the calls of tasks.
3. A job is never cancelled. A caller that is interrupted leaves it to finish.
4. At exit the process waits, briefly, only for jobs that take back or complete a charge.
"""

import _thread
import asyncio
import atexit
import concurrent.futures
import contextvars
import selectors
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from distlimit_async._core.forks import restart_after_fork
from distlimit_async.errors import BackendUnavailable, LimiterError

T = TypeVar("T")

_GRACE_AT_EXIT = 0.25  # seconds


def started(function: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
    """Call the function now, on the running loop. Even an error that it raises is in the future."""
    try:
        return asyncio.ensure_future(function())
    except Exception as error:
        failed: asyncio.Future[T] = asyncio.Future()
        failed.set_exception(error)
        return failed


class Job(Generic[T]):
    """A function to call on the loop, where its result is then awaited."""

    __slots__ = ("_done", "_function", "outcome")

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self._function = function
        self.outcome: asyncio.Future[T] | None = None  # from when it has started
        self._done = threading.Lock()  # the cheapest thing on which a thread can wait
        self._done.acquire()

    def start(self) -> None:
        self.outcome = started(self._function)
        self.outcome.add_done_callback(self._finished)

    def wait(self) -> "asyncio.Future[T]":
        """Block until it has finished. This is for one thread, once."""
        self._done.acquire()
        assert self.outcome is not None
        return self.outcome

    def _finished(self, outcome: object) -> None:
        self._done.release()


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that stays out of the way of the program around it."""

    def __init__(self) -> None:
        selector = selectors.DefaultSelector()
        self._select = selector.select
        selector.select = self._wait_for_events  # type: ignore[method-assign]
        super().__init__(selector)
        self._programs_loop: asyncio.AbstractEventLoop | None = None  # one that a greenlet runs
        self.is_inherited = False
        self.thread = threading.Thread(target=self.run_forever, name="distlimit", daemon=True)

    def _wait_for_events(self, timeout: float | None = None) -> Any:
        """Under gevent the thread is a greenlet, and the program's greenlets run during this wait.

        They must not find a running loop, which makes Django refuse to use its database. And a
        greenlet, unlike a thread, lives on in a forked child, where it must not read the parent's
        replies.
        """
        asyncio._set_running_loop(self._programs_loop)
        events = self._select(timeout)
        if self.is_inherited:
            threading.Event().wait()
        self._programs_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        return events

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> Any:  # type: ignore[override]
        """Look host names up on daemon threads.

        The usual pool delays the exit, and refuses work as soon as the main thread has ended.
        """
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)

        _thread.start_new_thread(work, ())  # `Thread.start` would let other greenlets run.
        return asyncio.wrap_future(future, loop=self)


class Background:
    """Runs jobs on the loop, for any thread."""

    _is_called: bool  # The loop has been told of the jobs, and has yet to take them.
    _all_finished: threading.Event | None  # while somebody waits for what was posted

    def __init__(self) -> None:
        self._loop: _Loop | None = None
        # A child must not let its parent's loop be collected, as the two share its poller.
        self._inherited: list[_Loop] = []
        self._context = contextvars.Context()  # A job serves no one caller's request or trace.
        self._start_afresh()
        restart_after_fork(self)

    @property
    def is_running(self) -> bool:
        return self._loop is not None

    def run(self, job: Job[T], if_interrupted: Callable[[T], None] | None = None) -> T:
        """Block until the job has finished, and return its result or raise its error.

        If the wait is interrupted, as by Ctrl-C, `if_interrupted` is later given the result on the
        loop.
        """
        if sys.is_finalizing():  # Daemon threads have stopped for good.
            raise BackendUnavailable("the interpreter is shutting down")
        loop = self._loop or self._start()
        if threading.get_ident() == loop.thread.ident:
            raise RuntimeError(
                "a blocking call cannot be made while an outage is being reported, "
                "because that happens on the thread that would have to answer it"
            )
        try:
            self._jobs.append(job.start)
            if not self._is_called:
                self._is_called = True
                loop.call_soon_threadsafe(self._start_jobs, context=self._context)
            outcome = job.wait()
        except BaseException:
            self.post(partial(_follow_up, job, if_interrupted))
            raise
        return outcome.result()

    def post(self, function: Callable[[], Awaitable[object]]) -> None:
        """Have a function called on the loop, and its result awaited. This never blocks.

        Nobody hears of an outage that it meets.
        """
        if sys.is_finalizing():
            return
        if self._loop is None:
            self._start()
        self._unfinished.add(job := Job(function))
        self.call(partial(self._start_posted, job))

    def call(self, function: Callable[[], None]) -> None:
        """Have a plain function called on the loop, in turn with the jobs. This never blocks."""
        if not sys.is_finalizing():
            loop = self._loop or self._start()
            self._jobs.append(function)
            loop.call_soon_threadsafe(self._start_jobs, context=self._context)

    def finish(self, seconds: float) -> None:
        """Wait for what has been posted, but no longer than this."""
        if self._unfinished:
            self._all_finished = finished = threading.Event()
            if self._unfinished:
                finished.wait(seconds)

    def _start(self) -> _Loop:
        with self._starting:
            if self._loop is not None:
                return self._loop
            loop = self._loop = _Loop()
        # This is outside the lock because under gevent it lets other greenlets run.
        try:
            loop.thread.start()
        except RuntimeError:  # There are too many threads, and a later call may try again.
            self._loop = None
            loop.close()
            raise
        return loop

    def _start_jobs(self) -> None:
        self._is_called = False
        try:
            while self._jobs:
                self._jobs.popleft()()
        finally:
            if self._jobs:  # A plain function has raised, which must not strand those behind it.
                asyncio.get_running_loop().call_soon(self._start_jobs)

    def _start_posted(self, job: Job[object]) -> None:
        def finished(outcome: "asyncio.Future[object]") -> None:
            self._unfinished.discard(job)
            if self._all_finished and not self._unfinished:
                self._all_finished.set()
            with suppress(LimiterError):
                outcome.result()

        job.start()
        assert job.outcome is not None
        job.outcome.add_done_callback(finished)

    def _start_afresh(self) -> None:
        if self._loop is not None:
            self._loop.is_inherited = True
            self._inherited.append(self._loop)
        self._loop = None
        self._starting = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()
        self._is_called = False
        self._unfinished: set[Job[object]] = set()  # of those that were posted
        self._all_finished = None


async def _follow_up(job: Job[T], then: Callable[[T], None] | None) -> None:
    if job.outcome is not None:  # Otherwise the interruption came before it was handed over.
        result = await job.outcome
        if then is not None:
            then(result)


background = Background()
atexit.register(background.finish, _GRACE_AT_EXIT)
