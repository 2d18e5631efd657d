"""A weak set that one thread may walk while another adds to it, which `weakref`'s forbids."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakSet(Generic[T]):
    def __init__(self) -> None:
        self._members: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def discard(self, member: T) -> None:
        self._members.discard(weakref.ref(member))

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._members.copy() if (member := ref()) is not None)
