"""Threads, and ways to wait, that are the same whatever gevent has or has not patched.

1. The library's own threads are the system's, so they run while a greenlet is busy.
2. A lock that is held only while Python computes is the system's too: `_thread.RLock`. Unlike one
   that is written in Python, an interrupt cannot leave it half taken.
3. A caller waits through gevent if its thread has a hub, and so may have other greenlets to run.
"""

import _thread
import importlib
import os
import selectors
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from distlimit_async._core.clock import monotonic
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async.units import DAY, SECOND

T = TypeVar("T")

_LOOK_FOR_A_FORK = 0.5  # seconds
_LONGEST_SLEEP = DAY / SECOND  # Each system has its own longest timeout.


def unpatched(module: str, name: str) -> Any:
    """What the standard library has under this name, even if gevent has replaced it."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(sys.modules.get(module) or importlib.import_module(module), name)


thread_id: Callable[[], int] = unpatched("_thread", "get_ident")
_start_new_thread = unpatched("_thread", "start_new_thread")
native_lock = unpatched("_thread", "allocate_lock")


def gevent_hub() -> Any:
    """This thread's, or None. A hub that has not run yet is false."""
    hubs = sys.modules.get("gevent._hub_local")
    return hubs and hubs.get_hub_if_exists()


def runner_id() -> int:
    """Tells apart the threads and greenlets that are running."""
    greenlet = sys.modules.get("greenlet")
    return id(greenlet.getcurrent()) if greenlet else thread_id()


def start_thread(function: Callable[[], object]) -> None:
    """Run a function on a new thread, which the process does not wait for as it exits.

    Raises:
        RuntimeError: There are too many threads; or, on Python 3.12, the main one has ended.
    """

    def run() -> None:
        try:
            function()
        finally:
            if (hub := gevent_hub()) is not None:  # A patched socket has made one.
                hub.destroy(destroy_loop=True)

    _start_new_thread(run, ())


def beside_greenlets(function: Callable[[], T]) -> T:
    """Call a function that uses ordinary sockets. If those would stop a hub, it gets a thread."""
    if (hub := gevent_hub()) is None or socket.socket is not unpatched("socket", "socket"):
        return function()
    outcome: Future[T] = Future()

    def run() -> None:  # gevent would print an error that left its pool.
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    hub.threadpool.apply(run)
    return outcome.result()


def lock_for_io() -> AbstractContextManager[object]:
    """A re-entrant lock whose holder may wait for the network."""
    if "gevent" in sys.modules:
        lock: AbstractContextManager[object] = importlib.import_module("gevent.lock").RLock()
        return lock
    return _thread.RLock()


def native_selector() -> selectors.BaseSelector:
    """One that blocks its thread. gevent's own belongs to the hub of the thread that made it."""
    if not hasattr(selectors, "PollSelector"):  # Windows
        return selectors.SelectSelector()
    selector = selectors.PollSelector()
    selector._selector = unpatched("select", "poll")()  # type: ignore[attr-defined]
    return selector


def wait_for_socket(descriptor: int, seconds: float, *, to_write: bool = False) -> bool:
    """Return True when the socket is ready, or False when the time has passed.

    A greenlet also gets False soon after a fork, as the parent may read what it was waiting for.
    """
    if gevent_hub() is not None:
        gevent_select = importlib.import_module("gevent.select").select
        sockets = [descriptor] * (not to_write), [descriptor] * to_write
        pid, deadline = os.getpid(), monotonic() + seconds
        while not any(gevent_select(*sockets, [], min(seconds, _LOOK_FOR_A_FORK))):
            if (seconds := deadline - monotonic()) <= 0 or os.getpid() != pid:
                return False
        return True
    with native_selector() as selector:
        selector.register(descriptor, selectors.EVENT_WRITE if to_write else selectors.EVENT_READ)
        return bool(selector.select(seconds))


class Sleeper:
    """Lets the thread or greenlet that made it sleep until any other wakes it.

    A wake-up is remembered until the next sleep, so none is lost between a look and a sleep.
    """

    __slots__ = ("_asleep", "_event", "_hub")

    def __init__(self) -> None:
        self._hub = gevent_hub()
        if self._hub is not None:
            self._event = importlib.import_module("gevent.event").Event()
        else:
            self._asleep = native_lock()  # It is free only while a wake-up is being remembered.
            self._asleep.acquire()

    def sleep(self, seconds: float | None = None) -> None:
        """This may end early."""
        seconds = _LONGEST_SLEEP if seconds is None else seconds
        if self._hub is not None:
            self._event.wait(seconds)
            self._event.clear()
        else:
            self._asleep.acquire(True, seconds)

    def wake(self) -> None:
        """This never blocks."""
        if self._hub is None:
            try:
                self._asleep.release()
            except RuntimeError as error:  # It has been woken already.
                raise_if_interrupt(error)
        elif self._hub is gevent_hub():
            self._event.set()
        elif loop := self._hub.loop:  # which is gone if its thread is
            loop.run_callback_threadsafe(self._event.set)
