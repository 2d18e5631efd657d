"""Takes a store's wake-ups to this process's waiters."""

from collections import deque
from collections.abc import Callable, Sequence

_MOST_REMEMBERED = 256  # wake-ups, those for other processes included


class Claimants(dict[int, Callable[[], None]]):
    """How to wake each waiter, by its claim. Nothing here takes a lock or does I/O.

    A waiter may learn of its claim only from its refusal, which a wake-up can overtake. So the
    latest wake-ups are remembered. `watch` and `wake` each write before they read, so that on two
    threads at least one sees the other.
    """

    def __init__(self) -> None:
        self._woken: deque[int] = deque(maxlen=_MOST_REMEMBERED)

    def watch(self, claim: int, wake: Callable[[], None]) -> None:
        self[claim] = wake
        if claim in self._woken:
            wake()

    def wake(self, claims: Sequence[int]) -> None:
        self._woken.extend(claims)
        for claim in claims:
            if wake := self.get(claim):
                wake()

    def wake_all(self) -> None:
        """Call this when wake-ups may have been missed."""
        for wake in [*self.values()]:
            wake()
