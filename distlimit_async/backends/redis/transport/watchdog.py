"""A deadline on silence, which a stalled event loop does not bring closer."""

import asyncio
from collections.abc import Callable

_CHECKS = 4  # in each timeout
ITERATIONS_TO_READ, ITERATIONS_TO_CONNECT = 3, 64  # of the event loop, with room to spare


class Watchdog:
    """Calls `on_timeout` once `timeout` passes with no `restart`, and the loop has caught up.

    It checks several times on the way, so a stall, however long, uses up only one check. Then it
    lets the loop iterate a few more times: no time at all if it is idle, and enough if it is busy.
    """

    def __init__(self, timeout: float, on_timeout: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout, self._on_timeout = timeout, on_timeout
        self._started_at: float | None = None
        self._checks = self._iterations = 0  # that are left
        self._timer: asyncio.Handle | None = None

    def start(self, iterations: int) -> None:
        """Start the deadline, unless it is running."""
        if self._started_at is None:
            self.restart(iterations)
            if self._timer is None:
                self._check()

    def restart(self, iterations: int = ITERATIONS_TO_READ) -> None:
        self._started_at = self._loop.time()
        self._checks, self._iterations = _CHECKS - 1, iterations

    def postpone(self) -> None:
        """Give a step of a login its own deadline, if there still is one."""
        if self._started_at is not None:
            self.restart(ITERATIONS_TO_CONNECT)

    def clear(self) -> None:
        """Drop the deadline. The timer is left to run out, as it may soon be needed again."""
        self._started_at = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._started_at = self._timer = None

    def _check(self) -> None:
        self._timer = None
        if self._started_at is None:
            return
        if self._checks:
            self._checks -= 1
            self._timer = self._loop.call_later(self._timeout / _CHECKS, self._check)
        elif self._loop.time() < self._started_at + self._timeout:
            self._timer = self._loop.call_at(self._started_at + self._timeout, self._check)
        elif self._iterations:
            self._iterations -= 1
            self._timer = self._loop.call_soon(self._check)
        else:
            self._on_timeout()
