"""Counts for a blocking caller, on a store that can be reached only from an event loop."""

from collections.abc import Callable, Sequence
from functools import partial

from distlimit_async._core.changes import Change, Changes, Result, only_withdraw
from distlimit_async.backends.background import Job, background
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.listing import Kind, Page, Scope
from distlimit_async.calls import UNCHECKED, Answer, Basis, Call, Keys, Limit, StoredKey


class HandedOverCounts(Counts):
    """Has the background loop run each verb, and blocks for the result."""

    suspends = False

    def __init__(self, counts: Counts, listen: Callable[[], None]) -> None:
        self.limits = counts.limits
        self._counts, self._listen = counts, listen

    @property
    def on_background_loop(self) -> Counts:
        return self._counts

    async def take(self, call: Call) -> Answer:
        job = Job(partial(self._take, call))
        return background.run(job, if_interrupted=partial(self.undo, call))

    async def peek(self, call: Call) -> Answer:
        return background.run(Job(partial(self._counts.peek, call)))

    async def adjust(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> list[Result]:
        return background.run(Job(lambda: self._counts.adjust(changes, basis)))

    async def page(self, scope: Scope, cursor: object) -> Page:
        return background.run(Job(partial(self._counts.page, scope, cursor)))

    async def erase(self, key: StoredKey) -> None:
        background.run(Job(partial(self._counts.erase, key)))

    def kind_of(self, limit: Limit) -> Kind:
        return self._counts.kind_of(limit)

    def post(self, changes: Changes) -> None:
        if only_withdraw(changes):
            background.call(partial(self._counts.post, changes))
        else:
            background.post(lambda: self._counts.adjust(changes))  # An exit waits for this.

    def is_down(self, keys: Keys) -> bool:
        async def ask() -> bool:
            return self._counts.is_down(keys)

        return background.run(Job(ask))

    async def _take(self, call: Call) -> Answer:
        answer = await self._counts.take(call)
        if answer.turn and answer.turn.claim:
            self._listen()
        return answer
