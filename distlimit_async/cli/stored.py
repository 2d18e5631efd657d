"""What the store has for a limiter, whatever its `shadow` and `on_outage` say."""

from collections.abc import AsyncIterator

from distlimit_async import AsyncLimiter, BackendUnavailable, Decision
from distlimit_async._engine.gate import Unanswered
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.listing import Entry, Scope
from distlimit_async.calls import NO_WAIT, Call, Cost, Key, StoredKey
from distlimit_async.decision import decision_from


async def peek(limiter: AsyncLimiter, key: Key, cost: Cost = 1) -> Decision:
    """Peek at the limits that the key names."""
    tier = limiter._tier
    if not isinstance(key, str):
        chosen = {name: each for name, each in limiter.limits.items() if name in key}
        tier = limiter._engine.tiers.with_limits(chosen)
    return await _peek(limiter, tier, tier.policy.call(key, cost, NO_WAIT))


async def peek_stored_key(limiter: AsyncLimiter, key: StoredKey) -> Decision:
    """This also reaches a key that is known only by its hash."""
    width = len(limiter.limits)
    return await _peek(limiter, limiter._tier, Call((key,) * width, (1,) * width))


async def pages(limiter: AsyncLimiter, scope: Scope) -> AsyncIterator[list[Entry]]:
    counts, cursor = limiter._tier.gate.counts, None
    while True:
        entries, cursor, _ = await counts.page(scope, cursor)
        yield entries
        if cursor is None:
            return


async def _peek(limiter: AsyncLimiter, tier: Tier, call: Call) -> Decision:
    answer = await limiter._engine.in_force.ask(tier, call, write=False)
    if isinstance(answer, Unanswered):
        raise answer.outage
    if answer.degraded:
        raise BackendUnavailable(f"{limiter.backend!r} is unavailable")
    return decision_from(answer, call.key)
