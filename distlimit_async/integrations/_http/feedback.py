"""What a reply changes in the limiter: `follow=` and `settle=`."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any

from distlimit_async import LeakyBucket, Permit, TokenBucket
from distlimit_async._engine.floors import Floors
from distlimit_async._engine.following import Report, floors_for
from distlimit_async.integrations._http.body import ResponseNotRead
from distlimit_async.integrations._http.head import Head
from distlimit_async.integrations._http.headroom import Headroom
from distlimit_async.integrations._http.quotas import Quota
from distlimit_async.integrations._http.runners import AnyLimiter, Runner

_MOST_KEYS = 10_000
_REPLIES_TO_HEAR_OF_ALL = 20  # where each tells of one limit, or of none

_log = logging.getLogger("distlimit_async")


class Follower:
    """Lowers a call's counts to the provider's. The arguments are `follow` and `headroom`."""

    def __init__(self, names: object, headroom: float | None) -> None:
        names = {} if names is None else names
        rule = f"follow must be a mapping from our limits' names to the provider's, not {names!r}"
        if not isinstance(names, Mapping) or not all(isinstance(n, str) for n in names.values()):
            raise TypeError(rule)
        self.theirs: dict[str, str] = {ours: each.strip().lower() for ours, each in names.items()}
        self._unseen, self._seen = set(self.theirs.values()), set[str]()
        self._replies = 0

        rule = f"headroom must be a number from 0 to below 1, not {headroom!r}"
        if not isinstance(headroom, int | float | None) or isinstance(headroom, bool):
            raise TypeError(rule)
        if not 0 <= (headroom or 0) < 1:
            raise ValueError(rule)
        if headroom and not names:
            raise ValueError(f"headroom={headroom!r} does nothing without follow")
        self._headroom = headroom
        self._headrooms = lru_cache(_MOST_KEYS)(lambda keys: Headroom())

    def check(self, limiter: AnyLimiter) -> None:
        for name in self.theirs:
            check_limit_name("follow", name, limiter)
            if limiter.limits[name].is_leased:
                raise ValueError(f"follow names {name!r}, but slots cannot be followed")

    def look_for_names(self, head: Head) -> None:
        """Say once if the provider does not send a name that is to be followed."""
        if not self._unseen or head.status >= HTTPStatus.MULTIPLE_CHOICES:
            return
        self._seen |= {quota.name for quota in head.quotas if quota.remaining is not None}
        self._unseen -= self._seen
        self._replies += 1
        lists_all = head.quotas and not head.resource
        if self._unseen and (lists_all or self._replies >= _REPLIES_TO_HEAR_OF_ALL):
            _log.warning(
                "follow names %s, which the provider has not sent; it has sent %s",
                _quoted(self._unseen),
                _quoted(self._seen) or "no limits",
            )
            self._unseen = set()

    def floors(self, permit: Permit, head: Head) -> Floors | None:
        """What lowers each followed count for which the reply has a current figure."""
        reports = {}
        for ours, theirs in self.theirs.items():
            found = [
                Report(quota.remaining, quota.tolerance)
                for quota in head.quotas
                if self._is_named(quota, theirs) and quota.remaining is not None
                # A limit whose reset has passed has been refilled since it was counted.
                if (quota.reset or 0) >= 0
            ]
            if found:
                reports[ours] = min(found)
        if not reports:
            return None
        if self._headroom is None:
            return self._with_own_headroom(permit, reports, head.status)
        return floors_for(permit, reports, self._headroom)

    def _with_own_headroom(self, permit: Permit, reports: dict[str, Report], status: int) -> Floors:
        headroom, now = self._headrooms(permit._call.keys), permit._tier.gate.backend.clock.steady()
        has_windows = False
        for limit, cost in zip(permit._tier.policy.limits, permit._call.costs, strict=True):
            if report := reports.get(limit.name):
                if status == HTTPStatus.TOO_MANY_REQUESTS and report.remaining < cost:
                    headroom.refused(now)
                has_windows |= not isinstance(limit.strategy, TokenBucket | LeakyBucket)
        floors = floors_for(permit, reports, headroom.at(now))
        floors.on_shortfall = partial(headroom.fell_short, now, recurs=has_windows)
        return floors

    def _is_named(self, quota: Quota, theirs: str) -> bool:
        return quota.name == theirs

    def resources_of(self, cost: int | Mapping[str, int]) -> list[str]:
        """The provider's limits that a call draws on, if its cost leaves any of the others out."""
        if not (self.theirs and isinstance(cost, Mapping)):
            return []
        names = [theirs for ours, theirs in self.theirs.items() if cost.get(ours, 1)]
        return names if len(names) < len(self.theirs) else []

    def cost_under(self, quota: Quota, cost: int | Mapping[str, int]) -> int:
        """What a call of this cost is likely to have cost under one of the provider's limits."""
        if not isinstance(cost, Mapping):
            return cost if "tokens" in quota.name or quota.name in self.theirs.values() else 1
        for ours, theirs in self.theirs.items():
            if theirs == quota.name:
                return cost.get(ours, 1)
        return cost.get(quota.name, max(cost.values(), default=1) if "tokens" in quota.name else 1)


class Settler:
    """Settles a call at the cost that a user's function finds in its response."""

    def __init__(self, runner: Runner, function: object) -> None:
        if not callable(function):
            raise TypeError(f"settle must be a function of the response, not {function!r}")
        runner.check_function("settle", function)
        self._runner = runner
        self._function: Callable[[Any], Any] = function

    async def settle(self, permit: Permit, response: object, *, may_defer: bool = False) -> bool:
        """With `may_defer`, return False if the function needs a body that is yet to be read."""
        try:
            if (cost := await self._real_cost(permit, response)) is not None:
                await self._runner.call(permit.settle, cost)
        except Exception as error:  # The caller must still get the reply.
            if may_defer and type(error).__name__ == ResponseNotRead.__name__:
                return False
            _log.warning("settle failed, so the call keeps its estimate", exc_info=True)
        return True

    async def _real_cost(self, permit: Permit, response: object) -> Any:
        return await self._runner.call(self._function, response)


def _quoted(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


def check_limit_name(option: str, name: object, limiter: AnyLimiter) -> None:
    if not isinstance(name, str) or name not in limiter.limits:
        known = ", ".join(map(repr, limiter.limits))
        raise ValueError(f"{option} names {name!r}, but the limits are {known}")
