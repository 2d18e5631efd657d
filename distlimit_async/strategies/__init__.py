"""The algorithms. Each is a Python module and a Lua file of the same name, with no I/O or clock."""

from distlimit_async.strategies.base import State, Strategy
from distlimit_async.strategies.calendar_window import CalendarWindow
from distlimit_async.strategies.concurrency import Concurrency
from distlimit_async.strategies.fixed_window import FixedWindow
from distlimit_async.strategies.leaky_bucket import LeakyBucket
from distlimit_async.strategies.learned_rate import LearnedRate
from distlimit_async.strategies.sliding_window_counter import SlidingWindowCounter
from distlimit_async.strategies.sliding_window_log import SlidingWindowLog
from distlimit_async.strategies.token_bucket import TokenBucket

__all__ = [
    "CalendarWindow",
    "Concurrency",
    "FixedWindow",
    "LeakyBucket",
    "LearnedRate",
    "SlidingWindowCounter",
    "SlidingWindowLog",
    "State",
    "Strategy",
    "TokenBucket",
]
