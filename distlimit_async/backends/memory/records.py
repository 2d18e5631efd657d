"""The records of one limiter. Unlike counts, they are never evicted."""

from collections.abc import Hashable

from distlimit_async._core.rules.queue import Queue
from distlimit_async._core.rules.transaction import Generations
from distlimit_async.strategies import State
from distlimit_async.strategies.base import LAPSE, STAMP


class Records:
    """A table that drops those that have expired, each time that it has doubled."""

    def __init__(self) -> None:
        self.states: dict[Hashable, State] = {}
        self.queues: dict[Hashable, Queue] = {}
        self.generations = Generations()
        self._sweep_at = 0

    def save(self, key: Hashable, state: State) -> None:
        now = state[STAMP]
        if state[LAPSE] > now:
            self.states[key] = state
        else:
            self.states.pop(key, None)
        if len(self.states) > self._sweep_at:
            for expired in [each for each, row in self.states.items() if row[LAPSE] <= now]:
                del self.states[expired]
            self._sweep_at = 2 * len(self.states)
