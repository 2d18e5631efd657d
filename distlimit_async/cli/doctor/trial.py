"""The doctor's last check: concurrent calls on several keys, counted."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from distlimit_async import AsyncLimiter, FixedWindow
from distlimit_async.backends.base import Backend

_KEYS, _LIMIT, _ROUNDS = 20, 5, 20
_WINDOW = 60  # seconds, for which a key stays if the trial is cut short


async def try_calls(backend: Backend, namespace: str) -> tuple[bool, str]:
    """Whether the limits held exactly, and what was counted. Its keys are removed afterwards."""
    limiter = AsyncLimiter(
        FixedWindow(_LIMIT, _WINDOW, start="first_call"), backend, name=namespace
    )
    prefix = f"doctor-{secrets.token_hex(8)}-"
    keys = [f"{prefix}{number}" for number in range(_KEYS)]
    blocked = keys[-1]

    async def in_rounds(verb: Callable[[str], Awaitable[Any]]) -> Counter[str]:
        """Call on every key at once, with each first in turn: a proxy goes by the first."""
        successes: Counter[str] = Counter()
        for first in range(_ROUNDS):
            order = keys[first:] + keys[:first]
            results = await asyncio.gather(*map(verb, order), return_exceptions=True)
            for key, result in zip(order, results, strict=True):
                if isinstance(result, BaseException):
                    raise result
                successes[key] += bool(result)
        return successes

    try:
        await limiter.block(blocked, _WINDOW)
        admitted = await in_rounds(limiter.try_acquire)
    finally:
        await limiter.unblock(blocked)
        await in_rounds(limiter.reset)

    through_block = admitted.pop(blocked)
    wrong = max(admitted.values(), key=lambda count: abs(count - _LIMIT))
    calls = f"{_KEYS * _ROUNDS} calls on {_KEYS} keys, {_KEYS} at a time"
    if wrong == _LIMIT and not through_block:
        return True, f"{calls}: each key admitted exactly its {_LIMIT}, and a blocked one none"
    return (
        False,
        f"{calls}: a key admitted {wrong} under a limit of {_LIMIT}, and a blocked one "
        f"{through_block}",
    )
