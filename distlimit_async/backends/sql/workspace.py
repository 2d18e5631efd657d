"""The tables that the rules run on. They hold the rows of one batch at a time."""

import json
import random
from _thread import RLock
from collections.abc import Hashable
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.rules.queue import Queue
from distlimit_async._core.rules.transaction import Generations
from distlimit_async.backends.sql.pages import PagedArray, Reading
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

    def fill(self, key: Hashable, row_id: str, text: str, read: Reading) -> bool:
        """Read a loaded row. If it is damaged, put an empty state in its place and return False."""
        try:
            value, queue = json.loads(text), None
            if type(value) is dict:
                value, queue = value["state"], queue_from_json(value)
            self.states[key] = self.decode(row_id, value, read)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise_if_interrupt(error)
            self.states[key] = self.empty
            return False
        if queue is not None:
            self.queues[key] = queue
        return True

    def decode(self, row_id: str, value: list[Any], read: Reading) -> State:
        stamp, lapse = value
        check_numbers(value)
        return stamp, lapse

    def rows(self, row_id: str, state: State, queue: Queue | None, now: int) -> list[Row]:
        """What to write for a key that has changed."""
        if queue is None:
            return [Row(row_id, to_json(state), _rounded_up(state[LAPSE], now))]
        ends = [claim.expires_at for claim in queue.claims]
        ends += [placeholder.expires_at for placeholder in queue.placeholders]
        needed_until = max(state[LAPSE], max(ends, default=now) + _CLAIM_GRACE)
        value = to_json({"state": state, **queue_to_json(queue)})
        return [Row(row_id, value, _rounded_up(needed_until, now))]


class ShareTable(Table):
    def decode(self, row_id: str, value: list[Any], read: Reading) -> State:
        stamp, lapse, tag, virtual_time = value
        check_numbers([stamp, lapse])
        return stamp, lapse, float(tag), float(virtual_time)


class TicketTable(Table):
    def describe(self, strategy: Strategy) -> None:
        self._debit_size = 1 + strategy.state_size

    def decode(self, row_id: str, value: list[Any], read: Reading) -> State:
        check_numbers(value)
        if len(value) < 2 or (len(value) - 2) % self._debit_size:
            raise ValueError("it is cut short")
        return tuple(value)


class RecordTable(Table):
    empty = 0, 0, ""

    def decode(self, row_id: str, value: list[Any], read: Reading) -> State:
        stamp, lapse, text = value
        check_numbers([stamp, lapse])
        return stamp, lapse, str.__str__(text)


class CountTable(Table):
    def describe(self, strategy: Strategy) -> None:
        self.empty, self.span = (0, 0, 0, *strategy.blank), strategy.span
        # A user's strategy may keep other values after its numbers.
        self._numbers = len(list(takewhile(lambda field: type(field) is int, self.empty)))

    def decode(self, row_id: str, value: list[Any], read: Reading) -> State:
        check_numbers(value[: self._numbers])
        if len(value) != len(self.empty):
            raise ValueError("it has the wrong number of fields")
        return tuple(value)


class LogTable(CountTable):
    """Counts whose state ends in an array of older entries."""

    _last_written: tuple[str, str, State] | None = None  # an id, a text, and what that stands for

    def fill(self, key: Hashable, row_id: str, text: str, read: Reading) -> bool:
        # The rules add to the array in place, so a state that was kept can serve only once.
        last, self._last_written = self._last_written, None
        if last is None or last[:2] != (row_id, text):
            return super().fill(key, row_id, text, read)
        *_, older = self.states[key] = last[2]
        older.start_again(read)
        return True

    def decode(self, row_id: str, value: list[Any], read: Reading) -> State:
        *fields, older = super().decode(row_id, value, read)
        state = *fields, None if older is None else PagedArray(row_id, read, older)
        check_entries(state)
        return state

    def rows(self, row_id: str, state: State, queue: Queue | None, now: int) -> list[Row]:
        fields, older = state[:-1], state[-1]
        if older is None:
            return super().rows(row_id, state, queue, now)
        if not isinstance(older, PagedArray):  # The log has begun its array in this batch.
            entries, older = older, PagedArray(row_id, Reading({}), None)
            older.fromlist(entries)
        rows = super().rows(row_id, (*fields, older.to_json()), queue, now)
        if queue is None:
            self._last_written = row_id, rows[0].value, (*fields, older)
        # An entry that has expired is still read by the count's next call, if that comes before
        # the count lapses. That is within a period and a segment, which is at most two periods.
        for page_id, text in older.changed_pages():
            rows.append(Row(page_id, text, state[LAPSE] + 2 * self.span))
        return rows


def _rounded_up(expires_at: int, now: int) -> int:
    """Later by up to a quarter of the time left. Most updates then leave the index as it is."""
    step = 1 << max((expires_at - now).bit_length() - 3, 0)
    return -(-expires_at // step) * step


class Workspace:
    """The rules' transaction. A batch holds its `lock` while the rules run."""

    def __init__(self) -> None:
        self.generations = Generations()
        self.woken: list[int] = []
        self.in_use: set[Table] = set()
        self.recent_rows: dict[Hashable, dict[str, tuple[Table, Hashable]]] = {}  # see batch.py
        self._tables: WeakValueDictionary[tuple[str, str], Table] = WeakValueDictionary()
        self._start_afresh()
        restart_after_fork(self)

    def begin(self) -> None:
        """No process knows which generations the others have used, so each batch draws its own."""
        for table in self.in_use:
            table.states.clear()
            table.queues.clear()
        self.in_use.clear()
        self.generations.current = self._random_bits(48)
        self.woken = []

    def counts(self, limit: Limit) -> Table:
        return self._of_limit("count", limit, LogTable if limit.strategy.has_list else CountTable)

    def blocks(self, namespace: str, limit_name: str | None) -> Table:
        return self._table(namespace, ("block",) if limit_name is None else ("block", limit_name))

    def shares(self, limit: Limit) -> Table:
        return self._of_limit("share", limit, ShareTable)

    def tickets(self, limit: Limit) -> Table:
        return self._of_limit("ticket", limit, TicketTable)

    def records(self, namespace: str) -> Table:
        return self._table(namespace, (), RecordTable)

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
        ends = id_part(namespace) + "|", "".join(f"|{id_part(word)}" for word in words)
        return self._tables.get(ends) or self._tables.setdefault(
            ends, kind(*ends, self.generations)
        )

    def _start_afresh(self) -> None:
        self.lock = RLock()
        self._random_bits = random.Random().getrandbits  # which the system seeds
        self._last_claim = self._random_bits(48)
