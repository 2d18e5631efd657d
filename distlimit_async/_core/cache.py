"""A bounded cache that stays useful when its keys come round in turn."""

import random
from _thread import RLock
from collections.abc import Hashable
from typing import Generic, TypeVar

from distlimit_async._core.forks import restart_after_fork

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """When it is full, each new entry replaces one at random.

    To replace the least recently used would always miss, in a rotation that is one key too long.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, Value] = {}
        self._keys: list[Hashable] = []
        self.get = self._values.get
        self._start_afresh()
        restart_after_fork(self)

    def add(self, key: Hashable, value: Value) -> Value:
        """Return the key's value, which is another if a thread was quicker."""
        with self._lock:
            if key not in self._values:
                if len(self._keys) < self._size:
                    self._keys.append(key)
                else:
                    position = _dice.randrange(self._size)
                    self._values.pop(self._keys[position], None)
                    self._keys[position] = key
            return self._values.setdefault(key, value)

    def _start_afresh(self) -> None:
        self._lock = RLock()


_dice = random.Random()  # which leaves the user's seed alone
