"""Adjustments: several changes, of which all are made or none."""

from collections.abc import Hashable, Sequence
from typing import cast

from distlimit_async._core.account import Account, as_numbers, debits_from, is_brought_along
from distlimit_async._core.changes import (
    NOTHING_CHARGED,
    Block,
    Change,
    Charge,
    Charged,
    Fetch,
    GiveBack,
    Lower,
    Put,
    Read,
    Reading,
    Refund,
    Refuse,
    Renew,
    Reset,
    SettleTicket,
    Stored,
    TopUp,
    Unblock,
    Withdraw,
)
from distlimit_async._core.rules.basis import record_row, text_of
from distlimit_async._core.rules.claims import wake_front
from distlimit_async._core.rules.count import Count, StoredLimit
from distlimit_async._core.rules.lower import lower
from distlimit_async._core.rules.transaction import Table, Transaction
from distlimit_async.calls import Receipt, StoredKey
from distlimit_async.strategies import LearnedRate, State
from distlimit_async.strategies.base import GENERATION, LAPSE, STAMP


class Adjustment:
    """Makes changes to its own copies of the counts and rows, which are saved afterwards."""

    __slots__ = ("_counts", "_limits", "_now", "_transaction", "changed", "rows")

    def __init__(self, limits: Sequence[StoredLimit], now: int, transaction: Transaction) -> None:
        self._limits, self._now, self._transaction = limits, now, transaction
        self._counts: dict[tuple[int, StoredKey], Count] = {}
        self.changed: set[Count] = set()
        self.rows: list[tuple[Table, Hashable, State]] = []  # all that is not a count

    def make(self, change: Change[object]) -> object:
        match change:
            case GiveBack():
                return self._give_back(change)
            case Charge():
                return self._charge(self._count(change), change.cost)
            case TopUp():
                return self._top_up(change)
            case Withdraw():
                self._withdraw(change)
            case Refund():
                self._refund(change)
            case Renew():
                return self._renew(change)
            case SettleTicket():
                return self._settle_ticket(change)
            case Lower():
                return self._lower(change)
            case Refuse():
                self._refuse(change)
            case Read():
                return self._read(change)
            case Reset():
                self._reset(change)
            case Block():
                self._block(change)
            case Unblock():
                self._unblock(change)
            case Fetch() | Put():
                return self._record(change)
        return None

    def _count(self, change: Change[object], late: int = 0) -> Count:
        """The change's count, as the changes before it have left it."""
        count = self._counts.get(identity := (change.index, change.key))
        if count is None:
            count = Count(self._limits[change.index], change.key, self._now, late)
            self._counts[identity] = count
        else:
            count.move_to(self._now)
        return count

    def _charge(self, count: Count, cost: int) -> Receipt:
        count.state, _ = count.stored.strategy.charge(count.state, count.at, cost)
        self.changed.add(count)
        return count.state

    def _top_up(self, change: TopUp) -> Receipt:
        count, cost = self._count(change), change.cost
        strategy, state, at = count.stored.strategy, count.state, count.at
        if is_brought_along(strategy, change.receipt, (at, *state[LAPSE:])):
            used = strategy.used(state, at)
            count.state = strategy.settle(state, at, change.held, change.receipt, change.held)
            cost += used - strategy.used(count.state, at)
        return self._charge(count, cost)

    def _give_back(self, change: GiveBack) -> int:
        count, freed = self._count(change), 0
        if _still_counts(change.receipt, count):
            strategy, state, at = count.stored.strategy, count.state, count.at
            count.state = strategy.settle(state, at, change.cost, change.receipt, change.held)
            left = strategy.used(count.state, at) if count.state[LAPSE] > at else 0
            freed = strategy.used(state, at) - left
        self._freed(count)
        return freed

    def _refund(self, change: Refund) -> None:
        count = self._count(change)
        count.state = count.stored.strategy.refund(count.state, count.at, change.cost)
        self._freed(count)

    def _refuse(self, change: Refuse) -> None:
        count, cost, receipt = self._count(change), change.cost, change.receipt
        if _still_counts(receipt, count):
            strategy = cast(LearnedRate, count.stored.strategy)
            count.state = strategy.refused(count.state, count.at, cost, receipt, change.retry_after)
            self.changed.add(count)

    def _withdraw(self, change: Withdraw) -> None:
        # If the clock has jumped, the other waiters are late too, so this keeps their claims.
        count = self._count(change, late=self._now)
        if count.queue is not None:
            count.queue.withdraw(change.claim)
        self._freed(count)

    def _renew(self, change: Renew) -> Receipt | None:
        count = self._count(change)
        if not _still_counts(change.receipt, count):
            return None
        if held := change.held:
            settle = count.stored.strategy.settle
            count.state = settle(count.state, count.at, held, change.receipt, held)
        return self._charge(count, change.slots)

    def _settle_ticket(self, change: SettleTicket) -> Charged | None:
        """Go by the store's own record of the call, so that a repeat does nothing."""
        if self._now >= change.expires_at:
            return None
        stored, row_key = self._limits[change.index], (change.key, change.ticket_id)
        records = self._transaction.tickets(stored.limit)
        if record := records.states.get(row_key):
            _, _, *numbers = record
        else:
            self._transaction.check_unsettled(stored.limit, row_key, change.expires_at)
            numbers = list(change.debits)
        debits = debits_from(numbers, stored.strategy)
        account, charged = Account(change.index, change.key, stored.strategy, debits), None
        for step in (steps := account.begin(change.total)):
            result = self.make(step.change)
            account.commit(step, result)
            if not isinstance(result, int):
                charged = Charged(step.change.cost, cast(Receipt, result))
                account.compact()
        if steps:
            record = self._now, change.expires_at, *as_numbers(account.debits, stored.strategy)
            self.rows.append((records, row_key, record))
        return charged or NOTHING_CHARGED

    def _lower(self, change: Lower) -> Charged:
        charged = lower(count := self._count(change), change)
        if charged.cost:
            self.changed.add(count)
        return charged

    def _read(self, change: Read) -> Reading:
        count = self._count(change)
        strategy, state, blocked_for = count.stored.strategy, count.state, count.blocked_for()
        used, blocked_until = (
            strategy.used(state, count.at),
            blocked_for and self._now + blocked_for,
        )
        return Reading(count.at, used, state[LAPSE], blocked_until, strategy.rate(state))

    def _reset(self, change: Reset) -> None:
        count = self._count(change)
        count.at, count.booked = self._now, False
        count.state = count.stored.fresh(self._now)
        self.changed.add(count)
        self._wake_all(count)

    def _block(self, change: Block) -> None:
        blocks, until = self._blocks(change), self._now + change.duration
        _, old_until = blocks.states.get(change.key, (0, 0))
        if until > max(old_until, self._now):
            self.rows.append((blocks, change.key, (self._now, until)))

    def _unblock(self, change: Unblock) -> None:
        if change.key in (blocks := self._blocks(change)).states:
            self.rows.append((blocks, change.key, (self._now, 0)))
        self._wake_all(self._count(change))

    def _blocks(self, change: Block | Unblock) -> Table:
        stored = self._limits[change.index]
        return stored.key_blocks if change.whole_key else stored.blocks

    def _record(self, change: Fetch | Put) -> Stored:
        records = self._transaction.records(self._limits[change.index].limit.namespace)
        text = text_of(records, change.key, change.name)
        if isinstance(change, Put) and change.in_place_of in (None, text):
            row = record_row(text := change.text, self._now, change.lasts)
            self.rows.append((records, (change.key, change.name), row))
        return Stored(self._now, text)

    def _freed(self, count: Count) -> None:
        if count.queue is not None:
            wake_front(count, self._transaction, freed=True)
        self.changed.add(count)

    def _wake_all(self, count: Count) -> None:
        for claim in count.queue.claims if count.queue else ():
            self._transaction.wake(claim.id)


def _still_counts(receipt: Receipt, count: Count) -> bool:
    is_same_run = receipt[GENERATION] == count.state[GENERATION]
    return bool(is_same_run and receipt[STAMP] <= count.at < receipt[LAPSE])
