"""All that the rules need of a store.

A backend gives the rules sole use of the rows that a call names, and tells them the time. They
read those rows from plain dicts, and write to the same dicts.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from distlimit_async._core.rules.queue import Queue
from distlimit_async.calls import Limit
from distlimit_async.strategies import State


@dataclass(slots=True)
class Generations:
    current: int = 0  # marks a fresh state; it must move on whenever an old one is let go


class Table(Protocol):
    """Rows of one sort, by key. Each begins with a stamp and a lapse, as a strategy's state does.

    The rules replace rows, and add them with `save`. They delete none: the store may drop a row
    once it has lapsed, unless its queue has claims.
    """

    states: dict[Hashable, State]
    queues: dict[Hashable, Queue]  # only a key that has a state has a queue
    generations: Generations  # the same object in all tables that have these rows

    def save(self, key: Hashable, state: State) -> None:
        """Add a row, or replace it."""


class Transaction(Protocol):
    """A store's tables, and its way to reach waiters."""

    def counts(self, limit: Limit) -> Table:
        """The limit's states, which limits that differ only in amount share."""

    def blocks(self, namespace: str, limit_name: str | None) -> Table:
        """Blocks under one limit, or with no name on a key as a whole. A block's lapse ends it."""

    def shares(self, limit: Limit) -> Table:
        """What tenants have lately had of the limit's counts."""

    def tickets(self, limit: Limit) -> Table:
        """The charges of calls that were settled by ticket, by the key and the ticket's id."""

    def records(self, namespace: str) -> Table:
        """A limiter's records, by key and name. The last field of each is its text."""

    def check_unsettled(self, limit: Limit, key: Hashable, expires_at: int) -> None:
        """This ticket has no record. Raise if that may be because the store has dropped it."""

    def new_claim(self) -> int:
        """An id that no other claim has."""

    def wake(self, claim: int) -> None:
        """Tell the holder of this claim to ask again."""
