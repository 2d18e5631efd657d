"""The limits that a simulated server hides. Each is called with the time, and admits or refuses."""

import math
import random
from collections import deque


class Bucket:
    """It holds a second's worth."""

    settles_in = 60  # seconds, after which the measurement begins

    def __init__(self, rate):
        self.rate, self._level, self._at = rate, rate, 0.0

    def rate_at(self, now):
        return self.rate

    def __call__(self, now):
        rate = self.rate_at(now)
        self._level, self._at = min(self._level + (now - self._at) * rate, rate), now
        fits = self._level >= 1
        self._level -= fits
        return fits


class Changing(Bucket):
    """It halves after 5 minutes, and doubles after 10."""

    def rate_at(self, now):
        return self.rate / 2 if 300 <= now < 600 else self.rate


class Flaky(Bucket):
    """There is no limit, but 1% of the replies are errors. Its `rate` is the caller's maximum."""

    def __init__(self, rate):
        self.rate, self._dice = rate, random.Random(rate)

    def __call__(self, now):
        return self._dice.random() >= 0.01


class SecondWindow(Bucket):
    period, _window, _used = 1, None, 0

    def __call__(self, now):
        if (window := math.floor((now + 0.37 * self.period) / self.period)) != self._window:
            self._window, self._used = window, 0
        fits = self._used < self.rate * self.period
        self._used += fits
        return fits


class MinuteWindow(SecondWindow):
    period, settles_in = 60, 300


class SlidingMinute(Bucket):
    settles_in = 300

    def __init__(self, rate):
        self.rate, self._log = rate, deque()

    def __call__(self, now):
        while self._log and self._log[0] <= now - 60:
            self._log.popleft()
        if fits := len(self._log) < self.rate * 60:
            self._log.append(now)
        return fits


KINDS = {
    "A token bucket": Bucket,
    "A one-second window": SecondWindow,
    "A one-minute window": MinuteWindow,
    "A sliding minute": SlidingMinute,
    "A bucket that halves and doubles": Changing,
    "None, but 1% of replies fail": Flaky,
}
