"""Who holds a key's slots, and which of them have stopped being renewed."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from distlimit_async import AsyncLimiter, Decision, RedisBackend
from distlimit_async._core.changes import Fetch
from distlimit_async._core.records import HOLDER
from distlimit_async._core.usage import as_datetime
from distlimit_async.backends.listing import CommandRefused, Scope
from distlimit_async.backends.redis import inspection
from distlimit_async.backends.roster import Holder
from distlimit_async.calls import Key, stored_key
from distlimit_async.cli import stored
from distlimit_async.cli.output import instant, shown, slots_in_use


class SlotsInUse(NamedTuple):
    """Under one limit."""

    holders: list[Holder]
    # Those with under half of their lease left, which a live holder renews before. None if that
    # cannot be told, as where the server will not give its time.
    overdue: int | None

    def fields(self) -> dict[str, Any]:
        holders = [
            {"host": host, "pid": pid, "slots": slots, "since": when and when.isoformat()}
            for _, slots, host, pid, since in self.holders
            for when in [as_datetime(since)]
        ]
        return {"holders": holders} | ({} if self.overdue is None else {"overdue": self.overdue})

    def lines(self) -> Iterator[str]:
        for _, slots, host, pid, since in self.holders:
            when = instant(as_datetime(since))
            yield f"{slots:,} held by process {pid} on {shown(host)}, since {when}"
        if self.overdue:
            yield f"{self.overdue:,} in use but not renewed; the holder may be dead"


async def slots_of(limiter: AsyncLimiter, key: Key, decision: Decision) -> dict[str, SlotsInUse]:
    """By the name of each limit of slots."""
    backend, found = limiter.backend, {}
    for limit in limiter._tier.gate.counts.limits:
        if limit.name in decision.limits and limit.strategy.is_leased:
            text, overdue = key if isinstance(key, str) else key[limit.name], None
            in_use = slots_in_use(limit.name, decision)
            if isinstance(backend, RedisBackend) and in_use is not None:
                limit = limit._replace(strategy=decision.limits[limit.name].strategy)
                span = limit.strategy.span // 2
                overdue = await inspection.ending_within(backend, limit, text, span)
            holders = [] if in_use == 0 else await _holders(limiter, text)
            found[limit.name] = SlotsInUse([h for h in holders if h.limit == limit.name], overdue)
    return found


async def _holders(limiter: AsyncLimiter, key: str) -> list[Holder]:
    """The oldest first."""
    text, names, holders = stored_key(key), set[str](), []
    with suppress(CommandRefused):  # The check of the options has said so already.
        async for page in stored.pages(limiter, Scope(text)):
            names.update(each.record for each in page if each.record.startswith(HOLDER))
    fetches = [Fetch(0, text, name) for name in names]
    for _, record in await limiter._tier.gate.counts.adjust(fetches) if fetches else ():
        with suppress(ValueError, TypeError):  # It has just been released, or is damaged.
            holders.append(Holder(*json.loads(record)))
    return sorted(holders, key=lambda each: each.since)
