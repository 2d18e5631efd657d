"""The tables that the rules run on. They hold one batch's rows, and are empty in between."""

import json
import secrets
from collections.abc import Hashable, Iterator, Mapping
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.rules.queue import Queue
from distlimit_async._core.rules.transaction import Generations
from distlimit_async.backends.sql.pages import PagedArray
from distlimit_async.backends.sql.schema import (
    Row,
    check_numbers,
    id_part,
    queue_from_json,
    queue_to_json,
    to_json,
)
from distlimit_async.calls import Limit
from distlimit_async.strategies import State, Strategy
from distlimit_async.strategies.base import LAPSE
from distlimit_async.strategies.ledger import check_entries
from distlimit_async.units import MINUTE

_CLAIM_GRACE = MINUTE  # A late waiter still honours claims that expired this long ago.


class Table:
    """Rows of one sort, and how they turn into the database's and back. These are blocks."""

    empty: State = (0, 0)

    def __init__(self, head: str, tail: str, generations: Generations) -> None:
        self.head, self.tail = head, tail  # of its ids, before and after the key
        self.states: dict[Hashable, State] = {}
        self.queues: dict[Hashable, Queue] = {}
        self.generations = generations

    def describe(self, strategy: Strategy) -> None:
        """Take note of whatever the rows' form depends on."""

    def save(self, key: Hashable, state: State) -> None:
        self.states[key] = state

    def fill(self, key: Hashable, row_id: str, loaded: Mapping[str, str]) -> bool:
        """Read a loaded row. If it is damaged, put an empty state in its place and return False."""
        try:
            value, queue = json.loads(loaded[row_id]), None
            if type(value) is dict:
                value, queue = value["state"], queue_from_json(value)
            self.states[key] = self.decode(row_id, value, loaded)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            self.states[key] = self.empty
            return False
        if queue is not None:
            self.queues[key] = queue
        return True

    def decode(self, row_id: str, value: list[Any], loaded: Mapping[str, str]) -> State:
        stamp, lapse = value
        check_numbers(value)
        return stamp, lapse

    def rows(self, row_id: str, state: State, queue: Queue | None, now: int) -> Iterator[Row]:
        """What to write for a key that has changed."""
        value: object = state
        needed_until = state[LAPSE]
        if queue is not None:
            value = {"state": state, **queue_to_json(queue)}
            ends = [claim.expires_at for claim in queue.claims]
            ends += [placeholder.expires_at for placeholder in queue.placeholders]
            needed_until = max(needed_until, max(ends, default=now) + _CLAIM_GRACE)
        yield Row(row_id, to_json(value), _rounded_up(needed_until, now))


class ShareTable(Table):
    def decode(self, row_id: str, value: list[Any], loaded: Mapping[str, str]) -> State:
        stamp, lapse, tag, virtual_time = value
        check_numbers([stamp, lapse])
        return stamp, lapse, float(tag), float(virtual_time)


class TicketTable(Table):
    def describe(self, strategy: Strategy) -> None:
        self._debit_size = 1 + strategy.state_size

    def decode(self, row_id: str, value: list[Any], loaded: Mapping[str, str]) -> State:
        check_numbers(value)
        if len(value) < 2 or (len(value) - 2) % self._debit_size:
            raise ValueError("it is cut short")
        return tuple(value)


class CountTable(Table):
    def describe(self, strategy: Strategy) -> None:
        self.empty, self.span = (0, 0, 0, *strategy.blank), strategy.span
        # A user's strategy may keep other values after its numbers.
        self._numbers = len(list(takewhile(lambda field: type(field) is int, self.empty)))

    def decode(self, row_id: str, value: list[Any], loaded: Mapping[str, str]) -> State:
        check_numbers(value[: self._numbers])
        if len(value) != len(self.empty):
            raise ValueError("it has the wrong number of fields")
        return tuple(value)


class LogTable(CountTable):
    """Counts whose state ends in an array of older entries."""

    def decode(self, row_id: str, value: list[Any], loaded: Mapping[str, str]) -> State:
        *fields, older = super().decode(row_id, value, loaded)
        state = *fields, None if older is None else PagedArray(row_id, loaded, older)
        check_entries(state)
        return state

    def rows(self, row_id: str, state: State, queue: Queue | None, now: int) -> Iterator[Row]:
        *fields, older = state
        if older is None:
            yield from super().rows(row_id, state, queue, now)
            return
        if not isinstance(older, PagedArray):  # The log has begun its array in this batch.
            entries, older = older, PagedArray(row_id, {}, None)
            older.fromlist(entries)
        yield from super().rows(row_id, (*fields, older.to_json()), queue, now)
        # An entry that has expired is still read by the count's next call, if that comes before
        # the count lapses. That is within a period and a segment, which is at most two periods.
        expires_at = state[LAPSE] + 2 * self.span
        for page_id, text in older.changed_pages():
            yield Row(page_id, text, expires_at)


def _rounded_up(expires_at: int, now: int) -> int:
    """Later by up to a quarter of the time left. Most updates then leave the index as it is."""
    step = 1 << max((expires_at - now).bit_length() - 3, 0)
    return -(-expires_at // step) * step


class Workspace:
    """The rules' transaction. Whoever holds the database's connection has sole use of it."""

    def __init__(self) -> None:
        self.generations = Generations()
        self.woken: list[int] = []
        self._tables: WeakValueDictionary[tuple[str, str], Table] = WeakValueDictionary()
        self._start_afresh()
        restart_after_fork(self)

    def begin(self) -> None:
        """No process knows which generations the others have used, so each batch draws its own."""
        self.generations.current = secrets.randbits(48)
        self.woken = []

    def counts(self, limit: Limit) -> Table:
        return self._of_limit("count", limit, LogTable if limit.strategy.has_list else CountTable)

    def blocks(self, namespace: str, limit_name: str | None) -> Table:
        return self._table(namespace, ("block",) if limit_name is None else ("block", limit_name))

    def shares(self, limit: Limit) -> Table:
        return self._of_limit("share", limit, ShareTable)

    def tickets(self, limit: Limit) -> Table:
        return self._of_limit("ticket", limit, TicketTable)

    def check_unsettled(self, limit: Limit, key: Hashable, expires_at: int) -> None:
        """A database drops no record before it expires."""

    def new_claim(self) -> int:
        self._last_claim += 1
        return self._last_claim

    def wake(self, claim: int) -> None:
        self.woken.append(claim)

    def _of_limit(self, sort: str, limit: Limit, kind: type[Table]) -> Table:
        table = self._table(limit.namespace, (sort, limit.name, limit.strategy.shape), kind)
        table.describe(limit.strategy)
        return table

    def _table(self, namespace: str, words: tuple[str, ...], kind: type[Table] = Table) -> Table:
        ends = id_part(namespace) + "|", "|" + "|".join(map(id_part, words))
        return self._tables.get(ends) or self._tables.setdefault(
            ends, kind(*ends, self.generations)
        )

    def _start_afresh(self) -> None:
        self._last_claim = secrets.randbits(48)
        for table in list(self._tables.values()):
            table.states.clear()
            table.queues.clear()
