"""How much of a limit a key has used."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from distlimit_async._core.changes import Reading
from distlimit_async.strategies import LearnedRate, Strategy
from distlimit_async.strategies.special_amounts import Unlimited
from distlimit_async.units import ENDLESS

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class Usage:
    """What is stored for one key under one limit, whatever blocks and waiters there are.

    Attributes:
        used: The cost that counts now. It may be more than `capacity`.
        capacity: The limit's capacity; None if it is unlimited.
        remaining: `capacity` less `used`, but never negative; None if it is unlimited.
        resets_at: When `used` will be 0, in UTC. None if it is 0 already, except that a window
            that is aligned to the clock always gives its end. Always None for slots.
        blocked_until: When the key's block ends, in UTC; None if it has none.
        rate: What a `LearnedRate` has learned, in calls a second; None for any other limit.
    """

    used: int
    capacity: int | None
    remaining: int | None
    resets_at: datetime | None
    blocked_until: datetime | None
    rate: float | None = None

    def as_dict(self) -> dict[str, Any]:
        """The fields as plain values for JSON, with times in ISO 8601, and any `rate`."""
        return {
            "used": self.used,
            "capacity": self.capacity,
            "remaining": self.remaining,
            "resets_at": self.resets_at and self.resets_at.isoformat(),
            "blocked_until": self.blocked_until and self.blocked_until.isoformat(),
        } | ({} if self.rate is None else {"rate": self.rate})


def usage_from(reading: Reading, strategy: Strategy) -> Usage:
    used, at, lapse, rate = reading.used, reading.at, reading.lapse, None
    if isinstance(strategy, LearnedRate) and reading.rate:
        lapse, rate = strategy.idle_from(lapse), strategy.per_second(reading.rate)
    resets_at = lapse if lapse > at else strategy.next_boundary(at)
    if strategy.is_leased:  # Leases are renewed, so nobody knows when slots come free.
        resets_at = None
    times = as_datetime(resets_at), as_datetime(reading.blocked_until or None)
    if isinstance(strategy, Unlimited):
        return Usage(used, None, None, *times)
    return Usage(used, strategy.capacity, max(strategy.capacity - used, 0), *times, rate)


def as_datetime(instant: int | None) -> datetime | None:
    return (
        None if instant is None or instant == ENDLESS else _EPOCH + timedelta(microseconds=instant)
    )
