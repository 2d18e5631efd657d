"""The in-process backend: a lock, a clock and a store."""

import secrets
from _thread import RLock
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NoReturn

from distlimit_async._core.changes import (
    Change,
    Changes,
    Fetch,
    GiveBack,
    Put,
    Read,
    Reset,
    Result,
    SettleTicket,
)
from distlimit_async._core.clock import ManualClock, as_clock
from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.rules.admit import Rules
from distlimit_async._core.rules.basis import check_basis
from distlimit_async.backends.base import Backend
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.listing import Entry, Kind, Page, Scope
from distlimit_async.backends.memory.leases import InProcessRenewer
from distlimit_async.backends.memory.store import Row, Store
from distlimit_async.backends.memory.table import Sort
from distlimit_async.backends.request import indexed_keys, keys_of
from distlimit_async.calls import UNCHECKED, Answer, Basis, Call, Limit, StoredKey
from distlimit_async.strategies.base import LAPSE
from distlimit_async.units import amount

_PAGE = 1000  # entries


class MemoryBackend(Backend):
    """Keeps counts in this process, safely across threads and event loops, with no task.

    Calls sweep out expired keys as they go. Beyond `max_keys` it forgets keys that still count,
    and logs one warning. Active, exhausted and blocked keys go last. `len` is the number of keys.

    Args:
        max_keys: How many keys to keep, at most. A key counts once for each limit.
        clock: A `ManualClock`, or a function like `time.time`, instead of the machine's clock.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """

    does_io = may_have_records = False
    renewer: InProcessRenewer

    def __init__(
        self, *, max_keys: int = 1_000_000, clock: ManualClock | Callable[[], float] | None = None
    ) -> None:
        super().__init__(as_clock(clock))
        self.renewer = InProcessRenewer(self.clock)
        self.store = Store(amount("max_keys", max_keys, 1), self.claimants)
        self.scope = self.address = secrets.token_hex(8)
        self._start_afresh()
        restart_after_fork(self)

    def __len__(self) -> int:
        return self.store.size

    def __bool__(self) -> bool:
        return True  # or `backend or default` would pass over an empty one

    def __repr__(self) -> str:
        return f"<MemoryBackend with {len(self):,} of {self.store.max_keys:,} keys>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a limiter that counts in this process cannot be pickled, because another process "
            "would get counts of its own; give it a RedisBackend or a SQL one, or make a limiter "
            "in each process"
        )

    def prepare(self, limits: Sequence[Limit]) -> "MemoryCounts":
        with self.lock:
            return MemoryCounts(self, limits)

    def _start_afresh(self) -> None:
        # Re-entrant, because a waiter that is garbage collected cleans up wherever that happens.
        self.lock = RLock()


class MemoryCounts(Counts):
    """Runs the rules under the backend's lock. Where there are slots, it first renews leases."""

    suspends = False

    def __init__(self, backend: MemoryBackend, limits: Sequence[Limit]) -> None:
        self.limits = limits
        self._backend, self._store = backend, backend.store
        self._clock = backend.clock
        self._rules = Rules(limits, store := backend.store)
        self._has_slots = any(limit.strategy.is_leased for limit in limits)
        self._tables = [
            (
                store.counts(limit),
                store.blocks(limit.namespace, None),
                store.blocks(limit.namespace, limit.name if limit.named else None),
            )
            for limit in limits
        ]

    async def take(self, call: Call) -> Answer:
        if self._has_slots:
            self._backend.renewer.catch_up()
        answer = None
        try:
            with self._backend.lock:
                now = self._clock.now()
                if call.basis is not UNCHECKED:
                    self._check(call, (), now)
                answer = self._rules.take(call, now)
                if now >= self._store.next_tidy:
                    self._store.tidy(now, self._rows(enumerate(call.keys)))
                return answer
        except BaseException:  # An interrupt, such as Ctrl-C, must not leave it charged.
            if answer is not None:
                self.undo(call, answer)
            raise

    async def peek(self, call: Call) -> Answer:
        if self._has_slots:
            self._backend.renewer.catch_up()
        with self._backend.lock:
            now = self._clock.now()
            if call.basis is not UNCHECKED:
                self._check(call, (), now)
            answer = self._rules.judge(call, now, write=False)
            if now >= self._store.next_tidy:
                self._store.tidy(now, ())
            return answer

    async def adjust(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> list[Result]:
        if self._has_slots:
            self._backend.renewer.catch_up()
            resets = [each for each in changes if isinstance(each, Reset)]
            if counts := {(self.limits[each.index].identity, each.key) for each in resets}:
                self._backend.renewer.forget(lambda limit, key: (limit.identity, key) in counts)
        if isinstance(changes[0], Put):
            self._backend.may_have_records = True
        return self.adjust_now(changes, basis)

    async def page(self, scope: Scope, cursor: object) -> Page:
        rest = cursor if isinstance(cursor, Iterator) else self._entries()
        entries = [*islice(rest, _PAGE)]
        wanted = [each for each in entries if scope.key in (None, each.key)]
        return Page(wanted, rest if len(entries) == _PAGE else None)

    async def erase(self, key: StoredKey) -> None:
        namespace = self.limits[0].namespace
        self._backend.renewer.forget(lambda limit, its: (limit.namespace, its) == (namespace, key))
        with self._backend.lock:
            self._store.erase(namespace, key)

    def post(self, changes: Changes) -> None:
        self.adjust_now(changes)

    def adjust_now(
        self, changes: Sequence[Change[Result]], basis: Basis = UNCHECKED
    ) -> list[Result]:
        """Make the changes, and renew no lease."""
        with self._backend.lock:
            now = self._clock.now()
            if basis is not UNCHECKED:
                self._check(keys_of(changes, basis), changes, now)
            results = self._rules.adjust(changes, now)
            if now >= self._store.next_tidy:
                uses = (each for each in changes if not isinstance(each, _NO_USE))
                self._store.tidy(now, self._rows((each.index, each.key) for each in uses))
            return results

    def _check(self, call: Call, changes: Changes, now: int) -> None:
        records = self._store.records(self.limits[0].namespace)
        check_basis(call.basis, indexed_keys(call, changes), records, now)

    def _entries(self) -> Iterator[Entry]:
        namespace = self.limits[0].namespace
        with self._backend.lock:
            tables = self._store.tables_of(namespace)
            records: list[Any] = [*self._store.records(namespace).states]
        yield from (Entry(namespace, key, record=name) for key, name in records)
        for table in (each for each in tables if each.rows.sort in (Sort.COUNTS, Sort.BLOCKS)):
            kind = Kind(*table.rows.identity[1:]) if table.rows.sort is Sort.COUNTS else None
            with self._backend.lock:
                keys: list[Any] = [*table.states]
            for key in keys:
                if (state := table.states.get(key)) and state[LAPSE] > self._clock.now():
                    yield Entry(namespace, key, kind)

    def _rows(self, keys: Iterable[tuple[int, StoredKey]]) -> Iterator[Row]:
        """The counts and blocks that these keys may have, each under the limit of that index."""
        for index, key in keys:
            for table in self._tables[index]:
                yield table, key


# These do not show that a key is active: a settlement belongs to a call that has shown it already.
_NO_USE = GiveBack, SettleTicket, Read, Fetch, Put
