"""A limiter that takes each model's amounts from its provider's headers."""

import hashlib
import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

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
DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")  # in the path of a request to Azure
_UNTIL_TOLD = "pace"  # the limit that holds until then, or for good if the provider tells of none
_KEPT_FOR = 7 * DAY
PERIOD = 60  # seconds, of the amounts that providers tell of
_LONGEST_MINUTE = 150  # seconds. A limit that takes longer to refill is for an hour or a day.

_log = logging.getLogger("distlimit_async")
_limiters: WeakValueDictionary[tuple[int, str, bool], AnyLimiter] = WeakValueDictionary()


def limiter_for(client: Any, backend: Backend, is_async: bool) -> AnyLimiter:
    """Clients share it if they have the same base URL, but for a deployment, and API key."""
    url, key = client.base_url, client.api_key if isinstance(client.api_key, str) else ""
    account = f"{DEPLOYMENT.sub('/', str(url)).rstrip('/')} {key}"
    name = f"llm:{url.host:.180}:{hashlib.sha256(account.encode()).hexdigest()[:8]}"
    identity = id(backend), name, is_async  # The limiter keeps its backend, and so that id, alive.
    if (limiter := _limiters.get(identity)) is None:
        limits = {
            **dict.fromkeys(THEIRS, Unlimited(TokenBucket(1, PERIOD))),
            _UNTIL_TOLD: LearnedRate(600, PERIOD),
        }
        kind = AsyncLimiter if is_async else Limiter
        limiter = _limiters[identity] = kind(limits, backend, name=name)
    return limiter


async def adopt(
    runner: Runner, limiter: AnyLimiter, permit: Permit, quotas_of: Callable[[str], list[Quota]]
) -> None:
    """Store as the key's override the amounts that a reply tells of, unless it has them."""
    amounts: dict[str, float] = {}
    for ours, theirs in THEIRS.items():
        if sizes := [int(q.size) for q in quotas_of(theirs) if q.size and _is_for_a_minute(q)]:
            amounts[ours] = min(max(min(sizes), 1), MAX_AMOUNT)
    if not amounts or is_outdated(permit) or _has(permit, new := amounts | {_UNTIL_TOLD: math.inf}):
        return
    try:
        await runner.call(limiter.override, permit.key, new, seconds=_KEPT_FOR / SECOND)
        # A provider that lowers a limit holds no debt against us, whatever we had used of the old.
        usage = await runner.call(limiter.usage, permit.key)
        debts = {name: max(usage[name].used - int(size), 0) for name, size in amounts.items()}
        await runner.call(limiter.refund, permit.key, cost=debts)
    except BackendUnavailable as outage:
        _log.warning("could not store the provider's amounts for %r: %s", permit.key, outage)


def is_outdated(permit: Permit) -> bool:
    """Whether its key's amounts have changed since, so that its reply tells of the old ones."""
    call, known = permit._call, permit._tier.register.overrides
    return {"", *call.basis.overrides} != {"", *(known.get(key, "") for key in call.keys)}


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
