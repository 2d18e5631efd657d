"""What the batchers need of a database, and what each database keeps between transactions."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.steps import Steps
from distlimit_async.units import SECOND

_SWEEP_ROWS = 128  # are written between two sweeps, at most
_SWEEP_EVERY = SECOND
_GRACE = SECOND  # A key that has only just lapsed may well be used again.
_MOST_KNOWN = 8192  # rows, which take 5 MB if they are all pages


class Database(ABC):
    """A process's connections, which serve every thread and event loop.

    Both ways to run a batch end with it committed, or with a `LimiterError`.
    """

    name: str  # for messages, so never with a password
    longest_silence: float  # that a call may meet before it fails, in seconds
    is_in_process = False  # A transaction takes about as long as an iteration of an event loop.

    @abstractmethod
    def run(self, batch: Batch) -> None:
        """For one blocking caller at a time. After an interrupt, to call it again finishes it."""

    @abstractmethod
    def steps(self, batch: Batch) -> Steps[None]:
        """For event loops. A loop that stalls between two steps holds no lock in the database."""

    @abstractmethod
    def close(self, *, blocking: bool) -> None:
        """Close the blocking callers' connection, or the loops'. A later batch opens another."""

    def listen(self) -> None:  # noqa: B027
        """Hear other processes' wake-ups, if that can be done."""


class KnownRows(dict[str, str | None]):
    """Each row's text as this process last saw it, by its id; None if there was no such row."""

    @property
    def is_full(self) -> bool:
        return len(self) > _MOST_KNOWN

    def learn_from(self, batch: Batch) -> None:
        for row_id, value, _ in batch.rows:
            self[row_id] = value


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
