"""Runs one piece of work either on an event loop or on a thread that may block.

The work is a generator. It yields a `Wait` for a socket, and is sent whether that became ready; or
a `Pause`; or `OFF_THE_LOOP`, after which it may block.
"""

import asyncio
import os
from collections.abc import Callable, Generator
from functools import partial
from typing import NamedTuple, TypeVar

from distlimit_async._core.threads import Sleeper, wait_for_socket
from distlimit_async.backends.background import forked_away, in_thread

T = TypeVar("T")

OFF_THE_LOOP = None


class Wait(NamedTuple):
    descriptor: int
    seconds: float
    to_write: bool = False

    def block(self) -> bool:
        pid = os.getpid()
        is_ready = wait_for_socket(self.descriptor, self.seconds, to_write=self.to_write)
        if os.getpid() != pid:  # A greenlet, unlike a thread, lives on in a forked child.
            raise forked_away()
        return is_ready


class Pause(NamedTuple):
    seconds: float

    def block(self) -> bool:
        Sleeper().sleep(self.seconds)
        return False


Steps = Generator[Wait | Pause | None, bool, T]
Done = Callable[[BaseException | None], None]


def run_here(steps: Steps[T], wait: Wait | Pause | None = None) -> T:
    """Block until the work is done. `wait` is the one that it has last yielded, if any."""
    try:
        while True:
            # It has not been started, or has no use for an answer, unless it waits.
            wait = steps.send(wait.block()) if wait else next(steps)
    except StopIteration as finished:
        result: T = finished.value
        return result
    except BaseException:
        steps.close()  # Left to a finalizer, that could swallow the next interrupt.
        raise


class OnLoop:
    """Runs work, a piece at a time, from callbacks, so that cancelling tasks does not stop it."""

    def __init__(self, done: Done) -> None:
        """`done` is called as each piece of work ends, with its error if it has one."""
        self._loop, self._done = asyncio.get_running_loop(), done

    def run(self, steps: Steps[None], is_ready: bool | None = None) -> None:
        try:
            wait = next(steps) if is_ready is None else steps.send(is_ready)
        except StopIteration:
            return self._done(None)
        except BaseException as error:
            self._done(error)
            if not isinstance(error, Exception):
                raise
            return
        if isinstance(wait, Pause):
            self._loop.call_later(wait.seconds, self.run, steps, False)
            return
        if wait is OFF_THE_LOOP or wait.to_write:
            return self._leave(steps, wait)
        try:
            self._loop.add_reader(wait.descriptor, self._resume, steps, wait, True)
        except NotImplementedError:  # Windows' usual loop watches only sockets of its own.
            return self._leave(steps, wait)
        self._timer = self._loop.call_later(wait.seconds, self._resume, steps, wait, False)

    def _resume(self, steps: Steps[None], wait: Wait, is_ready: bool) -> None:
        self._timer.cancel()
        self._loop.remove_reader(wait.descriptor)
        # A loop that was stalled may run the timer first.
        self.run(steps, is_ready or wait_for_socket(wait.descriptor, 0))

    def _leave(self, steps: Steps[None], wait: Wait | None) -> None:
        rest = in_thread(partial(run_here, steps, wait))
        rest.add_done_callback(lambda _: self._done(rest.exception()))
