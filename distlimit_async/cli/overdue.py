"""Finds the slots whose holders have stopped renewing them, but whose leases have not ended."""

from distlimit_async import AsyncLimiter, Decision, RedisBackend
from distlimit_async.backends.redis import inspection
from distlimit_async.calls import Key
from distlimit_async.cli.output import slots_in_use


async def overdue_slots(limiter: AsyncLimiter, key: Key, decision: Decision) -> dict[str, int]:
    """By limit, the slots with under half of their lease left. A live holder renews before that.

    A limit is left out if that cannot be told, as where the server will not give its time.
    """
    backend, overdue = limiter.backend, {}
    if not isinstance(backend, RedisBackend):
        return {}
    for limit in limiter._policy.limits:
        if limit.name in decision.limits and slots_in_use(limit.name, decision) is not None:
            text = key if isinstance(key, str) else key[limit.name]
            slots = await inspection.ending_within(backend, limit, text, limit.strategy.span // 2)
            if slots is not None:
                overdue[limit.name] = slots
    return overdue
