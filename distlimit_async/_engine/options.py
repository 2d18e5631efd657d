"""A limiter's options, once they have been checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from distlimit_async._core.policy import StrategyFactory
from distlimit_async._engine.gate import OnOutage
from distlimit_async._engine.thresholds import Shares
from distlimit_async.backends.base import Backend
from distlimit_async.events import Observer


@dataclass(frozen=True)
class Options:
    """All of the constructor's arguments but the limits."""

    name: str
    backend: Backend
    strategy: StrategyFactory
    max_wait: int  # in microseconds
    max_waiters: int | None
    on_outage: OnOutage
    shadow: bool
    observers: Sequence[Observer]
    warn_at: Shares
