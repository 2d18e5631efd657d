"""What the store has for a limiter, whatever its `shadow` and `on_outage` say."""

from collections.abc import AsyncIterator
from contextlib import suppress

from distlimit_async import AsyncLimiter, BackendUnavailable, Decision
from distlimit_async._engine.cycles import Cycles
from distlimit_async._engine.gate import Unanswered
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.listing import CommandRefused, Entry, Scope
from distlimit_async.calls import NO_WAIT, Call, Cost, Key, StoredKey, stored_key
from distlimit_async.decision import decision_from


async def peek(limiter: AsyncLimiter, key: Key, cost: Cost = 1) -> Decision:
    """Peek at the limits that the key names."""
    tier = limiter._tier
    if not isinstance(key, str):
        chosen = {name: each for name, each in limiter.limits.items() if name in key}
        tier = limiter._engine.tiers.with_limits(chosen)
    return await _peek(limiter, tier, tier.policy.call(key, cost, NO_WAIT))


async def peek_stored_key(limiter: AsyncLimiter, tier: Tier, key: StoredKey) -> Decision:
    """This also reaches a key that is known only by its hash."""
    width = len(limiter.limits)
    return await _peek(limiter, tier, Call((key,) * width, (1,) * width))


async def in_own_cycle(limiter: AsyncLimiter, key: Key) -> AsyncLimiter:
    """The tier of the calendar cycles in which the key is counted, or else the limiter."""
    shapes, cycles = {}, Cycles(limiter._tier)
    usage = await limiter.usage(key) if cycles else {}
    idle = {name for name in cycles.names if name in usage and not usage[name].used}
    with suppress(CommandRefused):  # The check for a mismatch says so.
        for name in idle:
            text = key if isinstance(key, str) else key[name]
            async for page in pages(limiter, Scope(stored_key(text))):
                for kind in (each.kind for each in page):
                    if kind and cycles.limit_of(kind) == name:
                        shapes[name] = kind.shape
    return limiter.with_limits(cycles.limits_in(shapes)) if shapes else limiter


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
