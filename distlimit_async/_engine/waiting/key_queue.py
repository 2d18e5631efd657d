"""The waiters that go strictly in order of arrival."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from operator import add, attrgetter, sub
from typing import NamedTuple

from distlimit_async._core.policy import Policy
from distlimit_async._engine.waiting.waiter import ASKING, OUTSIDE, QUEUED, SLEEPING, Phase, Waiter
from distlimit_async.calls import Call, Costs, Keys, Limit, StoredKey

_arrival = attrgetter("arrival")
_OWING = QUEUED, ASKING, SLEEPING


class Caller(NamedTuple):
    """What the waiters of a key group have in common, beside their keys."""

    policy: Policy
    priority: int
    needs_slots: bool  # A call that needs none must not stand behind those that wait for one.

    @classmethod
    def of(cls, policy: Policy, call: Call) -> "Caller":
        needs_slots = any(call.costs[index] for index in policy.slot_limits)
        return cls(policy, call.terms.priority, needs_slots)


class KeyGroup:
    """The key queues that differ only in their tenant, and what they owe together."""

    __slots__ = ("by_tenant", "caller", "keys", "owed")

    def __init__(self, keys: Keys, caller: Caller) -> None:
        self.keys, self.caller = keys, caller
        # Unlike a dict, this finds its first item at once however many have been removed.
        self.by_tenant: OrderedDict[StoredKey | None, KeyQueue] = OrderedDict()
        self.owed: Costs = (0,) * len(keys)


class KeyQueue:
    """The waiters with equal limits, keys, priority and tenant. Each list is by arrival."""

    def __init__(self, group: KeyGroup, tenant: StoredKey | None) -> None:
        keys = group.keys
        self.group, self.keys, self.caller, self.tenant = group, keys, group.caller, tenant
        self.index = 0  # of the limit whose count holds it up
        self.stood_in: frozenset[int] = frozenset()  # the limits whose queues it has been through
        # It has other amounts than the waiters before it, and nothing has refused it yet.
        self.is_untried = False
        self.has_spare_slots = False  # by the backend's last answer
        self.next_tags: Sequence[tuple[float, float] | None] = (None,) * len(keys)  # as in `Turn`
        self.queued: list[Waiter] = []
        self.active: list[Waiter] = []  # ASKING or SLEEPING
        self.admitted: list[Waiter] = []  # BOOKED or ADMITTED
        self.owed: Costs = (0,) * len(keys)  # for each limit, the cost that is not yet charged
        self.paid = self.owed  # and all that has ever ceased to be owed

    def __len__(self) -> int:
        return len(self.queued) + len(self.active) + len(self.admitted)

    @property
    def limit(self) -> Limit:
        """The one whose count holds it up."""
        return self.caller.policy.limits[self.index]

    def cost_of(self, waiter: Waiter) -> int:
        """Under that limit."""
        return waiter.call.costs[self.index]

    def track(self, waiter: Waiter, was: Phase) -> None:
        """Take note of a change in the waiter's phase."""
        if was is not OUTSIDE:
            waiters = self._list_for(was)
            del waiters[bisect_left(waiters, waiter.arrival, key=_arrival)]
        if waiter.phase is not OUTSIDE:
            insort(self._list_for(waiter.phase), waiter, key=_arrival)
        if change := (waiter.phase in _OWING) - (was in _OWING):
            operation, costs = add if change > 0 else sub, waiter.call.costs
            self.owed = tuple(map(operation, self.owed, costs))
            self.group.owed = tuple(map(operation, self.group.owed, costs))
            if change < 0:
                self.discount(waiter)

    def uncharged_before(self, waiter: Waiter) -> list[Waiter]:
        """The earlier waiters that are active, and the first that is queued if it is earlier."""
        return [each for each in self.active + self.queued[:1] if each.arrival < waiter.arrival]

    def owed_so_far(self) -> list[int]:
        """A mark from which `ahead_of` can later tell what is still before a newcomer."""
        return [owed + paid for owed, paid in zip(self.owed, self.paid, strict=True)]

    def ahead_of(self, mark: list[int]) -> list[int]:
        """For each limit, what must still be charged before the waiter with this mark."""
        return [max(before - paid, 0) for before, paid in zip(mark, self.paid, strict=True)]

    def discount(self, waiter: Waiter) -> None:
        """Later estimates are not to count on this waiter, which has gone or is likely to."""
        self.paid = tuple(map(add, self.paid, waiter.call.costs))

    def _list_for(self, phase: Phase) -> list[Waiter]:
        if phase is QUEUED:
            return self.queued
        return self.active if phase in _OWING else self.admitted
