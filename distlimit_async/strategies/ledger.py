"""The entries of a sliding log, with no operation that walks them.

Entries are numbered from `first` to `last`, in order of expiry. Each holds the running total of
costs up to and including itself, so the usage after an entry is one subtraction, and anything
is found by bisection. The newest entry lives in the state itself, as its lapse and its total, so
a key with one entry needs no list.

Settling an old entry would change the running totals of all earlier ones. Instead it adds to the
`shift` of a few, as in a Fenwick tree: the shift of entry k applies to the `k & -k` entries that
end at k. No entry beyond `mended` has a shift, so a log that is never settled pays nothing.

The older entries are an array that successive states share. A charge appends to it in place, and
its new state may then be thrown away. The entry left over is known by having the newest's expiry.
Any other edit goes to a draft of the array: see draft.py.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Self

from distlimit_async.strategies.base import State
from distlimit_async.strategies.draft import Draft
from distlimit_async.units import WRAP

# used     the usage of the entries from `first` on
# spread   from the first entry's expiry to the last one's
# total    the running total at `last`, modulo WRAP
# first, last, mended
# older    the entries before `last`, three numbers each, or None
BLANK = (0, 0, 0, 0, 0, 0, None)
_FIELDS = 3
_EXPIRY, _TOTAL, _SHIFT = range(_FIELDS)


class Ledger:
    """A log's state as it stands at `now`: without the entries that have expired."""

    __slots__ = (
        *("_stored_first", "first", "lapse", "last", "generation"),
        *("mended", "now", "older", "total", "used"),
    )

    def __init__(self, state: State, now: int) -> None:
        _, lapse, generation, used, spread, total, first, last, mended, older = state
        self.lapse, self.generation, self.total, self.older = lapse, generation, total, older
        self.now = now
        self.used: int = used
        self.first: int = first
        self.last: int = last
        self.mended: int = mended
        self._stored_first: int = first
        if older and older[_EXPIRY - _FIELDS] == lapse:
            del older[-_FIELDS:]
        if used and lapse - spread <= now:
            self._drop_expired()

    def drafted(self) -> Self:
        """Make it ready for `drop_newest` and `reduce`."""
        if self.older and type(self.older) is not Draft:
            self.older = Draft(self.older)
        return self

    def state(self) -> State:
        """The state to store. This frees the entries that the stored state no longer has."""
        now, lapse, first, last, older = self.now, self.lapse, self.first, self.last, self.older
        if not self.used:
            return now, now, self.generation, *BLANK
        if first == last:
            older = None
        elif len(older) > 2 * _FIELDS * (last - self._stored_first):
            # Waiting until half of them are dead keeps the cost of the copy amortised.
            del older[: self._at(self._stored_first, _EXPIRY)]
        spread = lapse - self.expiry(first)
        used, total, mended = self.used, self.total, self.mended
        return now, lapse, self.generation, used, spread, total, first, last, mended, older

    def expiry(self, entry: int) -> int:
        back = entry - self.last
        expiry: int = self.older[_FIELDS * back + _EXPIRY] if back else self.lapse
        return expiry

    def after(self, entry: int) -> int:
        """The usage of the entries after this one."""
        if entry == self.last:
            return 0
        if entry < self.first:
            return self.used
        usage: int = self.total - self.older[self._at(entry, _TOTAL)]
        return (usage - self._shift(entry) if entry <= self.mended else usage) % WRAP

    def find(self, reached: Callable[[int], bool], start: int) -> int:
        """The first entry from `start` on that is `reached`; `last` if no other is."""
        if start == self.last or reached(start):
            return start
        # It is nearly always close to one end. Steps that double from both find it there without
        # touching the middle, which a SQL backend would have to load.
        low, high, step = start, self.last, 1
        while high - low > 2 * step:
            if reached(low + step):
                high = low + step
            elif not reached(high - step):
                low = high - step
            else:
                low, high, step = low + step, high - step, 2 * step
        return bisect_left(range(high), True, low + 1, key=reached)

    def leaving(self, usage: int) -> int:
        """The first entry after which there is no more than `usage`."""
        return self.find(lambda entry: self.after(entry) <= usage, self.first)

    def drop_newest(self, cost: int) -> None:
        """Take `cost` off the newest entries."""
        if cost >= self.used:
            self.used = 0
            return
        last = self.leaving(cost)
        if last < self.last:
            if self.mended >= last:  # hand down the shifts of the entries that go
                for entry in self._covering(last - 1):
                    self.older[self._at(entry, _SHIFT)] = self._shift(entry) % WRAP
                self.mended = last - 1
            self.lapse = self.expiry(last)
            del self.older[self._at(last, _EXPIRY) :]
            self.last = last
        self.used -= cost
        self.total = (self.total - cost) % WRAP

    def reduce(self, entry: int, cost: int) -> None:
        """Take up to `cost` off one entry."""
        size = self.after(entry - 1) - self.after(entry)
        if entry < self.last:
            cost = min(cost, size)
            for earlier in self._covering(entry - 1):
                at = self._at(earlier, _SHIFT)
                self.older[at] = (self.older[at] + cost) % WRAP
            self.mended = max(self.mended, entry - 1)
            self.used -= cost
        elif cost < size:
            self.used, self.total = self.used - cost, (self.total - cost) % WRAP
        else:
            self.drop_newest(size)

    def _drop_expired(self) -> None:
        """The first entry has expired. In a log that is in steady use, it is often the only one."""
        now, first = self.now, self.first + 1
        if self.expiry(first) <= now:
            first = self.find(lambda entry: self.expiry(entry) > now, first + 1)
        self.used, self.first = self.after(first - 1), first

    def _at(self, entry: int, field: int) -> int:
        """Entries are addressed from the end, so that trimming the front moves none."""
        return _FIELDS * (entry - self.last) + field

    def _shift(self, entry: int) -> int:
        shift = 0
        while entry <= self.mended:
            shift += self.older[self._at(entry, _SHIFT)]
            entry += entry & -entry
        return shift

    def _covering(self, entry: int) -> list[int]:
        """The entries whose shifts apply, once each, to all from `first` to this one."""
        entries = []
        while entry >= self.first:
            entries.append(entry)
            entry -= entry & -entry
        return entries


def check_entries(state: State) -> None:
    """Raise a `ValueError` unless a state that was loaded has the older entries that it counts."""
    _, _, _, used, _, _, first, last, mended, older = state
    if used and not (1 <= first <= last and mended < last):
        raise ValueError("its entries are out of order")
    if _FIELDS * (last - first) > len(older or ()):
        raise ValueError("some of its entries are missing")


def pushed(older: "array[int] | None", expiry: int, total: int) -> "array[int]":
    """Add the newest entry to the older ones, to make way for a newer."""
    if older is None:
        return array("q", (expiry, total, 0))
    if not older or older[_EXPIRY - _FIELDS] != expiry:  # or a charge that was thrown away did it
        older.fromlist([expiry, total, 0])
    return older
