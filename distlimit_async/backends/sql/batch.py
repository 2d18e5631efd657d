"""One transaction's work, with no I/O: which rows its requests need, and what they make of them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, cast

from distlimit_async._core.changes import (
    Block,
    Changes,
    Fetch,
    Put,
    Read,
    Reset,
    SettleTicket,
    Unblock,
)
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.records import LIMITER, OF_THE_LIMITER, OVERRIDE, Outdated
from distlimit_async._core.rules.admit import Rules
from distlimit_async._core.rules.basis import check_basis
from distlimit_async.backends.request import Request, indexed_keys
from distlimit_async.backends.sql.listing import Span
from distlimit_async.backends.sql.pages import PageNeeded, Reading
from distlimit_async.backends.sql.schema import Row, Texts, id_part
from distlimit_async.backends.sql.workspace import Table, Workspace
from distlimit_async.calls import PLAIN, UNCHECKED, Answer, Call, Limit, StoredKey
from distlimit_async.errors import BackendMisconfigured

LARGEST_BATCH = 128  # A larger one saves little, and keeps the locks from other processes.
_MOST_RECENT = 2048  # calls whose rows' ids are kept, as keys often come again
_PAGES_AHEAD = 4  # are loaded on each side of a missing one, for each that its log has used

RowKey = tuple[Table, Hashable]  # how the rules find a row
RowKeys = dict[str, RowKey]  # by the rows' ids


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
        self.limits, self.rules = limits, Rules(limits, workspace)
        self.tables = [LimitTables(limit, workspace) for limit in limits]
        self.records = workspace.records(limits[0].namespace)
        own = self.records, (LIMITER, OF_THE_LIMITER)
        self.own_row: RowKeys = {_row_id(*own): own}
        self._recent = workspace.recent_rows

    def rows_of(self, call: Call) -> RowKeys:
        terms = call.terms
        if terms.tenant is None and (recent := self._recent.get((self, call.keys))):
            return recent
        rows: RowKeys = {}
        for tables, key in zip(self.tables, call.keys, strict=True):
            stem = self.records.head + id_part(key)
            for table in tables.for_a_call:
                rows[stem + table.tail] = table, key
            rows[f"{stem}|{OVERRIDE}"] = self.records, (key, OVERRIDE)
            if terms.tenant is not None:
                share = key, terms.priority, terms.tenant
                rows[_row_id(tables.shares, share)] = tables.shares, share
        if terms.tenant is None:
            if len(self._recent) >= _MOST_RECENT:
                self._recent.clear()
            self._recent[self, call.keys] = rows
        return rows


class SQLRequest(Request):
    def __init__(self, program: Program, call: Call, writes: bool, changes: Changes = ()) -> None:
        self.program, self.call, self.writes, self.changes = program, call, writes, changes
        if call.choices and writes and call.choices[0].counts.plan is program:
            self.choices = call.choices

    @property
    def clears_damage(self) -> bool:
        return bool(self.changes) and isinstance(self.changes[0], Reset | Unblock | Put)

    def run(self, now: int) -> object:
        basis, records = self.call.basis, self.program.records
        if basis is not UNCHECKED and (basis is not PLAIN or records.states):
            check_basis(basis, indexed_keys(self.call, self.changes), records, now)
        if self.changes:
            if isinstance(span := self.changes[0], Span):
                return [span.page(now)]
            return self.program.rules.adjust(self.changes, now)
        if self.choices:
            return self._try_each(now)
        if self.writes:
            return self.program.rules.take(self.call, now)
        return self.program.rules.judge(self.call, now, write=False)

    def rows(self) -> RowKeys:
        """Those that it may read or write."""
        if self.changes:
            return {_row_id(*row): row for row in self._adjusted_rows()}
        if self.choices:
            each = (choice.counts.plan.rows_of(choice.call) for choice in self.choices)
            return {row_id: row for rows in each for row_id, row in rows.items()}
        return self.program.rows_of(self.call)

    def delivered(self, result: object) -> object:
        """What the caller gets of its choices' answers, once those are committed."""
        chosen = self.choose(cast(list[Answer], result))
        self.program = chosen.counts.plan
        return chosen.answer

    def _try_each(self, now: int) -> list[Answer]:
        """One whose amounts are outdated ends the attempt, and is left to be asked by itself."""
        answers = [self.program.rules.take(self.call, now)]
        with suppress(Outdated):
            for choice in takewhile(lambda _: not answers[-1].allowed, self.choices[1:]):
                program, call = choice.counts.plan, choice.call
                check_basis(call.basis, enumerate(call.keys), program.records, now)
                answers.append(program.rules.take(call, now))
        return answers

    def rows_with_record(self) -> RowKeys:
        return self.rows() | ({} if self.call.basis.record is None else self.program.own_row)

    def _adjusted_rows(self) -> Iterator[RowKey]:
        for change in self.changes:
            tables, key = self.program.tables[change.index], change.key
            if self.call.basis is not UNCHECKED:
                yield self.program.records, (key, OVERRIDE)
            if not isinstance(change, Block | Fetch | Put | Span):
                yield tables.counts, key
            match change:
                case Fetch() | Put():
                    yield self.program.records, (key, change.name)
                case Block() | Unblock():
                    yield tables.key_blocks if change.whole_key else tables.blocks, key
                case Read():
                    yield from ((tables.key_blocks, key), (tables.blocks, key))
                case SettleTicket():
                    yield tables.tickets, (key, change.ticket_id)


class Batch:
    """A database gives `run` the rows that `ids` names, until it returns True.

    Before that it deals with the `spans`. Afterwards it writes `rows` and commits. Only after that
    do `results` and `woken` count.
    """

    is_in_doubt = False  # A commit that writes has been asked for.
    is_committed = False
    # Each run sets these anew.
    now: int
    read: Reading  # the rows on which the results depend
    results: list[object]  # for each request, its result or its exception
    rows: list[Row]
    woken: list[int]

    def __init__(self, requests: Sequence[SQLRequest], workspace: Workspace) -> None:
        self.requests, self._workspace = requests, workspace
        self._row_keys: RowKeys = {}
        self.spans: list[Span] = []
        only_read: RowKeys = {}
        for request in requests:
            self._row_keys |= request.rows()
            if (basis := request.call.basis).record is not None:
                (self._row_keys if basis.offer else only_read).update(request.program.own_row)
            if request.changes and isinstance(span := request.changes[0], Span):
                self.spans.append(span)
        # Every process reads the limiter's record, so to lock that would have them all take turns.
        self.unlocked = only_read.keys() - self._row_keys.keys() if only_read else ()
        self._row_keys |= only_read
        self.ids = set(self._row_keys)

    @property
    def own_ids(self) -> Iterable[str]:
        """Those of its rows that are not pages."""
        return self._row_keys

    def run(self, known: Texts, now: int) -> bool:
        """Run every request. Return False if that needs pages, which are then among `ids`."""
        self.now = now
        spoiled: dict[str, str | None] = {}  # counts' texts, in place of those that are stored
        bad_pages: dict[str, str | None] = {}
        while True:
            with self._workspace.lock:
                needs = self._run(known, spoiled)
            if not needs:
                self.read.update(bad_pages)
                return True
            if not (lost := [need for need in needs if need.page_id in self.read]):
                self._ask_for(needs)
                return False
            for need in lost:  # A count is as good as deleted, or as damaged, as its page is.
                text = bad_pages[need.page_id] = self.read[need.page_id]
                spoiled[need.count_id] = None if text is None else ""

    def _run(self, known: Texts, spoiled: dict[str, str | None]) -> list[PageNeeded]:
        self._workspace.begin()
        self.read = read = Reading(known)
        before = {}
        damaged: set[str] = set()
        for row_id, (table, key) in self._row_keys.items():
            text = read[row_id] = known.get(row_id)
            if spoiled:
                text = spoiled.get(row_id, text)
            self._workspace.in_use.add(table)
            if text is not None:
                if not table.fill(key, row_id, text, read):
                    damaged.add(row_id)
                before[row_id] = table.states[key], table.queues.get(key)

        self.results, self.rows, needs = [], [], []
        for request in self.requests:
            self.results.append(result := self._result_of(request, damaged))
            if isinstance(result, PageNeeded):
                needs.append(result)
        self.woken = self._workspace.woken
        if needs:
            return needs

        # The rules replace a state or a queue, and never change the stored one in place.
        for row_id, (table, key) in self._row_keys.items():
            if (state := table.states.get(key)) is None:
                continue
            queue, (old_state, old_queue) = table.queues.get(key), before.get(row_id, (None, None))
            if state is not old_state or queue is not old_queue:
                try:
                    self.rows += table.rows(row_id, state, queue, self.now)
                except PageNeeded as need:
                    needs.append(need)
                except (ValueError, TypeError) as error:
                    raise_if_interrupt(error)
                    message = f"a strategy's state is not plain data: {error!r}"
                    raise BackendMisconfigured(message) from error
        return needs

    def _result_of(self, request: SQLRequest, damaged: set[str]) -> object:
        """A damaged row, or a user's strategy, fails only the requests that it concerns."""
        for row_id in damaged & request.rows_with_record().keys() if damaged else ():
            table, key = self._row_keys[row_id]
            if not request.clears_damage and table.states[key] is table.empty:  # not reset since
                return BackendMisconfigured(
                    f"the row with the id {row_id!r} is damaged; delete it, or call reset for a "
                    "count, unblock for a block and remove_override for an override"
                )
        try:
            return request.run(self.now)
        except PageNeeded as need:
            raise_if_interrupt(need)  # The rules may have been undoing an interrupted call.
            return need  # The later requests still run, so that one more load serves them all.
        except Exception as error:
            raise_if_interrupt(error)
            return error

    def _ask_for(self, needs: list[PageNeeded]) -> None:
        """A batch that walks along a log gets ever more of it, so that it runs only a few times."""
        used = Counter(row_id.rpartition("|")[0] for row_id in self.read)
        for need in {need.page_id: need for need in needs}.values():
            self.ids.update(need.page_ids(radius=_PAGES_AHEAD * used[need.count_id]))


def _row_id(table: Table, key: Any) -> str:
    if not isinstance(key, tuple):
        return f"{table.head}{id_part(key)}{table.tail}"
    parts: list[StoredKey | int] = list(key[1:])
    rest = "|".join(str(each) if isinstance(each, int) else id_part(each) for each in parts)
    return f"{_row_id(table, key[0])}|{rest}"
