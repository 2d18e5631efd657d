"""The charges of one call on one count, and the steps that bring them to a new total.

A higher total is a new charge, and a lower one gives back the newest charges first. A stream may
raise its total thousands of times, so beyond `FEW_DEBITS` the account joins them up:

- Two charges become one if they lapse together, if neither can be given back, or if the strategy
  keeps one sum, as a bucket does. The joint one is as old as the first, so gives back no more.
- A log keeps an entry for each charge, and a receipt finds only one entry. There a raise moves
  the last charge into its own entry, if both fall in the same one of the period's `SLICES`. That
  cost then counts up to one slice longer, and never less long.

account.lua is the twin of this module, for the accounts that Redis keeps for tickets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distlimit_async._core.changes import Charge, GiveBack, TopUp
from distlimit_async.calls import Receipt, StoredKey
from distlimit_async.strategies import Strategy
from distlimit_async.strategies.base import GENERATION, LAPSE, STAMP

FEW_DEBITS = 8
SLICES = 16


@dataclass(slots=True)
class Debit:
    """One of a call's charges."""

    held: int  # how much of it has not been given back
    receipt: Receipt | None  # None if it cannot be given back: it is on its way, lost or lapsed


@dataclass(slots=True)
class Step:
    change: Charge | TopUp | GiveBack
    debit: Debit  # the one that it makes or reduces


class Account:
    """A call's debits, oldest first."""

    __slots__ = ("_index", "_key", "_strategy", "debits")

    def __init__(self, index: int, key: StoredKey, strategy: Strategy, debits: list[Debit]) -> None:
        self._index, self._key, self._strategy, self.debits = index, key, strategy, debits

    @property
    def held(self) -> int:
        return sum(debit.held for debit in self.debits)

    def begin(self, total: int) -> list[Step]:
        """The steps to this total. They are entered as done, so a lost reply repeats none."""
        steps: list[Step] = []
        left = total
        for debit in self.debits:
            held = debit.held
            if held > left and debit.receipt is not None:
                change = GiveBack(self._index, self._key, held - left, debit.receipt, held)
                steps.insert(0, Step(change, debit))  # The newest is given back first.
                debit.held = left
            left = left - held if left > held else 0
        if left:
            steps.append(self._raise_by(left))
        return steps

    def commit(self, step: Step, result: Any) -> None:
        """The store has made a step, and given its receipt or how much it has freed."""
        change, debit, receipt = step.change, step.debit, result
        if isinstance(change, GiveBack):
            return self._keep_paid(debit, change.cost - result)
        debit.receipt = receipt
        if isinstance(change, TopUp):
            last = self.debits[-2]
            if is_brought_along(self._strategy, change.receipt, receipt):
                debit.held, last.held = debit.held + last.held, 0
            else:
                last.receipt = change.receipt

    def roll_back(self, step: Step) -> None:
        """The store is known not to have made the step."""
        change, debit = step.change, step.debit
        debit.held += change.cost if isinstance(change, GiveBack) else -change.cost
        if isinstance(change, TopUp):
            self.debits[-2].receipt = change.receipt

    def compact(self) -> None:
        """Keep the debits few."""
        self.debits = debits = [debit for debit in self.debits if debit.held]
        if len(debits) <= FEW_DEBITS:
            return
        newest = debits[-1].receipt
        kept, excess = debits[:1], len(debits) - FEW_DEBITS
        for debit in debits[1:]:
            if excess > 0 and (joint := self._joined(kept[-1], debit, newest)):
                kept[-1], excess = joint, excess - 1
            else:
                kept.append(debit)
        self.debits = kept

    def _keep_paid(self, debit: Debit, cost: int) -> None:
        """What had lapsed could not be given back, so a higher total must not pay it again."""
        if cost > 0:
            after = next(n for n, each in enumerate(self.debits, 1) if each is debit)
            if after < len(self.debits) and self.debits[after].receipt is None:
                self.debits[after].held += cost
            else:
                self.debits.insert(after, Debit(cost, None))

    def _raise_by(self, cost: int) -> Step:
        change: Charge | TopUp = Charge(self._index, self._key, cost)
        if self._strategy.has_list and len(self.debits) >= FEW_DEBITS:
            last = self.debits[-1]
            if last.held and last.receipt is not None:
                change = TopUp(self._index, self._key, cost, last.receipt, last.held)
                last.receipt = None  # until the store says whether it has moved
        self.debits.append(debit := Debit(cost, None))
        return Step(change, debit)

    def _joined(self, older: Debit, newer: Debit, newest: Receipt | None) -> Debit | None:
        first, second = (_if_it_counts(each.receipt, newest) for each in (older, newer))
        held = older.held + newer.held
        if first is None or second is None:
            return Debit(held, newer.receipt) if first is second else None
        if first[LAPSE] == second[LAPSE] or keeps_one_sum(self._strategy):
            return Debit(held, (first[STAMP], second[LAPSE], *first[GENERATION:]))
        return None


def as_numbers(debits: Sequence[Debit], strategy: Strategy) -> list[int]:
    """Debits as tickets and their records hold them.

    Each is what it holds and then its receipt's numbers, which are all 0 if it has none.
    """
    size, numbers = strategy.state_size, []
    for debit in debits:
        if debit.held:
            numbers += [debit.held, *(debit.receipt or (0,) * size)[:size]]
    return numbers


def debits_from(numbers: Sequence[int], strategy: Strategy) -> list[Debit]:
    """What `as_numbers` wrote."""
    debits, width = [], 1 + strategy.state_size
    for start in range(0, len(numbers), width):
        held, *fields = numbers[start : start + width]
        debits.append(Debit(held, strategy.state_from(fields) if fields[LAPSE] else None))
    return debits


def keeps_one_sum(strategy: Strategy) -> bool:
    """Whether charges that were made at different times can be given back as one."""
    return strategy.drains or type(strategy).settle is Strategy.settle


def is_brought_along(strategy: Strategy, last: Receipt, new: Receipt) -> bool:
    """Whether a `TopUp` moves the charge on the `last` receipt into the one on the `new`."""
    size = strategy.span // SLICES
    return bool(last[GENERATION] == new[GENERATION] and last[STAMP] // size == new[STAMP] // size)


def _if_it_counts(receipt: Receipt | None, newest: Receipt | None) -> Receipt | None:
    """The receipt, unless a newer one shows that its charge has lapsed."""
    if receipt is None or newest is None:
        return receipt
    counts = receipt[GENERATION] == newest[GENERATION] and receipt[LAPSE] > newest[STAMP]
    return receipt if counts else None
