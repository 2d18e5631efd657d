"""One pass over a limiter's keys, which keeps the blocked and the fullest."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from distlimit_async import AsyncLimiter, Decision, Usage
from distlimit_async._engine.survey import Scan, key_as_text
from distlimit_async.backends.listing import Kind
from distlimit_async.calls import StoredKey
from distlimit_async.cli import stored
from distlimit_async.cli.output import usage


class Row(NamedTuple):
    """A key, in the order of showing: fullest first, and then by the longest wait."""

    rank: tuple[float, float, str]
    key: StoredKey
    limit: str  # the fullest
    decision: Decision


@dataclass
class Ranking:
    """What a pass has found so far."""

    progress: float | None = 0  # None if the store cannot tell
    blocked: list[Row] = field(default_factory=list)
    fullest: list[Row] = field(default_factory=list)
    blocked_count: int = 0
    active_count: int = 0  # of keys with usage and no block
    kinds: set[Kind] = field(default_factory=set)


async def rank(limiter: AsyncLimiter, most: int) -> AsyncIterator[Ranking]:
    """Yield the ranking as it grows, with up to `most` rows of each sort."""

    async def merged(rows: list[Row], keys: list[StoredKey]) -> list[Row]:
        tiers = (scan.tiers.get(key, limiter._tier) for key in keys)
        peeks = map(partial(stored.peek_stored_key, limiter), tiers, keys)
        decisions = await asyncio.gather(*peeks)
        return heapq.nsmallest(most, [*rows, *map(_row, keys, decisions)], key=attrgetter("rank"))

    with closing(Scan(limiter._tier, limiter._engine.in_force)) as scan:
        ranking = Ranking(kinds=scan.kinds)
        while not scan.is_over:
            blocked, shares = [], {}
            for key, by_limit in await scan.next_page():
                if any(each.blocked_until for each in by_limit.values()):
                    blocked.append(key)
                elif any(each.used for each in by_limit.values()):
                    shares[key] = _share(by_limit)
            fullest = heapq.nlargest(most, shares, key=shares.__getitem__)
            ranking.blocked = await merged(ranking.blocked, blocked)
            ranking.fullest = await merged(ranking.fullest, fullest)
            ranking.blocked_count += len(blocked)
            ranking.active_count += len(shares)
            ranking.progress = 1 if scan.is_over else scan.progress
            yield ranking


def _share(by_limit: Mapping[str, Usage]) -> float:
    """Of the fullest limit."""
    limited = (each for each in by_limit.values() if each.capacity is not None)
    return max((each.used / each.capacity if each.capacity else 1 for each in limited), default=0)


def _row(key: StoredKey, decision: Decision) -> Row:
    share, wait, limit = min((-usage(s), -s.retry_after, n) for n, s in decision.limits.items())
    return Row((share, wait, key_as_text(key)), key, limit, decision)
