"""Lets blocking callers make their own round trips to a store, and share them.

1. One caller at a time *leads*: it sends its own request with all that are waiting, and hands out
   the answers. The others sleep. The leader then wakes one that still waits, to lead next.
2. A caller may be interrupted at any step. The round trip is then carried on by the next leader,
   so each step can be repeated, and a request's `is_sent` keeps it from leaving twice.
3. What no caller waits for is finished on a thread that the background loop starts.
"""

import asyncio
from _thread import RLock
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial

from distlimit_async._core.changes import Changes, only_withdraw
from distlimit_async._core.threads import Sleeper, runner_id
from distlimit_async.backends.background import Job, background, in_thread
from distlimit_async.backends.request import Request, own_copy

_LOOK_AGAIN = 0.1  # seconds, in case an interrupt has kept the leader from waking anybody


class Detour:
    """Stands in for the outcome of a request that its own line cannot serve."""


TO_HAND_OVER = Detour()  # to the background loop


class Caller:
    """A thread or greenlet, for as long as it uses a line."""

    is_abandoned = False  # It has been interrupted, and does no more.

    def __init__(self) -> None:
        self.runner = runner_id()


class BlockingRequest(Request, Caller):
    """It holds its own outcome, of which only the first counts, and stands for its caller too."""

    outcome: object = None  # its result or its error
    line: "Line | None" = None
    is_sent = False
    is_posted = False  # Nobody waits for it.
    sleeper: Sleeper | None = None

    def is_wanted(self) -> bool:
        return self.outcome is None and (not self.is_abandoned or bool(self.changes))

    def succeed(self, result: object) -> Changes:
        if self.outcome is None:
            self.outcome = result
        if self.sleeper:
            self.sleeper.wake()
        if self.is_abandoned:
            self.take_back()
        return ()

    def fail(self, error: Exception, may_have_run: bool = False) -> None:
        self.succeed(own_copy(error, may_have_run))

    def abandon(self, finisher: "Finisher") -> None:
        """Its caller has been interrupted."""
        self.is_abandoned = True
        if self.line:
            self.line.step_down(self)
        self.take_back()
        if self.line and self.outcome is None:
            finisher.finish_later(self)

    def finish(self, caller: Caller) -> object:
        """Return its result or its error; or None if it is neither wanted nor on its way."""
        raise NotImplementedError

    def take_back(self) -> None:
        """Undo the outcome, once however often this is called."""
        raise NotImplementedError


class Finisher:
    """Finishes requests that nobody awaits, with one thread at a time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    def finish_later(self, request: BlockingRequest) -> None:
        async def finish() -> None:
            async with self._turn:
                if request.outcome is None or isinstance(request.outcome, Detour):
                    await in_thread(lambda: request.finish(Caller()))

        if request.changes and only_withdraw(request.changes):
            background.call(partial(Job(finish).start, then=lambda: None))
        else:
            background.post(finish)  # An exit waits for this.


class Line(ABC):
    """The requests that wait for one connection, which only the leader touches."""

    _exchange: object = None  # the round trip that is under way

    def __init__(self) -> None:
        self._waiting: dict[BlockingRequest, None] = {}  # Any thread adds to it.
        self._election = RLock()
        self._leader: Caller | None = None
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._exchange)

    def serve(self, request: BlockingRequest, caller: Caller, only_send: bool = False) -> None:
        """Lead for one round trip; or sleep until there may be news, if another caller leads."""
        if not request.is_sent:
            self._waiting[request] = None
        if (leader := self._elect(caller)) is caller:
            if request.outcome is None:
                self._lead(only_send)
            if self._is_closed and self.is_idle:
                self.disconnect()
            self.step_down(caller)
        elif leader.runner == caller.runner:
            # The leader itself is calling, from an observer, a finalizer or a signal handler.
            request.succeed(TO_HAND_OVER)
        elif not only_send:
            sleeper = request.sleeper = Sleeper()
            if request.outcome is None and request.line is self and self._leader:
                sleeper.sleep(_LOOK_AGAIN)

    def step_down(self, caller: Caller) -> None:
        with self._election:
            if self._leader is caller:
                self._leader = None
        if self._waiting or self._exchange:
            for request in (*self._in_flight(), *self._waiting):
                if request.sleeper and request.outcome is None and not request.is_abandoned:
                    return request.sleeper.wake()

    def close(self) -> None:
        """Finish the calls that have been made, and disconnect."""
        caller, self._is_closed = Caller(), True
        try:
            self._finish_as_leader(caller)
        finally:
            self.step_down(caller)

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def _lead(self, only_send: bool = False) -> None:
        """Finish the round trip that is under way, or make one for the requests that wait."""

    @abstractmethod
    def _in_flight(self) -> Iterable[BlockingRequest]: ...

    def _finish_as_leader(self, caller: Caller) -> None:
        while (leader := self._elect(caller)) is not caller:
            if leader.runner == caller.runner:
                return  # This has interrupted the leader, which disconnects when it is done.
            Sleeper().sleep(_LOOK_AGAIN / 100)
        while not self.is_idle:
            self._lead()
        self.disconnect()

    def _elect(self, caller: Caller) -> Caller:
        """Return the leader, who is this caller unless there is one already."""
        with self._election:
            if self._leader is None or self._leader.is_abandoned:
                self._leader = caller
            return self._leader
