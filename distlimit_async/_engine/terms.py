"""Reads `max_wait`, `priority`, `tenant` and `weight`, as the terms of a call's first attempt."""

import math
from collections.abc import Callable
from functools import lru_cache

from distlimit_async._core.forks import notice_fork, restart_after_fork
from distlimit_async._core.policy import Policy
from distlimit_async._engine.options import Options
from distlimit_async._engine.waiting.scheduler import Scheduler
from distlimit_async.calls import NO_WAIT, Terms, stored_key
from distlimit_async.units import Duration, microseconds, whole

# The defaults are these very objects, which spares them the checks. `False` and `True` are not.
_USUAL_PRIORITY, _USUAL_WEIGHT = 0, 1

MOST_URGENT = 100
# Beyond these a share is as good as all or nothing, and tags would lose their precision.
_LIGHTEST, _HEAVIEST = 1e-9, 1e12


def checked_priority(priority: object) -> int:
    return whole("priority", priority, -MOST_URGENT, MOST_URGENT)


def checked_tenant(tenant: object) -> str | None:
    if tenant is not None and not isinstance(tenant, str):
        hint = f"; for an id, write str({tenant})" if type(tenant) is int else ""
        raise TypeError(f"tenant must be a str or None, not {tenant!r}{hint}")
    return tenant


def checked_weight(weight: object) -> float:
    if not isinstance(weight, int | float) or isinstance(weight, bool):
        raise TypeError(f"weight must be a positive finite number, not {weight!r}")
    if not 0 < weight < math.inf:
        raise ValueError(f"weight must be a positive finite number, not {weight!r}")
    return float(min(max(weight, _LIGHTEST), _HEAVIEST))


def check_terms(max_wait: object, priority: object, tenant: object, weight: object) -> None:
    """Check those that are not functions, which give their values only when a call is made."""
    if max_wait is not None:
        microseconds("max_wait", max_wait)
    if priority is not _USUAL_PRIORITY and not callable(priority):
        checked_priority(priority)
    if tenant is not None and not callable(tenant):
        checked_tenant(tenant)
    if weight is not _USUAL_WEIGHT and not callable(weight):
        checked_weight(weight)


def without_waiting(priority: object) -> Terms:
    """The terms of `try_acquire` and `peek`."""
    return NO_WAIT if priority is _USUAL_PRIORITY else _at_priority(checked_priority(priority))


@lru_cache(maxsize=2 * MOST_URGENT + 1)
def _at_priority(priority: int) -> Terms:
    return Terms(priority) if priority else NO_WAIT


class TermsReader:
    """Makes the terms of `acquire` for one limiter. Equal arguments give the same object."""

    _cached: Callable[[int, int, bool], Terms]

    def __init__(self, scheduler: Scheduler, options: Options) -> None:
        self._scheduler, self._max_wait = scheduler, options.max_wait
        self._is_shared = options.backend.does_io
        self._may_wait = not options.shadow and options.max_waiters != 0
        self._may_book = options.max_waiters is None  # A booking needs a free place.
        self._start_afresh()
        restart_after_fork(self)

    def read(
        self,
        policy: Policy,
        key: object,
        max_wait: Duration | None,
        priority: int,
        tenant: str | None,
        weight: float,
    ) -> Terms:
        if self._is_shared:  # The store has to tell this process's waiters from its parent's.
            notice_fork()
        span = self._max_wait if max_wait is None else microseconds("max_wait", max_wait)
        # A first attempt cannot know if slots are to spare. With a mapping, a booking
        # could shut a count that others share.
        may_book = isinstance(key, str) and not policy.slot_limits
        if priority is _USUAL_PRIORITY and tenant is None and weight is _USUAL_WEIGHT:
            return self._cached(span, priority, may_book)
        terms = self._cached(span, checked_priority(priority), may_book)
        tenant, weight = checked_tenant(tenant), checked_weight(weight)
        if terms.waits and (tenant is not None or weight != 1):
            return terms._replace(
                tenant=None if tenant is None else stored_key(tenant), weight=weight
            )
        return terms

    def _make(self, max_wait: int, priority: int, may_book: bool) -> Terms:
        if not max_wait or not self._may_wait:
            return _at_priority(priority)
        pacing = self._scheduler.pacing
        horizon = min(pacing.horizon, max_wait) if may_book and self._may_book else 0
        return Terms(
            priority=priority,
            owner=self._scheduler.owner,
            waits=True,
            max_wait=max_wait,
            horizon=horizon,
            linger=pacing.linger,
            poll=pacing.poll(sleepers=0),
        )

    def _start_afresh(self) -> None:
        self._cached = lru_cache(maxsize=64)(self._make)
