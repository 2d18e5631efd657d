"""A shared backend's counts for a caller that has no event loop."""

from collections.abc import Sequence
from functools import partial

from distlimit_async._core.changes import Change, Changes, Result, only_withdraw
from distlimit_async.backends.background import Job, background
from distlimit_async.backends.base import Backend
from distlimit_async.backends.counts import Counts
from distlimit_async.calls import Answer, Call, Keys


class BlockingCounts(Counts):
    """Has the background loop run each verb, and blocks for the result."""

    suspends = False

    def __init__(self, counts: Counts, backend: Backend) -> None:
        self.limits = counts.limits
        self._counts, self._backend = counts, backend

    @property
    def on_background_loop(self) -> Counts:
        return self._counts

    async def take(self, call: Call) -> Answer:
        job = Job(partial(self._counts.take, call))
        answer = background.run(job, if_interrupted=partial(self.undo, call))
        if answer.turn and answer.turn.claim:
            background.call(self._backend.listen)
        return answer

    async def peek(self, call: Call) -> Answer:
        return background.run(Job(partial(self._counts.peek, call)))

    async def adjust(self, changes: Sequence[Change[Result]]) -> list[Result]:
        return background.run(Job(lambda: self._counts.adjust(changes)))

    def post(self, changes: Changes) -> None:
        if only_withdraw(changes):
            background.call(partial(self._counts.post, changes))
        else:
            background.post(lambda: self._counts.adjust(changes))  # An exit waits for this.

    def is_down(self, keys: Keys) -> bool:
        async def ask() -> bool:
            return self._counts.is_down(keys)

        return background.run(Job(ask))
