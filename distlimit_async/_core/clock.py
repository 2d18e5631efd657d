"""Where time comes from: the system, a function of the user's, or a test."""

import heapq
import itertools
import time
from _thread import RLock
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import BuiltinFunctionType

from distlimit_async.units import SECOND, Duration, microseconds

_LAST_INSTANT = 5_000_000_000 * SECOND  # in 2128: with a century of debt, still below 2**53

# Seconds on a scale that never steps back, and that freezegun does not stop as it does `time`'s.
monotonic: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)


def is_time_frozen() -> bool:
    """Whether a test has replaced the clock that event loops go by, as freezegun does."""
    return not isinstance(time.monotonic, BuiltinFunctionType)


class Clock:
    """Real time."""

    is_real = True  # It moves by itself, and never in a leap.
    horizon = SECOND // 10  # how far ahead a waiter may be booked, if the backend is near

    def now(self) -> int:
        """Microseconds since the epoch."""
        return time.time_ns() // 1000

    def steady(self) -> int:
        """Microseconds on a scale that never steps back, for timing waits."""
        return int(monotonic() * SECOND)


class _UsersClock(Clock):
    """Real time, with the date read from a function that gives epoch seconds."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read

    def now(self) -> int:
        return round(self._read() * SECOND)


class ManualClock(Clock):
    """A clock for tests, which moves only when told to and then wakes the waiters that are due.

    Give it to any backend as `clock=`. Calling it returns its time in epoch seconds.

    Args:
        epoch_seconds: The time at which it starts.

    Example:
        clock = ManualClock()
        limiter = Limiter("1/minute", MemoryBackend(clock=clock), name="test")
        assert limiter.try_acquire() and not limiter.try_acquire()
        clock.advance(60)
        assert limiter.try_acquire()
    """

    is_real = False
    horizon = 0

    def __init__(self, epoch_seconds: float = 1_800_000_000) -> None:
        self._now = self._checked(microseconds("epoch_seconds", epoch_seconds), epoch_seconds)
        self._elapsed = 0
        self._alarms: list[tuple[int, int]] = []  # a heap of (due, serial)
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._serials = itertools.count()
        self._lock = RLock()

    def __call__(self) -> float:
        return self._now / SECOND

    def __repr__(self) -> str:
        return f"ManualClock({self()})"

    def advance(self, seconds: Duration) -> None:
        """Move the clock on, or back if `seconds` is negative."""
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        back = isinstance(seconds, int | float) and seconds < 0
        step = -microseconds("seconds", -seconds) if back else microseconds("seconds", seconds)
        due = []
        with self._lock:
            self._now = self._checked(self._now + step, seconds)
            self._elapsed += max(step, 0)
            while True:
                if not self._alarms or self._alarms[0][0] > self._elapsed:
                    break
                due.append(self._callbacks.pop(heapq.heappop(self._alarms)[1], None))
        for wake in filter(None, due):
            wake()

    def now(self) -> int:
        return self._now

    def steady(self) -> int:
        return self._elapsed

    @contextmanager
    def alarm(self, at: int, wake: Callable[[], None]) -> Iterator[None]:
        """Call `wake` if `steady` reaches `at` while the `with` statement runs."""
        serial = next(self._serials)
        with self._lock:
            passed = at <= self._elapsed
            if not passed:
                heapq.heappush(self._alarms, (at, serial))
                self._callbacks[serial] = wake
        if passed:
            wake()
        try:
            yield
        finally:
            self._callbacks.pop(serial, None)

    @staticmethod
    def _checked(now: int, asked: object) -> int:
        if not 0 <= now <= _LAST_INSTANT:
            raise ValueError(
                f"the clock must stay within 0 to {_LAST_INSTANT // SECOND:,} epoch seconds, "
                f"and {asked!r} would take it outside"
            )
        return now


def as_clock(clock: ManualClock | Callable[[], float] | None) -> Clock:
    """Read a backend's `clock` argument."""
    if clock is None:
        return Clock()
    if isinstance(clock, Clock):
        return clock
    if not callable(clock):
        raise TypeError(f"clock must be a ManualClock or a function like time.time, not {clock!r}")
    if not isinstance(now := clock(), int | float) or not 0 <= now * SECOND <= _LAST_INSTANT:
        raise ValueError(f"clock must give seconds since the epoch, like time.time, not {now!r}")
    return _UsersClock(clock)
