"""A deadline on silence, which a blocked event loop does not bring closer."""

import asyncio
from collections.abc import Callable

_LOOKS = 8  # in each timeout


class Watchdog:
    """Calls `bark` once `timeout` has passed since `feed`, not counting time that it overslept."""

    def __init__(self, timeout: float, bark: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout, self._bark = timeout, bark
        self._fed = self._loop.time()
        self._sleep(self._fed)

    def feed(self) -> None:
        self._fed = self._loop.time()

    def stop(self) -> None:
        self._timer.cancel()

    def _sleep(self, now: float) -> None:
        due = min(now + self._timeout / _LOOKS, self._fed + self._timeout)
        self._timer: asyncio.TimerHandle = self._loop.call_at(due, self._look, due)

    def _look(self, due: float) -> None:
        now = self._loop.time()
        self._fed += max(0, now - max(due, self._fed))
        if now + 0.001 >= self._fed + self._timeout and now - due < self._timeout / _LOOKS:
            self._bark()
        else:
            self._sleep(now)
