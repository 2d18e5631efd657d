"""Notices when the options do not describe what is stored.

A wrong name, period or strategy names counts that nobody writes, so every key would look fresh.
"""

from collections.abc import Collection

from redis.exceptions import ResponseError

from distlimit_async import AsyncLimiter, BackendMisconfigured, Concurrency, RedisBackend
from distlimit_async.backends.redis import inspection, layout
from distlimit_async.backends.redis.layout import Kind
from distlimit_async.calls import Key
from distlimit_async.cli.naming import STRATEGIES, redis_of
from distlimit_async.cli.output import Failure, say

_MOST_PAGES, _MOST_ENTRIES = 200, 5000  # of a sample
_MOST_LISTED = 8
_ADVICE = "or name the limiter or its tier with --limiter"


def kinds_of(limiter: AsyncLimiter) -> set[Kind]:
    return {layout.kind(name, strategy) for name, strategy in limiter.limits.items()}


def kinds_in(entries: Collection[inspection.Entry]) -> set[Kind]:
    return {(entry.limit, entry.shape) for entry in entries if entry.shape}


def differs(whose: str, stored: set[Kind], limiter: AsyncLimiter) -> str:
    """The message for counts that are all of other kinds than the limiter's."""
    ours = kinds_of(limiter)
    has_slots = any(shape.startswith(f"{Concurrency.code}-") for _, shape in stored)
    options = "--slots and --lease" if has_slots else "--rate and --strategy"
    found = f"{whose} counted by {_describe(stored)}, not by {_describe(ours)}"
    return f"{found}; check {options}, {_ADVICE}"


def leaves_out(whose: str, others: set[Kind]) -> str:
    """The message for counts of other kinds beside the limiter's."""
    return f"{whose} also counted by {_describe(others)}, which the limits given leave out"


async def nothing_stored(limiter: AsyncLimiter) -> str:
    """The message for a name that nothing was found under."""
    backend = redis_of(limiter)
    names = {entry.namespace for entry in await _sample(backend, None)} - {limiter.name}
    found = f"; the names in use are {_listed([repr(name) for name in names])}" if names else ""
    return f"found nothing under the name {limiter.name!r} and prefix {backend.prefix!r}{found}"


async def check(limiter: AsyncLimiter, key: Key, *, refuse: bool) -> None:
    """Warn of any mismatch. With `refuse`, fail if the key has counts but none is the limiter's."""
    if not isinstance(limiter.backend, RedisBackend):
        return  # Only Redis can be asked what it stores.
    backend, ours = redis_of(limiter), kinds_of(limiter)
    try:
        entries = await _sample(backend, limiter.name)
    except BackendMisconfigured as error:
        if not isinstance(error.__cause__, ResponseError):
            raise
        await limiter.peek(cost=0)  # if the limiter cannot work either, that is the one error
        say(f"could not compare the limits with what is stored: {error.__cause__}")
        return
    in_use, warnings = kinds_in(entries), []
    for text in sorted({key} if isinstance(key, str) else set(key.values())):
        stored = {
            k for k in in_use | ours if await inspection.holds(backend, limiter.name, text, k)
        }
        in_use |= stored  # which the sample may have missed
        if stored and not stored & ours:
            warnings.append(differs(f"the key {text!r} is", stored, limiter))
            if refuse:
                raise Failure(warnings[-1])
        elif stored - ours:
            warnings.append(leaves_out(f"the key {text!r} is", stored - ours))
    if not entries and not in_use:
        warnings.append(await nothing_stored(limiter))
    elif not warnings and in_use and not in_use & ours:
        warnings.append(differs(f"other keys of {limiter.name!r} are", in_use, limiter))
    for warning in warnings:
        say(warning)


async def _sample(backend: RedisBackend, namespace: str | None) -> list[inspection.Entry]:
    """All the entries of a small database, and the first of a large one."""
    entries: list[inspection.Entry] = []
    pages = 0
    async for page in inspection.scan(backend, namespace):
        entries += page.entries
        if (pages := pages + 1) >= _MOST_PAGES or len(entries) >= _MOST_ENTRIES:
            break
    return entries


def _describe(kinds: set[Kind]) -> str:
    names = {strategy.code: name for name, strategy in STRATEGIES.items()}
    names["cw"] = "calendar-window"
    described = []
    for limit, shape in kinds:
        code, _, period = shape.partition("-")
        named = "" if limit is None else f" named {limit!r}"
        if code == Concurrency.code:
            described.append(f"slots{named} with a lease of {period}")
        else:
            described.append(f"{names.get(code, code)} per {period}{named}")
    return _listed(described)


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return " and ".join(sorted(items)[:_MOST_LISTED]) + more
