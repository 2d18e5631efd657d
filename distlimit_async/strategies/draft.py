"""Edits to a log's older entries, which are held back until the new state is stored.

A strategy returns a new state and leaves the old one valid, since the new one may be thrown away.
To copy a log's entries for that would take time in step with its length.
"""

from collections.abc import Iterable
from typing import Protocol

from distlimit_async.strategies.base import State


class Entries(Protocol):
    """What a ledger does with its array: index it from the end, append, and trim either end."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> int: ...
    def __setitem__(self, index: int, value: int, /) -> None: ...
    def __delitem__(self, part: slice, /) -> None: ...
    def fromlist(self, values: list[int], /) -> None: ...


class Draft:
    """Entries that read as if they had been edited. Positions are those of the stored ones."""

    __slots__ = ("_edits", "_end", "_is_applied", "_kept", "_start", "stored")

    def __init__(self, stored: Entries) -> None:
        self.stored = stored
        self._start = 0
        self._end = self._kept = len(stored)  # All from `_kept` on are in `_edits`.
        self._edits: dict[int, int] = {}
        self._is_applied = False

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, index: int) -> int:
        position = self._end + index
        value = self._edits.get(position)
        return self.stored[position - len(self.stored)] if value is None else value

    def __setitem__(self, index: int, value: int) -> None:
        self._edits[self._end + index] = value

    def __delitem__(self, part: slice) -> None:
        if part.start is None:
            self._start = self._end + part.stop
        else:
            self._end += part.start
            self._kept = min(self._kept, self._end)

    def fromlist(self, values: Iterable[int]) -> None:
        for value in values:
            self._edits[self._end] = value
            self._end += 1

    def apply(self) -> None:
        """Make the edits. If this is interrupted, to call it again finishes them."""
        if self._is_applied:
            return
        stored, kept = self.stored, self._kept
        if excess := len(stored) - kept:
            del stored[-excess:]
        for position, value in self._edits.items():
            if position < kept:
                stored[position - kept] = value
        if self._end > kept:
            stored.fromlist([self._edits[position] for position in range(kept, self._end)])
        self._is_applied = True
        if self._start:  # This only frees memory, and it moves the positions, so it comes last.
            del stored[: self._start - self._end]


def for_storing(state: State) -> State:
    """Make the edits of any draft in this state, after which the states before it are not valid."""
    draft = state[-1]
    if type(draft) is not Draft:
        return state
    draft.apply()
    return (*state[:-1], draft.stored)
