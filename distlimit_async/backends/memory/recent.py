"""Remembers which rows were lately seen, in four bytes for each."""

from array import array
from collections.abc import Hashable

from distlimit_async.backends.memory.table import Table

_STAMPS = 2**32


class Recent:
    """A set of fixed size. A row leaves it in the second `age`, or when another takes its cell."""

    def __init__(self, size: int) -> None:
        self._cells = array("I", [0]) * size
        self._epoch = 0

    def add(self, table: Table, key: Hashable) -> None:
        fingerprint, cell = self._locate(table, key)
        self._cells[cell] = (fingerprint + self._epoch) % _STAMPS

    def has(self, table: Table, key: Hashable) -> bool:
        fingerprint, cell = self._locate(table, key)
        return (fingerprint + self._epoch - self._cells[cell]) % _STAMPS <= 1

    def age(self) -> None:
        self._epoch += 1

    def _locate(self, table: Table, key: Hashable) -> tuple[int, int]:
        return divmod(hash((table.rows, key)), len(self._cells))
