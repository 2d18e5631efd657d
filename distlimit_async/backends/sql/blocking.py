"""The blocking callers' transactions, which they run and share as line.py describes."""

from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any, cast

from distlimit_async._core.changes import Changes, undoing
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.threads import runner_id
from distlimit_async.backends.background import Job, background, forked_away
from distlimit_async.backends.line import TO_HAND_OVER, BlockingRequest, Caller, Finisher, Line
from distlimit_async.backends.request import keys_of
from distlimit_async.backends.sql.batch import LARGEST_BATCH, Batch, Program, SQLRequest
from distlimit_async.backends.sql.shared import Shared
from distlimit_async.backends.sql.workspace import Workspace
from distlimit_async.calls import Answer, Call
from distlimit_async.errors import BackendUnavailable, LimiterError

# Makes a request like this one on the running event loop.
HandOver = Callable[[SQLRequest], Awaitable[Any]]


class BlockingSQLRequest(SQLRequest, BlockingRequest):
    """To await it blocks until it has its outcome. It is not submitted before that."""

    line: "SQLLine"

    def __init__(
        self, line: "SQLLine", program: Program, call: Call, writes: bool, changes: Changes = ()
    ) -> None:
        self.line, self.runner = line, runner_id()
        SQLRequest.__init__(self, program, call, writes, changes)

    def __await__(self) -> Generator[None, None, Any]:
        try:
            if not isinstance(outcome := self.finish(self), Exception):
                return outcome
        except BaseException:
            self.is_abandoned = True  # This comes first, as no interrupt can come before it.
            self.abandon(self.line.finisher)
            raise
        raise outcome
        yield

    def finish(self, caller: Caller) -> object:
        if self.line.down and not self.is_sent:
            self.line.turn_away(self)
        while self.outcome is None and (self.is_sent or self.is_wanted()):
            self.line.serve(self, caller)
        if self.outcome is TO_HAND_OVER:
            self.outcome = BackendUnavailable("the call was interrupted")
            try:
                job = Job(partial(self.line.hand_over, self))
                self.outcome = background.run(job, if_interrupted=self.succeed_late)
            except LimiterError as error:
                self.outcome = error
        return self.outcome

    def succeed_late(self, result: object) -> None:
        self.outcome = result
        self.take_back()

    def take_back(self) -> None:
        if isinstance(self.outcome, Answer) and (changes := undoing(self.call, self.outcome)):
            undo = BlockingSQLRequest(self.line, self.program, keys_of(changes), True, changes)
            self.line.dispatch(vars(self).setdefault("_undo", undo))


class SQLLine(Line):
    _exchange: Batch | None

    def __init__(self, shared: Shared, workspace: Workspace, hand_over: HandOver) -> None:
        super().__init__()
        self._shared, self._workspace, self.hand_over = shared, workspace, hand_over
        self.down, self.finisher = shared.breaker.down, Finisher()
        self._failure: tuple[Batch, Exception] | None = None  # the latest

    def dispatch(self, request: BlockingSQLRequest) -> None:
        """It leaves with the next call, or before if the background gets to it first."""
        request.is_posted = True
        if request.outcome is None and not request.is_sent:
            self._waiting[request] = None
        self.finisher.finish_later(request)

    def turn_away(self, request: BlockingSQLRequest) -> None:
        """Fail it if the circuit is open."""
        try:
            self._shared.admit()
        except BackendUnavailable as outage:
            if request not in self._waiting:
                request.fail(outage)

    def disconnect(self) -> None:
        self._shared.database.close(blocking=True)
        self._is_closed = False

    def disown(self) -> None:
        """In a forked child, leave the calls that are under way to the parent."""
        for request in *self._in_flight(), *self._waiting:
            request.fail(forked_away(), may_have_run=True)

    def _lead(self, only_send: bool = False) -> None:
        if (batch := self._exchange) is None:
            if not (requests := self._next_requests()):
                return
            batch = self._exchange = Batch(requests, self._workspace)
        for request in self._in_flight():
            request.is_sent = True
            self._waiting.pop(request, None)
        if not (batch.is_committed or (self._failure and self._failure[0] is batch)):
            try:
                self._shared.database.run(batch)
            except Exception as error:
                raise_if_interrupt(error)
                self._failure = batch, error
        if batch.is_committed:
            self._deliver(batch)
        elif self._failure:
            self._shared.fail(batch, [*self._waiting], self._failure[1])
        self._exchange = self._failure = None

    def _next_requests(self) -> list[SQLRequest]:
        requests: list[Any] = []
        for request in [*self._waiting][:LARGEST_BATCH]:
            if request.is_sent or not request.is_wanted():
                self._waiting.pop(request, None)
            elif request.is_posted:  # It may make room for the others.
                requests.insert(0, request)
            else:
                requests.append(request)
        return requests

    def _deliver(self, batch: Batch) -> None:
        for request, result in zip(batch.requests, batch.results, strict=True):
            if isinstance(result, Exception):
                request.fail(result)
            else:
                request.succeed(request.delivered(result) if request.choices else result)
        if batch.woken:
            self._shared.claimants.wake(batch.woken)
        if self.down:
            self._shared.succeeded(batch)

    def _in_flight(self) -> Sequence[BlockingRequest]:
        batch = self._exchange
        return cast("Sequence[BlockingRequest]", batch.requests) if batch else ()
