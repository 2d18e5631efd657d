"""The verbs that a backend gives a limiter."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from typing import cast

from distlimit_async._core.changes import Change, Changes, Result, undoing
from distlimit_async.backends.listing import Kind, Page, Scope
from distlimit_async.calls import UNCHECKED, Answer, Basis, Call, Keys, Limit, StoredKey


class Counts(ABC):
    """A backend's counts under 1 to 32 limits, with all that does not depend on a call worked out.

    Each verb is one atomic step, and is always awaited. One whose basis does not hold changes no
    count, and raises `Outdated`.
    """

    limits: Sequence[Limit]
    plan: object = None  # what its requests have of it, so that one can try other choices too
    # If so, a request is sent as its verb is called, and the result needs an event loop. If not,
    # the verb runs when it is awaited, to its end, so blocking code can run it too.
    suspends = True

    @abstractmethod
    def take(self, call: Call) -> Awaitable[Answer]:
        """Charge every limit if all fit; else book or claim, as the call's terms allow."""

    @abstractmethod
    def peek(self, call: Call) -> Awaitable[Answer]:
        """The same answer, with nothing written."""

    @abstractmethod
    def adjust(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> Awaitable[list[Result]]:
        """Make one or more changes, even if the caller is cancelled, and give their results."""

    @abstractmethod
    def post(self, changes: Changes) -> None:
        """Make one or more changes if that is possible, without waiting for the result."""

    @abstractmethod
    async def page(self, scope: Scope, cursor: object) -> Page:
        """A page of what is stored, whatever limits wrote it. The first has a cursor of None."""

    @abstractmethod
    async def erase(self, key: StoredKey) -> None:
        """Delete all that the key has under this limiter's name, whatever limits wrote it."""

    def kind_of(self, limit: Limit) -> Kind:
        """As a page gives it for that limit's counts."""
        return Kind(limit.name, limit.strategy.shape)

    @property
    def on_background_loop(self) -> "Counts":
        """The counts that the background loop may use, as it does to renew leases."""
        return self

    def is_down(self, keys: Keys) -> bool:
        """Whether these keys are known to be out of reach."""
        return False

    def undo(self, call: Call, answer: Answer) -> None:
        """Take back what a `take` did."""
        for choice in call.choices[1:]:
            if choice.answer is answer:
                return cast(Counts, choice.counts).undo(choice.call, answer)
        if changes := undoing(call, answer):
            self.post(changes)

    async def wait_for(self, call: Call, reply: Awaitable[Answer]) -> Answer:
        """Await what `take` returned, and `abandon` it on a cancellation."""
        try:
            return await reply
        except asyncio.CancelledError:
            self.abandon(call, reply)
            raise

    def abandon(self, call: Call, reply: Awaitable[Answer]) -> None:
        """The caller of a `take` was cancelled, perhaps in the tick that brought its answer.

        An answer that comes later is undone as it is delivered: see request.py.
        """
        if isinstance(reply, asyncio.Future):
            reply.cancel()
            if not reply.cancelled() and not reply.exception():
                self.undo(call, reply.result())
