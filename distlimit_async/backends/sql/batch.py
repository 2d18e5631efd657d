"""One transaction's work, with no I/O: which rows its requests need, and what they make of them."""

import json
from asyncio import Future
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

from distlimit_async._core.changes import Block, Changes, Read, Reset, SettleTicket, Unblock
from distlimit_async._core.clock import Clock
from distlimit_async._core.rules.admit import Rules
from distlimit_async.backends.request import Request
from distlimit_async.backends.sql.pages import PageNeeded, is_page
from distlimit_async.backends.sql.schema import Row, id_part
from distlimit_async.backends.sql.workspace import Table, Workspace
from distlimit_async.calls import Call, Limit, StoredKey
from distlimit_async.errors import BackendMisconfigured

RowKey = tuple[Table, Hashable]  # how the rules find a row


class LimitTables:
    """The tables that a request on one limit can touch."""

    def __init__(self, limit: Limit, workspace: Workspace) -> None:
        self.counts = workspace.counts(limit)
        self.key_blocks = workspace.blocks(limit.namespace, None)
        self.blocks = workspace.blocks(limit.namespace, limit.name if limit.named else None)
        self.shares, self.tickets = workspace.shares(limit), workspace.tickets(limit)
        self.for_a_call = {self.counts, self.key_blocks, self.blocks}


class Program:
    """The rules for one set of limits, with their tables."""

    def __init__(self, limits: Sequence[Limit], workspace: Workspace) -> None:
        self.rules = Rules(limits, workspace)
        self.tables = [LimitTables(limit, workspace) for limit in limits]


class SQLRequest(Request):
    def __init__(self, future: Future[Any], program: Program, call: Call, writes: bool) -> None:
        self.future, self.program, self.call, self.writes = future, program, call, writes

    @classmethod
    def adjusting(cls, future: Future[Any], program: Program, changes: Changes) -> Self:
        request = cls(future, program, Call(tuple(each.key for each in changes), ()), writes=True)
        request.changes = changes
        return request

    @property
    def clears_damage(self) -> bool:
        return bool(self.changes) and isinstance(self.changes[0], Reset | Unblock)

    def run(self, now: int) -> object:
        if self.changes:
            return self.program.rules.adjust(self.changes, now)
        if self.writes:
            return self.program.rules.take(self.call, now)
        return self.program.rules.judge(self.call, now, write=False)

    def rows(self) -> Iterator[RowKey]:
        """Those that it may read or write."""
        terms = self.call.terms
        if not self.changes:
            for tables, key in zip(self.program.tables, self.call.keys, strict=True):
                for table in tables.for_a_call:
                    yield table, key
                if terms.tenant is not None:
                    yield tables.shares, (key, terms.priority, terms.tenant)
        for change in self.changes:
            tables, key = self.program.tables[change.index], change.key
            if not isinstance(change, Block):
                yield tables.counts, key
            match change:
                case Block() | Unblock():
                    yield tables.key_blocks if change.whole_key else tables.blocks, key
                case Read():
                    yield from ((tables.key_blocks, key), (tables.blocks, key))
                case SettleTicket():
                    yield tables.tickets, (key, change.ticket_id)


class Batch:
    """A database loads `missing` and gives it to `run`, until nothing is missing.

    It then writes `rows` and commits. Only after that do `results` and `woken` count.
    """

    def __init__(
        self, requests: list[SQLRequest], workspace: Workspace, clock: Clock | None
    ) -> None:
        """With no `clock`, the time is the database's."""
        self.requests, self._workspace, self._clock = requests, workspace, clock
        wanted: set[RowKey] = set()
        for request in requests:
            wanted.update(request.rows())
        self._row_keys = {_row_id(table, key): (table, key) for table, key in wanted}  # by id
        self._tables = {table for table, _ in wanted}
        self.is_in_doubt = False  # A commit that writes has been asked for.
        self.restart()

    @property
    def may_claim(self) -> bool:
        return any(request.call.terms.waits for request in self.requests)

    def restart(self) -> None:
        """Forget what was loaded, for another attempt in a new transaction."""
        self.missing = list(self._row_keys)
        self.now = 0
        self.rows: list[Row] = []
        self.results: list[object] = []  # for each request, its result or its exception
        self.woken: list[int] = []
        self._loaded: dict[str, str] = {}  # each row's text, by its id
        self._asked_for: dict[str, str] = {}  # pages' ids, and their counts'

    def run(self, found: str | None, database_now: int = 0) -> None:
        """Run every request. `found` is a JSON object, from each row's id to its text."""
        if not self.now:
            self.now = self._clock.now() if self._clock else database_now
        self._loaded.update(json.loads(found or "{}"))
        for page_id, count_id in self._asked_for.items():
            if page_id not in self._loaded:  # It was deleted, which leaves the count meaningless.
                self._loaded.pop(count_id, None)
            elif not is_page(self._loaded[page_id]):
                self._loaded[count_id] = ""  # which makes the count a damaged one
        self._asked_for = {}
        try:
            self._run()
        finally:
            for table in self._tables:
                table.states.clear()
                table.queues.clear()
        self.missing = list(self._asked_for)

    def _run(self) -> None:
        self._workspace.begin()
        before = {}
        damaged: set[RowKey] = set()
        for row_id in self._loaded.keys() & self._row_keys.keys():
            table, key = self._row_keys[row_id]
            if not table.fill(key, row_id, self._loaded):
                damaged.add((table, key))
            before[row_id] = table.states[key], table.queues.get(key)

        self.results = [self._result_of(request, damaged) for request in self.requests]
        self.woken, self.rows = self._workspace.woken, []
        if self._asked_for:
            return

        # The rules replace a state or a queue, and never change the stored one in place.
        for row_id, (table, key) in self._row_keys.items():
            state, queue = table.states.get(key), table.queues.get(key)
            old_state, old_queue = before.get(row_id, (None, None))
            if state is not None and (state is not old_state or queue is not old_queue):
                try:
                    self.rows += table.rows(row_id, state, queue, self.now)
                except PageNeeded as need:
                    self._asked_for[need.page_id] = need.count_id
                except (ValueError, TypeError) as error:
                    message = f"a strategy's state is not plain data: {error!r}"
                    raise BackendMisconfigured(message) from error

    def _result_of(self, request: SQLRequest, damaged: set[RowKey]) -> object:
        """A damaged row, or a user's strategy, fails only the requests that it concerns."""
        for table, key in request.rows() if damaged and not request.clears_damage else ():
            if (table, key) in damaged and table.states[key] is table.empty:  # not reset since
                return BackendMisconfigured(
                    f"the row with the id {_row_id(table, key)!r} is damaged; delete it, or call "
                    "reset for a count and unblock for a block"
                )
        try:
            return request.run(self.now)
        except PageNeeded as need:
            # The later requests still run, so that one more load serves them all.
            self._asked_for[need.page_id] = need.count_id
            return None
        except Exception as error:
            return error


def _row_id(table: Table, key: Any) -> str:
    if not isinstance(key, tuple):
        return f"{table.head}{id_part(key)}{table.tail}"
    parts: list[StoredKey | int] = list(key[1:])
    rest = "|".join(str(each) if isinstance(each, int) else id_part(each) for each in parts)
    return f"{_row_id(table, key[0])}|{rest}"
