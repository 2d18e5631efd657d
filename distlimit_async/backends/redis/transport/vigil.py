"""Decides whether to stay awake for a reply.

Where a processor halts as soon as it is idle, as in a virtual machine, to sleep and be woken takes
longer than a Redis on the same machine takes to answer, and no less CPU time.
"""

from distlimit_async._core.clock import monotonic

_LONGEST = 0.0001  # seconds
_MOST_SKIPPED = 1023


class Vigil:
    """After each vigil in vain it skips twice as many, so a distant server costs next to none."""

    def __init__(self) -> None:
        self._to_skip = self._last_skipped = 0

    def begin(self) -> float:
        """Until when to stay awake for a reply; 0 for not at all."""
        if self._to_skip:
            self._to_skip -= 1
            return 0
        return monotonic() + _LONGEST

    def paid_off(self) -> None:
        self._last_skipped = 0

    def was_in_vain(self) -> None:
        self._to_skip = self._last_skipped = min(2 * self._last_skipped + 1, _MOST_SKIPPED)
