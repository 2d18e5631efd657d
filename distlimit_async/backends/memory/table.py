"""The tables that the rules read and write."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from distlimit_async._core.rules.queue import Queue
from distlimit_async._core.rules.transaction import Generations
from distlimit_async.strategies import State, Strategy
from distlimit_async.strategies.base import LAPSE
from distlimit_async.units import FOREVER

Identity = tuple[Any, ...]  # It begins with the limiter's name.


class Sort(Enum):
    COUNTS = auto()
    BLOCKS = auto()
    SHARES = auto()
    TICKETS = auto()


@dataclass(eq=False)
class Rows:
    """One limit's rows of one sort."""

    sort: Sort
    identity: Identity  # of the limit, which outlives these rows
    states: dict[Hashable, State] = field(default_factory=dict)
    queues: dict[Hashable, Queue] = field(default_factory=dict)
    generations: Generations = field(default_factory=Generations)


class Table:
    """Rows as one tier sees them.

    Tiers share their counts but not their amounts, so each has a table of its own on the same
    rows. The store keeps a key with the table that added it, whose amounts tell how spent it is.
    """

    def __init__(
        self, rows: Rows, strategy: Strategy | None, add: Callable[["Table", Hashable, State], None]
    ) -> None:
        self.rows, self.states, self.queues = rows, rows.states, rows.queues
        self.generations = rows.generations
        self.strategy = strategy  # of counts
        self._add = add

    def save(self, key: Hashable, state: State) -> None:
        if key in self.states:
            self.states[key] = state
        else:
            self._add(self, key, state)

    def rows_of(self, key: Hashable) -> list[Hashable]:
        """The keys of the rows that belong to a user's key."""
        if self.rows.sort in (Sort.COUNTS, Sort.BLOCKS):
            return [key] if key in self.states else []
        return [each for each in self.states if isinstance(each, tuple) and each[0] == key]

    def needed_until(self, key: Hashable) -> int:
        lapse: int = self.states[key][LAPSE]
        if (queue := self.queues.get(key)) and queue.claims:
            return lapse + FOREVER  # Its waiters are in this process, and withdraw when they go.
        return lapse

    def drop(self, key: Hashable) -> None:
        self.generations.current += 1
        self.queues.pop(key, None)
        del self.states[key]
