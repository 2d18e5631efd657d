"""Where counts are kept. A backend runs strategies, and names none."""

from distlimit_async.backends.memory import MemoryBackend
from distlimit_async.backends.redis import RedisBackend

__all__ = ["MemoryBackend", "RedisBackend"]
