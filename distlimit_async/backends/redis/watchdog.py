"""A deadline on silence, which a blocked event loop does not bring closer."""

import asyncio
from collections.abc import Callable

_LOOKS = 8  # in each timeout


class Watchdog:
    """Calls `bark` once `timeout` passes with no `feed`, not counting time that it overslept."""

    def __init__(self, timeout: float, bark: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout, self._bark = timeout, bark
        self._fed: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def arm(self) -> None:
        """Start the deadline, unless it is running."""
        if self._fed is None:
            self._fed = now = self._loop.time()
            if self._timer is None:
                self._sleep(now, now)

    def feed(self) -> None:
        self._fed = self._loop.time()

    def rest(self) -> None:
        """Drop the deadline. The timer is left to run out, as it may soon be needed again."""
        self._fed = None

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._fed = self._timer = None

    def _sleep(self, now: float, fed: float) -> None:
        due = min(now + self._timeout / _LOOKS, fed + self._timeout)
        self._timer = self._loop.call_at(due, self._look, due)

    def _look(self, due: float) -> None:
        self._timer = None
        if self._fed is None:
            return
        now = self._loop.time()
        self._fed += max(0, now - max(due, self._fed))
        if now + 0.001 >= self._fed + self._timeout and now - due < self._timeout / _LOOKS:
            self._bark()
        else:
            self._sleep(now, self._fed)
