"""What the batcher needs of a database, and when a transaction should also delete expired rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from distlimit_async.backends.sql.batch import Batch
from distlimit_async.errors import LimiterError
from distlimit_async.units import SECOND

Done = Callable[[LimiterError | None], None]

_SWEEP_ROWS = 128  # are written between two sweeps, at most
_SWEEP_EVERY = SECOND
_GRACE = SECOND  # A key that has only just lapsed may well be used again.


class Database(ABC):
    """A process's one connection, which serves every thread and event loop."""

    name: str  # for messages, so never with a password

    @abstractmethod
    def run(self, batch: Batch, done: Done) -> None:
        """Run the batch in one transaction, and then call `done` on the running event loop.

        That is given any error, and may be called before this returns. It is always called within
        about the timeout, even if every task of the loop is cancelled.
        """

    @abstractmethod
    async def aclose(self) -> None:
        """Close the connection. A later batch opens another."""


class Sweep(NamedTuple):
    before: int
    most: int


class Sweeper:
    """A sweep may delete twice as many rows as were written since the last, so none pile up."""

    def __init__(self) -> None:
        self._written = self._last_at = 0

    def after(self, batch: Batch) -> Sweep | None:
        """The sweep that this batch owes, if any. A process's first write always owes one."""
        self._written += len(batch.rows)
        if self._written < _SWEEP_ROWS and abs(batch.now - self._last_at) < _SWEEP_EVERY:
            return None
        most = 2 * max(self._written, _SWEEP_ROWS)
        self._written, self._last_at = 0, batch.now
        return Sweep(batch.now - _GRACE, most)
