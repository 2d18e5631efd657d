"""Goes over all that a limiter has stored: its keys with their usage, and its overrides."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from distlimit_async._core.changes import Change, Fetch, Read, Reading, Stored
from distlimit_async._core.records import ALL_LIMITS, OVERRIDE, read_override
from distlimit_async._core.usage import Usage, as_datetime, usage_from
from distlimit_async._engine.cycles import Cycles
from distlimit_async._engine.in_force import InForce
from distlimit_async._engine.tier import Tier
from distlimit_async.backends.listing import Entry, Kind, Scope
from distlimit_async.calls import StoredKey

T = TypeVar("T")

_MOST_CHANGES = 128  # in one step, for which the store does nothing else


@dataclass(frozen=True, slots=True)
class Override:
    """A key's override, or with no key a scale.

    Attributes:
        key: Whose amounts they are; None for a scale.
        amounts: By limit name. Empty for a scale.
        factor: That of a scale; None for an override.
        expires_at: When it ends, in UTC; None if it holds for good.
        limits: Those that a scale names; None if it names none.
    """

    key: str | None
    amounts: Mapping[str, float]
    factor: float | None
    expires_at: datetime | None
    limits: tuple[str, ...] | None = None

    def as_dict(self) -> dict[str, Any]:
        """The fields as plain values for strict JSON, in which an unlimited amount is None."""
        return {
            "key": self.key,
            "amounts": {name: None if n == math.inf else n for name, n in self.amounts.items()},
            "factor": self.factor,
            "expires_at": self.expires_at and self.expires_at.isoformat(),
            "limits": self.limits and [*self.limits],
        }


def key_as_text(key: StoredKey) -> str:
    """A key that is stored by its hash is known only by that."""
    return key if isinstance(key, str) else f"sha256:{key.hex()}"


class Scan:
    """One pass. What it must remember of each key is on disk, so that its memory stays flat.

    Where there are calendar limits, it first goes over the keys to find those with cycles of their
    own, which it then reads in those.
    """

    def __init__(self, tier: Tier, in_force: InForce) -> None:
        self._tier, self._in_force, counts = tier, in_force, tier.gate.counts
        self._ours = {counts.kind_of(one) for one in counts.limits if not one.strategy.is_learned}
        self._cursor: object = None
        self._cycles = Cycles(tier)
        self._seeks_cycles, self._has_cycles = bool(self._cycles), False
        self._disk = sqlite3.connect("", check_same_thread=False)  # a temporary file, once large
        self._disk.execute("CREATE TABLE given (key BLOB PRIMARY KEY) WITHOUT ROWID")
        self._disk.execute("CREATE TABLE cycles (key BLOB, name, shape, PRIMARY KEY (key, name))")
        self.kinds: set[Kind] = set()  # of the counts that it has met
        self.tiers: dict[StoredKey, Tier] = {}  # of the last page's keys that have their own cycle
        self.progress: float | None = None  # an estimate from 0 to 1, if the store has one
        self.is_over = False

    def close(self) -> None:
        self._disk.close()

    async def next_page(self) -> list[tuple[StoredKey, dict[str, Usage]]]:
        """Some keys, perhaps none, each with its usage."""
        tier = self._tier
        if self._cursor is None:
            await self._in_force.refresh(tier)
        entries, self._cursor, progress = await tier.gate.counts.page(Scope(), self._cursor)
        if self._seeks_cycles:
            self._note_cycles(entries)
            self._seeks_cycles = self._cursor is not None
            return []
        self.is_over, self.progress, self.tiers = self._cursor is None, progress, {}
        self.kinds.update(map(self._cycles.usual, {each.kind for each in entries if each.kind}))
        # Other limits' counts cannot be read, and a learned rate has no usage to show for it.
        foreign = {each.key for each in entries if each.kind and each.kind not in self._ours}
        keys = [*{each.key: None for each in entries if each.record in ("", OVERRIDE)}]
        found = []
        for some in _batches(keys, max(_MOST_CHANGES // (1 + len(tier.policy.limits)), 1)):
            for key, is_overridden, usage in await self._read(tier, some):
                is_in_use = any(each.used or each.blocked_until for each in usage.values())
                if (is_in_use or is_overridden or key in foreign) and self._is_new(key):
                    if self._has_cycles and (own := self._tier_of(key, usage)):
                        ((_, _, usage),), self.tiers[key] = await self._read(own, [key]), own
                    found.append((key, usage))
        return found

    def _note_cycles(self, entries: Sequence[Entry]) -> None:
        kinds = {each.kind for each in entries}
        names = {kind: name for kind in kinds if (name := self._cycles.limit_of(kind))}
        rows = [
            (_as_bytes(each.key), ascii(names[each.kind]), each.kind.shape)
            for each in entries
            if each.kind and each.kind in names
        ]
        self._disk.executemany("REPLACE INTO cycles VALUES (?, ?, ?)", rows)
        self._has_cycles |= bool(rows)

    def _tier_of(self, key: StoredKey, usage: Mapping[str, Usage]) -> Tier | None:
        """That of the key's own cycles, where it has no usage in the usual ones."""
        query = "SELECT name, shape FROM cycles WHERE key = ?"
        stored = dict(self._disk.execute(query, [_as_bytes(key)]))
        shapes = {n: stored[ascii(n)] for n in usage if ascii(n) in stored and not usage[n].used}
        return self._in_force.tiers.with_limits(self._cycles.limits_in(shapes)) if shapes else None

    async def _read(
        self, own: Tier, keys: Sequence[StoredKey]
    ) -> list[tuple[StoredKey, bool, dict[str, Usage]]]:
        """Each key, whether it has an override, and its usage. Those that have are read twice."""
        width = len(own.policy.limits)
        usual = self._in_force.under(own, ("",) * width).tier
        changes: list[Change[Any]] = [Fetch(0, key, OVERRIDE) for key in keys]
        results = await usual.gate.counts.adjust(changes + _reads(keys, width))
        records: list[Stored] = results[: len(keys)]
        usages = dict(zip(keys, _usages(usual, results[len(keys) :]), strict=True))
        by_tier: dict[Tier, list[StoredKey]] = defaultdict(list)
        for key, (now, text) in zip(keys, records, strict=True):
            if text and any(each.until > now for each in read_override(text).values()):
                by_tier[self._in_force.under(own, (text,) * width).tier].append(key)
        for tier, its_keys in by_tier.items():
            readings = await tier.gate.counts.adjust(_reads(its_keys, width))
            usages.update(zip(its_keys, _usages(tier, readings), strict=True))
        overridden = {key for its_keys in by_tier.values() for key in its_keys}
        return [(key, key in overridden, usage) for key, usage in usages.items()]

    def _is_new(self, key: StoredKey) -> bool:
        added = self._disk.execute("INSERT OR IGNORE INTO given VALUES (?)", [_as_bytes(key)])
        return added.rowcount > 0


def _as_bytes(key: StoredKey) -> bytes:
    return b"#" + key if isinstance(key, bytes) else b" " + key.encode("utf-8", "surrogatepass")


async def overrides(tier: Tier, in_force: InForce) -> list[Override]:
    """The scales, and then the overrides by key."""
    counts, cursor, keys = tier.gate.counts, None, set[StoredKey]()
    while True:
        entries, cursor, _ = await counts.page(Scope(), cursor)
        keys.update(each.key for each in entries if each.record == OVERRIDE)
        if cursor is None:
            break
    found = await overrides_of(tier, sorted(keys, key=key_as_text))
    return await scales(tier, in_force) + found


async def overrides_of(tier: Tier, keys: Sequence[StoredKey]) -> list[Override]:
    """A key has one for each time at which some of its amounts end."""
    found = []
    for some in _batches(keys, _MOST_CHANGES):
        records = await tier.gate.counts.adjust([Fetch(0, key, OVERRIDE) for key in some])
        for key, (now, text) in zip(some, records, strict=True):
            by_end: dict[int, dict[str, float]] = defaultdict(dict)
            for name, (amount, until) in read_override(text).items():
                by_end[until][name] = amount
            found += [
                Override(key_as_text(key), amounts, None, as_datetime(until))
                for until, amounts in sorted(by_end.items())
                if until > now
            ]
    return found


async def scales(tier: Tier, in_force: InForce) -> list[Override]:
    await in_force.refresh(tier)
    names: dict[tuple[bool, float, int], list[str]] = defaultdict(list)
    for name, (factor, until) in sorted(tier.register.scales):
        names[name != ALL_LIMITS, factor, until].append(name)
    return [
        Override(None, {}, factor, as_datetime(until), tuple(limits) if is_named else None)
        for (is_named, factor, until), limits in names.items()
    ]


def _reads(keys: Sequence[StoredKey], width: int) -> list[Change[Any]]:
    return [Read(index, key) for key in keys for index in range(width)]


def _usages(tier: Tier, readings: Sequence[Reading]) -> Iterator[dict[str, Usage]]:
    strategies = tier.policy.strategies.items()
    for own in _batches(readings, len(strategies)):
        yield {
            name: usage_from(its, each) for (name, each), its in zip(strategies, own, strict=True)
        }


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
