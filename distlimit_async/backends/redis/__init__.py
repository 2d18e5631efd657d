"""Counts kept in Redis or Valkey."""

from distlimit_async.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
