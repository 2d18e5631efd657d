"""Where counts are kept. A backend runs strategies, and names none."""

from importlib import import_module
from typing import TYPE_CHECKING

from distlimit_async.backends.memory import MemoryBackend

# A program loads only the driver that it uses. redis-py alone doubles the time of an import.
_MODULES = {
    "PostgresBackend": "sql.postgres.backend",
    "RedisBackend": "redis",
    "SQLiteBackend": "sql.sqlite.backend",
}

if TYPE_CHECKING:
    from distlimit_async.backends.redis import RedisBackend
    from distlimit_async.backends.sql.postgres.backend import PostgresBackend
    from distlimit_async.backends.sql.sqlite.backend import SQLiteBackend
else:

    def __getattr__(name):
        if name in _MODULES:
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["MemoryBackend", "PostgresBackend", "RedisBackend", "SQLiteBackend"]
