"""A limiter that takes each model's amounts from its provider's headers."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    LearnedRate,
    Limiter,
    Permit,
    TokenBucket,
)
from distlimit_async._core.records import read_override
from distlimit_async.backends.base import Backend
from distlimit_async.integrations._http.quotas import Quota
from distlimit_async.integrations._http.runners import AnyLimiter, Runner
from distlimit_async.strategies.special_amounts import Unlimited
from distlimit_async.units import DAY, MAX_AMOUNT, SECOND

THEIRS = {  # the provider's names for the limits
    "requests": "requests",
    "tokens": "tokens",
    "input": "input-tokens",
    "output": "output-tokens",
}
_UNTIL_TOLD = "pace"  # the limit that holds until then, or for good if the provider tells of none
_KEPT_FOR = 7 * DAY
PERIOD = 60  # seconds, of the amounts that providers tell of
_LONGEST_MINUTE = 150  # seconds. A limit that takes longer to refill is for an hour or a day.

_log = logging.getLogger("distlimit_async")


def limiter_for(client: Any, backend: Backend, is_async: bool) -> AnyLimiter:
    """Clients share its counts if they have the same host and API key."""
    key = client.api_key if isinstance(client.api_key, str) else ""
    name = f"llm:{client.base_url.host:.180}:{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    limits = {
        **dict.fromkeys(THEIRS, Unlimited(TokenBucket(1, PERIOD))),
        _UNTIL_TOLD: LearnedRate(600, PERIOD),
    }
    return (AsyncLimiter if is_async else Limiter)(limits, backend, name=name)


async def adopt(
    runner: Runner, limiter: AnyLimiter, permit: Permit, quotas_of: Callable[[str], list[Quota]]
) -> None:
    """Store as the key's override the amounts that a reply tells of, unless it has them."""
    amounts: dict[str, float] = {}
    for ours, theirs in THEIRS.items():
        if sizes := [int(q.size) for q in quotas_of(theirs) if q.size and _is_for_a_minute(q)]:
            amounts[ours] = min(max(min(sizes), 1), MAX_AMOUNT)
    if amounts and not _has(permit, amounts := {**amounts, _UNTIL_TOLD: math.inf}):
        try:
            await runner.call(limiter.override, permit.key, amounts, seconds=_KEPT_FOR / SECOND)
        except BackendUnavailable as outage:
            _log.warning("could not store the provider's amounts for %r: %s", permit.key, outage)


def _is_for_a_minute(quota: Quota) -> bool:
    """A name may say so. If not, the time that it needs to refill does, give or take a second."""
    if quota.name.endswith(("-second", "-hour", "-day")):
        return False
    if quota.size is None or quota.remaining is None or quota.reset is None:
        return True
    return (quota.reset - 2) * quota.size <= _LONGEST_MINUTE * max(quota.size - quota.remaining, 0)


def _has(permit: Permit, amounts: Mapping[str, float]) -> bool:
    register, keys = permit._tier.register, dict(zip(permit.limits, permit._call.keys, strict=True))
    for name, amount in amounts.items():
        stored = read_override(register.overrides.get(keys[name], "")).get(name)
        if not stored or stored.amount != amount or stored.until < register.now() + DAY:
            return False
    return True
