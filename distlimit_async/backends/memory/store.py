"""A bounded store of states, which ordinary calls tidy a little at a time.

Every key is in one ring. A store that is over its size forgets a key after the call that made it
so, never one of that call's own, and looks at only a few to choose:

1. The newest keys are spared, as one cannot yet tell a regular caller from one of a flood.
2. Of the rest, an ordinary key goes first, and the least used of those. Next is one that a single
   call has exhausted, as under 1 a minute every key of a flood is. Then any other exhausted key,
   and last a block or slots that are held.
3. A key is active if it was lately used again, or came back after it was forgotten. It outlasts
   idle keys of every sort, unless its own sort has taken over half of the store.

The tables are the truth, and the rings only an index of them. If an interrupt, such as Ctrl-C,
comes while the rings are being changed, they are made again.
"""

import itertools
import logging
import secrets
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from distlimit_async._core.records import OVERRIDE
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.memory.forgotten import ForgottenTickets
from distlimit_async.backends.memory.recent import Recent
from distlimit_async.backends.memory.records import Records
from distlimit_async.backends.memory.table import Identity, Rows, Sort, Table
from distlimit_async.calls import Limit
from distlimit_async.strategies import State, Strategy
from distlimit_async.strategies.base import LAPSE, STAMP
from distlimit_async.units import MILLISECOND, SECOND

_SWEEP_EVERY = 10 * MILLISECOND
_SWEEP_KEYS = 32  # looked at in a sweep that finds nothing; each find earns two more looks
_SWEEP_MOST = 512
_EVICTION_LOOKS = 32  # in each ring
_GRACE = SECOND  # a key that has only just lapsed may well be used again

# A ring holds table, key, table, key...: pairs would cost 56 bytes a key.
Ring = deque[Any]
Row = tuple[Table, Hashable]

_log = logging.getLogger("distlimit_async")


class _Worth(NamedTuple):
    """What would be lost with a key. The least goes first."""

    is_active: bool
    used: int  # of an ordinary key


class _Pressure:
    """What a store keeps track of only while it is forgetting keys."""

    def __init__(self, max_keys: int) -> None:
        size = max(max_keys, 1024)
        self.active, self.forgotten = Recent(size), Recent(size)
        self.added: set[tuple[Rows, Hashable]] = set()  # by the call in hand
        self.evictions = 0


class Store:
    """The transaction that the rules run on.

    The caller holds the lock, and calls `tidy` after any call that ends at `next_tidy` or later.
    """

    def __init__(self, max_keys: int, claimants: Claimants) -> None:
        self.max_keys = max_keys
        self.size = 0
        self.next_tidy = 0
        self.claimants = claimants
        self._claim_ids = itertools.count(1 + secrets.randbits(48))
        self._rows: WeakValueDictionary[Hashable, Rows] = WeakValueDictionary()
        self._tables: WeakValueDictionary[Hashable, Table] = WeakValueDictionary()
        self._records: dict[str, Records] = defaultdict(Records)
        self._newest: Ring = deque()  # oldest first; in use only when the store is nearly full
        self._ordinary: Ring = deque()
        self._exhausted_by_one: Ring = deque()
        self._exhausted: Ring = deque()
        self._blocks_and_slots: Ring = deque()
        self._rings = (
            self._ordinary,
            self._exhausted_by_one,
            self._exhausted,
            self._blocks_and_slots,
        )
        self._most_newest = max(max_keys // 50, min(8, max_keys // 3))
        self._nearly_full = max_keys - self._most_newest
        self._next_sweep = 0
        self._pressure: _Pressure | None = None
        self._forgotten_tickets = ForgottenTickets()
        self._is_tidying = False
        self._warned = False

    def counts(self, limit: Limit) -> Table:
        return self._table(Sort.COUNTS, limit.identity, limit.strategy)

    def blocks(self, namespace: str, limit_name: str | None) -> Table:
        return self._table(Sort.BLOCKS, (namespace, limit_name))

    def shares(self, limit: Limit) -> Table:
        return self._table(Sort.SHARES, limit.identity)

    def tickets(self, limit: Limit) -> Table:
        return self._table(Sort.TICKETS, limit.identity)

    def records(self, namespace: str) -> Records:
        return self._records[namespace]

    def tables_of(self, namespace: str) -> list[Table]:
        """One table for each sort of row that the limiter has, but for its records."""
        by_rows = {table.rows: table for table in self._tables.values()}
        return [table for rows, table in by_rows.items() if rows.identity[0] == namespace]

    def erase(self, namespace: str, key: Hashable) -> None:
        """This takes time in proportion to the store's size, as the rings are made again."""
        self._records[namespace].states.pop((key, OVERRIDE), None)
        rows = [(table, each) for table in self.tables_of(namespace) for each in table.rows_of(key)]
        if rows:
            try:
                for table, each in rows:
                    table.drop(each)
            finally:
                self._reindex()

    def check_unsettled(self, limit: Limit, key: Hashable, expires_at: int) -> None:
        if self._forgotten_tickets.may_have((limit.identity, key), expires_at):
            raise ValueError(
                f"the ticket can no longer be settled: the MemoryBackend is full at max_keys="
                f"{self.max_keys:,}, and may have forgotten an earlier settlement of it"
            )

    def new_claim(self) -> int:
        return next(self._claim_ids)

    def wake(self, claim: int) -> None:
        self.claimants.wake([claim])

    def tidy(self, now: int, named: Iterable[Row]) -> None:
        """Sweep, and get back within `max_keys`. `named` are the rows that the call may have."""
        if self._is_tidying:
            return  # A waiter was garbage collected in the middle of it, and has made a call.
        self._is_tidying = True
        try:
            if now >= self._next_sweep or self.size > self.max_keys:
                self._sweep(now)
            if self.size < self._nearly_full:
                self._pressure = None
            elif self._pressure or self.size > self.max_keys:
                self._relieve(now, named)
            self.next_tidy = 0 if self._pressure else self._next_sweep
        except BaseException:
            self._reindex()
            raise
        finally:
            self._is_tidying = False

    def _table(self, sort: Sort, identity: Identity, strategy: Strategy | None = None) -> Table:
        if (table := self._tables.get((sort, identity, strategy))) is None:
            rows = self._rows.setdefault((sort, identity), Rows(sort, identity))
            table = self._tables[sort, identity, strategy] = Table(rows, strategy, self._add)
        return table

    def _add(self, table: Table, key: Hashable, state: State) -> None:
        try:
            table.states[key] = state
            self._index(table, key)
        except BaseException:
            self._reindex()
            raise
        if self._pressure:
            self._pressure.added.add((table.rows, key))

    def _index(self, table: Table, key: Hashable) -> None:
        self.size += 1
        if table.rows.sort is Sort.BLOCKS:
            self._blocks_and_slots.extend((table, key))
        elif self.size > self._nearly_full:
            self._newest.extend((table, key))
        else:
            self._ordinary.extend((table, key))
        if self.size % 16 == 0 or self.size > self.max_keys:
            self.next_tidy = self._next_sweep = 0

    def _reindex(self) -> None:
        tables = {table.rows: table for table in self._tables.values()}
        for ring in self._newest, *self._rings:
            ring.clear()
        self.size = 0
        for table in tables.values():
            for key in table.states:
                self._index(table, key)

    def _sweep(self, now: int) -> None:
        """Drop keys that have lapsed. In a store that may soon be full, also sort the others."""
        self._next_sweep = now + _SWEEP_EVERY
        spared = self._most_newest if self.size >= self._nearly_full else 0
        for _ in range(min(len(self._newest) // 2 - spared, _SWEEP_MOST)):
            _move_first(self._newest, self._ordinary)
        sorts = self.size > self.max_keys // 2 and not self._pressure  # as evictions sort too
        for ring in self._rings:
            looks = allowed = 1 if self._pressure and self.size > self.max_keys else _SWEEP_KEYS
            for _ in range(min(len(ring) // 2, _SWEEP_MOST)):
                table, key = ring[0], ring[1]
                if table.needed_until(key) + _GRACE <= now:
                    self._drop_first(ring)
                    looks += 2
                elif sorts or ring is self._exhausted or ring is self._exhausted_by_one:
                    _move_first(ring, self._assess(table, key, now)[0])
                else:
                    ring.rotate(-2)
                if not (looks := looks - 1):
                    break
            if looks > allowed:
                self._next_sweep = now  # there is more to do

    def _relieve(self, now: int, named: Iterable[Row]) -> None:
        """Note which keys the call has shown to be active, and evict others."""
        own = {(table.rows, key): table for table, key in named if key in table.states}
        pressure = self._pressure
        if pressure is None:
            pressure = self._pressure = _Pressure(self.max_keys)
            pressure.added.update(own)  # for all that is known
        for (rows, key), table in own.items():
            if (rows, key) not in pressure.added or pressure.forgotten.has(table, key):
                pressure.active.add(table, key)
        spared = pressure.added.union(own)
        pressure.added.clear()
        while self.size > self.max_keys and (ring := self._choose(now, spared, pressure)):
            table, key = ring[0], ring[1]
            if table.needed_until(key) > now:
                self._forget(table, key, now, pressure)
            self._drop_first(ring)
            pressure.evictions += 1
            if pressure.evictions % self.max_keys == 0:
                pressure.active.age()
                pressure.forgotten.age()

    def _choose(self, now: int, spared: Collection[object], pressure: _Pressure) -> Ring | None:
        """The ring whose first key is now the one to forget. None if the call owns them all."""
        with_active_keys = []
        for ring in self._rings:
            if worth := self._bring_least_forward(ring, now, spared, pressure):
                if not worth.is_active or len(ring) // 2 > self.size // 2:
                    return ring
                with_active_keys.append(ring)
        for ring in *with_active_keys, self._newest, *self._rings:
            for _ in range(min(len(ring) // 2, len(spared) + 1)):
                if (ring[0].rows, ring[1]) not in spared:
                    return ring
                ring.rotate(-2)
        return None

    def _bring_least_forward(
        self, ring: Ring, now: int, spared: Collection[object], pressure: _Pressure
    ) -> _Worth | None:
        """Look at a few keys, and put the one of least worth first. Misplaced ones are moved."""
        least: _Worth | None = None
        passed = place = 0  # how many have gone to the back, and the least one's place among them
        looks = min(len(ring) // 2, _EVICTION_LOOKS)
        for look in range(1, looks + 1):
            if look == _EVICTION_LOOKS and not passed:
                ring.rotate(2)  # After a long run of exhausted keys, the latest is a better bet.
            table, key = ring[0], ring[1]
            home, used = self._assess(table, key, now)
            if table.needed_until(key) <= now and (table.rows, key) not in spared:
                return _Worth(False, 0)
            if home is not ring and ring is self._ordinary:
                _move_first(ring, home)
                continue
            if (table.rows, key) not in spared:
                worth = _Worth(key in table.queues or pressure.active.has(table, key), used)
                if not worth.is_active and (used <= 1 or ring is not self._ordinary):
                    return worth
                if least is None or worth < least:
                    least, place = worth, passed
            ring.rotate(-2)
            passed += 1
        if least:
            from_end = 2 * (place - passed)
            table, key = ring[from_end], ring[from_end + 1]
            del ring[from_end], ring[from_end + 1]
            ring.extendleft((key, table))
        return least

    def _assess(self, table: Table, key: Hashable, now: int) -> tuple[Ring, int]:
        """The ring that a key belongs in and, if that is the ordinary one, how much it has used."""
        if table.strategy is None:
            return self._blocks_and_slots if table.rows.sort is Sort.BLOCKS else self._ordinary, 0
        strategy, state = table.strategy, table.states[key]
        at = max(now, state[STAMP])
        if strategy.is_leased and state[LAPSE] > at and strategy.used(state, at):
            return self._blocks_and_slots, 0
        if key in table.queues:
            return self._exhausted, 0
        if state[LAPSE] <= at:
            return self._ordinary, 0
        wait, remaining = strategy.check(state, at, 1, 0)
        if wait:
            return self._exhausted if strategy.used(state, at) > 1 else self._exhausted_by_one, 0
        return self._ordinary, strategy.capacity - remaining

    def _drop_first(self, ring: Ring) -> None:
        table, key = ring.popleft(), ring.popleft()
        table.drop(key)
        self.size -= 1

    def _forget(self, table: Table, key: Hashable, now: int, pressure: _Pressure) -> None:
        """Take note of a row that is about to be dropped although it is still needed."""
        pressure.forgotten.add(table, key)
        if table.rows.sort is Sort.TICKETS:
            self._forgotten_tickets.add((table.rows.identity, key), table.needed_until(key), now)
        if not self._warned:
            self._warned = True
            _log.warning(
                "MemoryBackend is full at max_keys=%d, and is forgetting keys in use", self.max_keys
            )


def _move_first(ring: Ring, to: Ring) -> None:
    to.extend((ring.popleft(), ring.popleft()))
