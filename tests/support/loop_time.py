"""Control of the event loop's time, by which the network's timeouts and pauses run."""

import time


class LoopTime:
    """Stands in for `loop.time`. It keeps real time until it is told otherwise."""

    def __init__(self):
        self._speed, self._offset = 1, 0

    def __call__(self):
        return time.monotonic() * self._speed + self._offset

    def leap(self, seconds):
        """To the loop, it is as if it had been blocked for so long."""
        self._offset += seconds

    def slow_down(self, times):
        now = self()
        self._speed /= times
        self._offset += now - self()
