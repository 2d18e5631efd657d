"""Changes a limiter's records: its keys' overrides, and its scales.

Each edit is stored in place of the text that it was made from, and is made again if another
process was quicker. So edits of different limits never undo each other.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from distlimit_async._core.changes import Fetch, Put, Reset
from distlimit_async._core.policy import Amounts, Policy, checked_amount
from distlimit_async._core.records import (
    ALL_LIMITS,
    LIMITER,
    OF_THE_LIMITER,
    OVERRIDE,
    Amount,
    Factor,
    LimiterRecord,
    Outdated,
    checked_factor,
    override_text,
    read_limiter,
    read_override,
)
from distlimit_async._core.usage import as_datetime
from distlimit_async._engine.engine import Engine
from distlimit_async._engine.tier import Tier
from distlimit_async._engine.tiers import in_shadow
from distlimit_async.calls import Key, StoredKey, stored_key
from distlimit_async.errors import BackendMisconfigured
from distlimit_async.events import KeyForgotten, OverrideRemoved, OverrideSet, Scaled
from distlimit_async.units import CENTURY, ENDLESS, FOREVER, MAX_AMOUNT, Duration, microseconds

# Given a record's text and the store's time, it gives the new text and how long that lasts.
Edit = Callable[[str, int], tuple[str, int]]


async def override(tier: Tier, key: Key, amounts: Amounts, seconds: Duration | None) -> None:
    policy, lasts = tier.policy, _duration(seconds, "remove_override")
    keys = {policy.limits[index].name: text for index, text in policy.named_keys(key).items()}
    by_name = _checked_amounts(policy, key, keys.keys(), amounts)
    until = _end(await _time_of(tier), lasts)
    by_key: dict[StoredKey, dict[str, Amount | None]] = defaultdict(dict)
    for name, amount in by_name.items():
        by_key[keys[name]][name] = Amount(amount, until)
    for text, entries in by_key.items():
        await _edit(tier, text, OVERRIDE, partial(_with_amounts, entries))
    try:
        await _announce(tier)
    finally:
        tier.reporter.publish(OverrideSet(tier.reporter.name, key, by_name, as_datetime(until)))


async def remove_override(tier: Tier, key: Key) -> None:
    names: dict[StoredKey, list[str]] = defaultdict(list)
    for index, text in tier.policy.named_keys(key).items():
        names[text].append(tier.policy.limits[index].name)
    edits: dict[StoredKey, Edit] = {
        text: _deleted if isinstance(key, str) else partial(_with_amounts, dict.fromkeys(limits))
        for text, limits in names.items()
    }
    if any([await _edit(tier, text, OVERRIDE, edit) for text, edit in edits.items()]):
        try:
            await _announce(tier)
        finally:
            tier.reporter.publish(OverrideRemoved(tier.reporter.name, key))


async def scale(
    tier: Tier, factor: float, limits: Iterable[str] | None, seconds: Duration | None
) -> None:
    factor, lasts = checked_factor(factor), _duration(seconds, "scale(1)")
    names = None if limits is None else _checked_names(tier.policy, limits)
    until = _end(await _time_of(tier), lasts)

    def rescaled(record: LimiterRecord) -> LimiterRecord:
        scales = dict(record.scales) if names else {}
        for name in names or [ALL_LIMITS]:
            scales.pop(name, None)
            if factor != 1:
                scales[name] = Factor(factor, until)
            elif general := scales.get(ALL_LIMITS):  # which no longer holds for this limit
                scales[name] = Factor(factor, general.until)
        return replace(record, scales=scales)

    await _edit(tier, LIMITER, OF_THE_LIMITER, partial(_next_version, tier, rescaled))
    ends = None if factor == 1 else as_datetime(until)
    tier.reporter.publish(Scaled(tier.reporter.name, factor, names, ends))


async def forget(engine: Engine, tier: Tier, key: str) -> None:
    if not isinstance(key, str):
        hint = f"; for an id, write str({key})" if type(key) is int else ""
        raise TypeError(
            f"forget erases one key under every limit, so needs a str, not {key!r}{hint}"
        )
    text, policy, gate = stored_key(key), tier.policy, tier.gate
    if await _edit(tier, text, OVERRIDE, _deleted):
        await _announce(tier)
    resets = [Reset(index, text) for index in range(len(policy.limits))]
    await gate.administer([*resets, *policy.unblocks(key)])  # These wake its waiters.
    places = [gate.counts, gate.fallback]
    if not engine.tiers.is_parted:
        places.append(engine.prepare(gate.backend, in_shadow(policy.limits)))
    for counts in filter(None, places):
        await counts.erase(text)
    tier.reporter.publish(KeyForgotten(tier.reporter.name, key))


def _duration(seconds: Duration | None, ending: str) -> int:
    if not (lasts := FOREVER if seconds is None else microseconds("seconds", seconds)):
        raise ValueError(
            f"seconds must be more than 0, or None for good, not {seconds!r}; to end one, "
            f"use {ending}"
        )
    return lasts


def _end(now: int, lasts: int) -> int:
    return ENDLESS if lasts > CENTURY else now + lasts


def _checked_amounts(
    policy: Policy, key: Key, names: Iterable[str], amounts: Amounts
) -> dict[str, float]:
    """`names` are those of the limits that the key names."""
    first, *others = names = [*names]
    if not isinstance(amounts, Mapping) and not others:
        amounts = {first: amounts}
    policy.with_amounts(amounts)
    assert isinstance(amounts, Mapping)  # or that has raised
    if not amounts:
        raise ValueError(f"amounts must name a limit, like {{{first!r}: 100}}, not {amounts!r}")
    for name in amounts.keys() - names:
        raise ValueError(f"the amounts name {name!r}, but the key {key!r} does not")
    checked = {name: checked_amount(name, amount) for name, amount in amounts.items()}
    return {name: math.inf if amount is None else amount for name, amount in checked.items()}


def _checked_names(policy: Policy, limits: object) -> tuple[str, ...]:
    if not isinstance(limits, Iterable):
        raise TypeError(f"limits must be a list of the limits' names, or None, not {limits!r}")
    names = [limits] if isinstance(limits, str) else [*limits]
    if not names:
        raise ValueError(f"limits must name a limit, or be None for all, not {limits!r}")
    for name in names:
        if not isinstance(name, str) or name not in policy.strategies:
            raise policy.unknown(name, "scale")
    return tuple(dict.fromkeys(names))


async def _time_of(tier: Tier) -> int:
    """The store's, which comes with any record, even one that nobody has."""
    ((now, _),) = await tier.gate.counts.adjust([Fetch(0, LIMITER, OVERRIDE)])
    tier.register.set_time(now)
    return now


async def _edit(tier: Tier, key: StoredKey, name: str, edit: Edit) -> bool:
    """Return whether there was anything to change."""
    register, counts = tier.register, tier.gate.counts
    old = register.text if key == LIMITER else register.overrides.get(key, "")
    now, is_confirmed = register.now(), False
    while True:
        asked_at = tier.gate.backend.clock.steady()
        try:
            (new, lasts), expected = edit(old, now), old
        except BackendMisconfigured:  # It is damaged, so nothing in it can be kept.
            (new, lasts), expected = edit("", now), None
        if new == old and is_confirmed:
            return False
        put = Put(0, key, name, new, lasts, expected if old.isascii() else None)
        ((now, stored),) = await counts.adjust([put])
        if stored == new:
            record, overrides = (new, {}) if key == LIMITER else (None, {key: new})
            register.learn(Outdated(now, record, overrides), asked_at)
            return bool(new or old)
        old, is_confirmed = stored, True


def _deleted(text: str, now: int) -> tuple[str, int]:
    return "", 0


def _with_amounts(changes: Mapping[str, Amount | None], text: str, now: int) -> tuple[str, int]:
    """None removes a limit's amount."""
    merged = {**read_override(text), **changes}
    amounts = {name: each for name, each in merged.items() if each and each.until > now}
    return override_text(amounts), max((each.until for each in amounts.values()), default=now) - now


def _next_version(
    tier: Tier, change: Callable[[LimiterRecord], LimiterRecord], text: str, now: int
) -> tuple[str, int]:
    register = tier.register
    record = change(register.renewed(read_limiter(text, register.namespace) if text else None))
    return register.stored_form(replace(record, version=secrets.randbelow(MAX_AMOUNT) + 1))


async def _announce(tier: Tier) -> None:
    """Give the limiter's record a new version, by which waiters hear that an override has changed.

    Any version will do that was written after the override, so many at once do not contend.
    """
    register, counts = tier.register, tier.gate.counts
    text, versions = register.text, set[int]()
    while len(versions) < 2:
        asked_at = tier.gate.backend.clock.steady()
        new, lasts = _next_version(tier, replace, text, register.now())
        ((now, text),) = await counts.adjust([Put(0, LIMITER, OF_THE_LIMITER, new, lasts, text)])
        register.learn(Outdated(now, text, {}), asked_at)
        if text == new:
            return
        versions.add(register.record.version if register.record else 0)
