"""Notices when the options do not describe what is stored.

A wrong name, period or strategy names counts that nobody writes, so every key would look fresh.
"""

from collections.abc import Iterable

from distlimit_async import AsyncLimiter, Concurrency
from distlimit_async._engine.cycles import Cycles
from distlimit_async.backends.listing import CommandRefused, Entry, Kind, Scope
from distlimit_async.calls import Key, stored_key
from distlimit_async.cli import stored
from distlimit_async.cli.naming import STRATEGIES
from distlimit_async.cli.output import Failure, say

_MOST_PAGES, _MOST_ENTRIES = 200, 5000  # of a sample
_MOST_LISTED = 8
_ADVICE = "or name the limiter or its tier with --limiter"


def kinds_of(limiter: AsyncLimiter) -> set[Kind]:
    counts = limiter._tier.gate.counts
    return set(map(counts.kind_of, counts.limits))


def differs(whose: str, kinds: set[Kind], limiter: AsyncLimiter) -> str:
    """The message for counts that are all of other kinds than the limiter's."""
    ours = kinds_of(limiter)
    has_slots = any(shape.startswith(f"{Concurrency.code}-") for _, shape in kinds)
    options = "--slots and --lease" if has_slots else "--rate and --strategy"
    found = f"{whose} counted by {_describe(kinds)}, not by {_describe(ours)}"
    return f"{found}; check {options}, {_ADVICE}"


def leaves_out(whose: str, others: set[Kind]) -> str:
    """The message for counts of other kinds beside the limiter's."""
    return f"{whose} also counted by {_describe(others)}, which the limits given leave out"


async def nothing_stored(limiter: AsyncLimiter) -> str:
    """The message for a name that nothing was found under."""
    entries = await _sample(limiter, Scope(every_limiter=True))
    names = {entry.namespace for entry in entries} - {limiter.name}
    found = f"; the names in use are {_listed([repr(name) for name in names])}" if names else ""
    prefix = getattr(limiter.backend, "prefix", None)
    where = f" and prefix {prefix!r}" if prefix else ""
    return f"found nothing under the name {limiter.name!r}{where}{found}"


async def after_scan(limiter: AsyncLimiter, kinds: set[Kind], is_empty: bool) -> str:
    """The warning, if any, for a scan that has met these kinds of count."""
    if are_all_other(limiter, kinds):
        return differs(f"the keys of {limiter.name!r} are", kinds, limiter)
    if others := kinds - kinds_of(limiter):
        return leaves_out("some keys are", others)
    return await nothing_stored(limiter) if is_empty and not kinds else ""


def are_all_other(limiter: AsyncLimiter, kinds: set[Kind]) -> bool:
    return bool(kinds) and not kinds & kinds_of(limiter)


async def check(limiter: AsyncLimiter, key: Key | None, *, refuse: bool) -> None:
    """Warn of any mismatch. With `refuse`, fail if the key has counts but none is the limiter's."""
    try:
        entries = await _sample(limiter, Scope())
    except CommandRefused as refusal:
        return say(f"could not compare the limits with what is stored: {refusal}")
    ours, in_use, warnings = kinds_of(limiter), _kinds_in(limiter, entries), []
    texts = [] if key is None else [key] if isinstance(key, str) else sorted({*key.values()})
    for text in texts if not in_use or in_use - ours else ():  # On Redis, each is a whole scan.
        pages = stored.pages(limiter, Scope(stored_key(text)))
        its_own = _kinds_in(limiter, [entry async for page in pages for entry in page])
        in_use |= its_own  # which the sample may have missed
        if are_all_other(limiter, its_own):
            warnings.append(differs(f"the key {text!r} is", its_own, limiter))
            if refuse:
                raise Failure(warnings[-1])
        elif its_own - ours:
            warnings.append(leaves_out(f"the key {text!r} is", its_own - ours))
    if not entries and not in_use:
        warnings.append(await nothing_stored(limiter))
    elif not warnings and are_all_other(limiter, in_use):
        whose = f"{'other' if texts else 'the'} keys of {limiter.name!r} are"
        warnings.append(differs(whose, in_use, limiter))
    for warning in warnings:
        say(warning)


async def check_before_scale(limiter: AsyncLimiter) -> None:
    """Fail if other limits or names than these are in use, so that a scale would reach nobody."""
    try:
        entries = await _sample(limiter, Scope())
        others = [] if entries else await _sample(limiter, Scope(every_limiter=True))
    except CommandRefused as refusal:
        return say(f"could not compare the limits with what is stored: {refusal}")
    if others:
        raise Failure(f"{await nothing_stored(limiter)}; check --name, {_ADVICE}")
    await check_before_scan(limiter)
    await check(limiter, None, refuse=False)


async def check_before_scan(limiter: AsyncLimiter) -> None:
    """Fail if every key would look unused, before any has been printed."""
    if are_all_other(limiter, kinds := _kinds_in(limiter, await _sample(limiter, Scope()))):
        async for page in stored.pages(limiter, Scope()):
            if not are_all_other(limiter, kinds | _kinds_in(limiter, page)):
                return
        raise Failure(differs(f"the keys of {limiter.name!r} are", kinds, limiter))


async def _sample(limiter: AsyncLimiter, scope: Scope) -> list[Entry]:
    """All the entries of a small database, and the first of a large one."""
    entries: list[Entry] = []
    pages = 0
    async for page in stored.pages(limiter, scope):
        entries += page
        if (pages := pages + 1) >= _MOST_PAGES or len(entries) >= _MOST_ENTRIES:
            break
    return entries


def _kinds_in(limiter: AsyncLimiter, entries: Iterable[Entry]) -> set[Kind]:
    """A customer's own cycle is no mismatch."""
    return {*map(Cycles(limiter._tier).usual, {entry.kind for entry in entries if entry.kind})}


def _describe(kinds: set[Kind]) -> str:
    names = {strategy.code: name for name, strategy in STRATEGIES.items()}
    names |= {"cw": "calendar-window", "lr": "LearnedRate"}
    described = []
    for limit, shape in kinds:
        code, _, period = shape.partition("-")
        named = "" if limit in (None, period, "concurrent") else f" named {limit!r}"
        if code == Concurrency.code:
            described.append(f"slots{named} with a lease of {period}")
        else:
            described.append(f"{names.get(code, code)} per {period}{named}")
    return _listed(described)


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return " and ".join(sorted(items)[:_MOST_LISTED]) + more
