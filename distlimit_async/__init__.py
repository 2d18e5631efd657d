"""Exact, fast rate limiting, in process or on Redis, SQLite or PostgreSQL."""

from typing import TYPE_CHECKING

from distlimit_async import backends
from distlimit_async._api.adaptive import AdaptiveCost
from distlimit_async._api.blocking import Limiter
from distlimit_async._api.limiter import AsyncLimiter
from distlimit_async._core.usage import Usage
from distlimit_async._engine.blocking import BlockingPermit
from distlimit_async._engine.choices import AnyOf
from distlimit_async._engine.gate import LocalFallback
from distlimit_async._engine.permit import Permit
from distlimit_async._engine.survey import Override
from distlimit_async.backends import MemoryBackend
from distlimit_async.backends.urls import backend_from_url
from distlimit_async.decision import Decision, LimitStatus
from distlimit_async.errors import (
    BackendMisconfigured,
    BackendUnavailable,
    CostTooLarge,
    Deadlock,
    LimiterError,
    RateLimitExceeded,
)
from distlimit_async.strategies import (
    CalendarWindow,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    LearnedRate,
    SlidingWindowCounter,
    SlidingWindowLog,
    Strategy,
    TokenBucket,
)

if TYPE_CHECKING:
    from distlimit_async.backends import PostgresBackend, RedisBackend, SQLiteBackend
else:

    def __getattr__(name):
        if name in backends.__all__:  # which are loaded when first needed
            return getattr(backends, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "AdaptiveCost",
    "AnyOf",
    "AsyncLimiter",
    "BackendMisconfigured",
    "BackendUnavailable",
    "BlockingPermit",
    "CalendarWindow",
    "Concurrency",
    "CostTooLarge",
    "Deadlock",
    "Decision",
    "FixedWindow",
    "LeakyBucket",
    "LearnedRate",
    "LimitStatus",
    "Limiter",
    "LimiterError",
    "LocalFallback",
    "MemoryBackend",
    "Override",
    "Permit",
    "PostgresBackend",
    "RateLimitExceeded",
    "RedisBackend",
    "SQLiteBackend",
    "SlidingWindowCounter",
    "SlidingWindowLog",
    "Strategy",
    "TokenBucket",
    "Usage",
    "backend_from_url",
]
