"""Spreads a crowd of waiters over several iterations of their event loop.

A loop runs all the tasks that are ready before it looks at its timers and sockets again. If tens
of thousands began to wait, or woke, in one iteration, everything else would stand still for it.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

_STEPS = 500  # of waiters, in one iteration

CallSoon = Callable[[Callable[[], None]], object]


class Budget:
    """One loop's. It lives only while that loop holds one of its callbacks."""

    def __init__(self, call_soon: CallSoon) -> None:
        self._call_soon = call_soon
        self._spent = 0
        self._deferred: deque[Callable[[], None]] = deque()

    @property
    def is_spent(self) -> bool:
        return self._spent >= _STEPS or bool(self._deferred)

    def spend(self) -> None:
        if not self._spent:
            self._call_soon(self._renew)
        self._spent += 1

    def defer(self, wake: Callable[[], None]) -> None:
        """Have `wake` called in a later iteration, after those that were deferred before it."""
        if not self._deferred:
            self._call_soon(self._wake_some)
        self._deferred.append(wake)

    def _renew(self) -> None:
        self._spent = 0

    def _wake_some(self) -> None:
        self._renew()
        if len(self._deferred) > _STEPS:
            with suppress(RuntimeError):  # trio is ending, so they have all been cancelled.
                self._call_soon(self._wake_some)
        for _ in range(min(len(self._deferred), _STEPS)):
            self._deferred.popleft()()


budgets: WeakValueDictionary[int, Budget] = WeakValueDictionary()  # by the id of the loop
