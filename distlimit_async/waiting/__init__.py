"""Fair waiting. The rules are at the top of room.py."""

from distlimit_async.waiting.room import Room
from distlimit_async.waiting.waiter import Waiter

__all__ = ["Room", "Waiter"]
