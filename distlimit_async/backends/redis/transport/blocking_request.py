"""A blocking caller's request, which holds its own outcome as there is no loop for a future."""

from typing import Protocol

from distlimit_async._core.changes import Changes
from distlimit_async._core.threads import Sleeper, runner_id
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.transport.command import Command
from distlimit_async.backends.request import own_copy

# These stand in for the outcome of a request that its own pipe cannot serve.
TO_SPREAD, TO_HAND_OVER = object(), object()


class Caller:
    """A thread or greenlet, for as long as it uses a pipe."""

    is_abandoned = False  # It has been interrupted, and does no more.

    def __init__(self) -> None:
        self.runner = runner_id()


class Server(Protocol):
    def serve(
        self, request: "BlockingRequest", caller: Caller, only_send: bool = False
    ) -> None: ...
    def step_down(self, caller: Caller) -> None: ...


class BlockingRequest(RedisRequest, Caller):
    """It stands for its own caller too. Only its first outcome counts."""

    outcome: object = None  # its result or its error
    pipe: Server | None = None
    is_sent = False
    is_posted = False  # Nobody waits for it.
    redirected: Command | None = None  # how it is to be sent again
    pause = 0.0  # and after how many seconds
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

    def take_back(self) -> None:
        """Undo the outcome, once however often this is called."""
        raise NotImplementedError
