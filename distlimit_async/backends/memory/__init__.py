"""Counts kept in this process."""

from distlimit_async.backends.memory.backend import MemoryBackend

__all__ = ["MemoryBackend"]
