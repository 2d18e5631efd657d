"""The key queues that one count holds up, at one priority, and which of their waiters asks next.

Tenants go by their tags, which `_core/rules/queue.py` explains. A tenant's key queues take turns.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from distlimit_async._engine.waiting.key_queue import KeyQueue
from distlimit_async._engine.waiting.waiter import ASKING, BOOKED, SLEEPING, Waiter
from distlimit_async.calls import Limit, Place, StoredKey

_SAMPLE = 128  # how many key queues or tenants an estimate looks at

_serials = itertools.count()

T = TypeVar("T")


class CountId(NamedTuple):
    """Identifies a count among those of one limiter and its tiers."""

    limit_name: str
    shape: str
    key: StoredKey

    @classmethod
    def of(cls, limit: Limit, key: StoredKey) -> "CountId":
        return cls(limit.name, limit.strategy.shape, key)


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's part of the queue."""

    tenant: StoredKey | None
    tag: float  # of its next call
    tag_is_confirmed: bool = False  # by the backend, which also knows of other processes
    weight: float = 0.0  # 0 while it has no waiter
    backlog: int = 0
    backlogs: dict[KeyQueue, int] = field(default_factory=dict)
    rotation: OrderedDict[KeyQueue, None] = field(default_factory=OrderedDict)  # with any QUEUED
    serial: int | None = None  # of its entry in the heap


class CountQueue:
    """Only the *front* of the queue talks to the backend. It is `width` waiters wide."""

    def __init__(self, count: CountId, priority: int, limit: Limit) -> None:
        self.count, self.priority = count, priority
        self.limit = limit  # as its first waiter has it
        self._tried_to_pass: tuple[Limit, ...] = ()  # as other tiers have it, which were refused
        self.front: dict[Waiter, KeyQueue] = {}  # ASKING, SLEEPING or BOOKED
        self.sleepers: set[Waiter] = set()
        self.overdue: list[Waiter] = []  # past their deadlines, and to be woken by a refusal
        self.has_long_wait = False  # which has been logged
        self.width = 1
        self.size = 0  # in key queues
        self.backlog = 0
        self.reported_backlog = 0  # what the backend was last told
        # A call of up to this cost might pass the sleepers without delaying them. It is -1 once
        # even a cost of 0 has been refused, as it is under a block.
        self.spare = 0
        self._may_have_passer = False  # While it is false, nobody needs to look for one.
        self._weight = self._virtual_time = 0.0
        # A flow with no waiter is kept until the others catch up, so that leaving gains nothing.
        self._flows: dict[StoredKey | None, Flow] = {}
        self._heap: list[tuple[float, int, Flow]] = []  # by tag, with some outdated entries

    @property
    def tenants(self) -> int:
        return len(self._flows)

    def add(self, queue: KeyQueue, weight: float) -> None:
        tenant = queue.tenant
        flow = self._flows.get(tenant) or self._flows.setdefault(tenant, Flow(tenant, 0.0))
        if not flow.backlogs and flow.tag < self._virtual_time:
            self._retag(flow, self._virtual_time)  # Idling earns no credit.
        flow.backlogs[queue] = 0
        self.size += 1
        self._weigh(flow, weight)
        self.track(queue, *queue.active, *queue.admitted)

    def remove(self, queue: KeyQueue) -> None:
        flow = self._flow(queue)
        self._add_backlog(flow, -flow.backlogs.pop(queue))
        flow.rotation.pop(queue, None)
        for waiter in queue.active + queue.admitted:
            self.front.pop(waiter, None)
        self.sleepers.difference_update(queue.active)
        self.size -= 1
        if not flow.backlogs:
            self._weigh(flow, 0.0)
            if flow.tag > self._virtual_time:
                self._retag(flow, flow.tag)
            else:
                flow.serial = None
                del self._flows[flow.tenant]

    def track(self, queue: KeyQueue, *waiters: Waiter) -> None:
        """Take note of a change in a key queue, and in the phases of these of its waiters."""
        for waiter in waiters:
            if waiter.phase in (ASKING, SLEEPING, BOOKED):
                self.front[waiter] = queue
            else:
                self.front.pop(waiter, None)
            (self.sleepers.add if waiter.phase is SLEEPING else self.sleepers.discard)(waiter)
        flow, owed = self._flow(queue), queue.owed[queue.index]
        self._add_backlog(flow, owed - flow.backlogs[queue])
        flow.backlogs[queue] = owed
        if queue.queued:
            flow.rotation.setdefault(queue)
            self._may_have_passer |= self._could_pass(queue)
            if flow.serial is None:
                self._retag(flow, flow.tag)
        else:
            flow.rotation.pop(queue, None)

    def next_up(self) -> Waiter | None:
        """The queued waiter that may ask now, if any may."""
        if self.sleepers:
            return self._passer() if len(self.front) == len(self.sleepers) else None
        flow = self._first_flow() if len(self.front) < self.width else None
        return next(iter(flow.rotation)).queued[0] if flow else None

    def wake_next(self) -> None:
        if waiter := self.next_up():
            waiter.wakeup.wake()

    def wake_overdue(self) -> None:
        while self.overdue:
            self.overdue.pop().wakeup.wake()

    def choose(self, queue: KeyQueue, waiter: Waiter) -> None:
        """Give the waiter its tenant's next tag, and send its key queue to the back."""
        flow = self._flow(queue)
        self._weigh(flow, waiter.call.terms.weight)
        flow.rotation.move_to_end(queue)
        waiter.tag = flow.tag
        self._retag(flow, flow.tag + _step(queue, waiter))

    def give_back_turn(self, queue: KeyQueue, waiter: Waiter) -> None:
        """The waiter was chosen, but has had nothing: its tenant and key queue are next again."""
        if waiter.tag is not None:
            flow = self._flow(queue)
            self._retag(flow, min(flow.tag, waiter.tag))
            if queue in flow.rotation:
                flow.rotation.move_to_end(queue, last=False)
            waiter.tag = None

    def refused(
        self, queue: KeyQueue, waiter: Waiter, tags: tuple[float, float] | None, spare: int
    ) -> bool:
        """Learn from a refusal. Return whether the waiter's tenant is still the one to go next."""
        self.width, queue.is_untried = 1, False
        if self.sleepers:  # It has tried to pass them.
            self.spare = min(self.spare, queue.cost_of(waiter) - 1)
            if queue.limit not in self._tried_to_pass:
                self._tried_to_pass += (queue.limit,)
        else:
            self.spare, self.limit, self._tried_to_pass = spare, queue.limit, ()
            self._may_have_passer |= spare > 0
        flow = self._flow(queue)
        if tags is None:
            return True
        was_guessed, flow.tag_is_confirmed = not flow.tag_is_confirmed, True
        waiter.tag, virtual_time = tags
        self._virtual_time = max(self._virtual_time, virtual_time)
        self._retag(flow, max(flow.tag, waiter.tag + _step(queue, waiter)))
        if was_guessed and waiter.tag > virtual_time:  # Its other processes have had its share.
            rival = self._first_flow()
            return rival is None or rival.tag >= waiter.tag
        return True

    def admitted(self, queue: KeyQueue, waiter: Waiter, tags: tuple[float, float] | None) -> None:
        flow = self._flow(queue)
        next_tag, virtual_time = tags or (flow.tag, waiter.tag or 0.0)
        flow.tag_is_confirmed |= tags is not None
        self._virtual_time = max(self._virtual_time, virtual_time)
        self._retag(flow, max(flow.tag, next_tag))
        waiter.tag = None
        cost = queue.cost_of(waiter)
        self.spare = max(self.spare - cost, 0) if self.sleepers else 0

    def renew_if_outgrown(self) -> None:
        """Have the sleeper renew its claim, by which other processes judge the backlog."""
        if self.backlog > 2 * self.reported_backlog and len(self.sleepers) == 1:
            (sleeper,) = self.sleepers
            if self.backlog > 2 * self.front[sleeper].cost_of(sleeper):
                self.reported_backlog = self.backlog
                sleeper.notify()

    def could_miss_turn(self, queue: KeyQueue, in_a_burst: bool) -> bool:
        """Whether this tenant has no other call waiting, and booking others would take its turn.

        In a burst they could all be booked for the same instant, before its next call can come.
        """
        flow, rival = self._flow(queue), self._first_flow()
        return not flow.rotation and rival is not None and (in_a_burst or flow.tag < rival.tag)

    def place_of(self, queue: KeyQueue, waiter: Waiter, tag: float | None) -> Place:
        """What the backend is told about this queue, for a call with that tag."""
        flow, first = self._flow(queue), self._first_flow()
        on_their_way = (
            its_queue.cost_of(each)
            for each, its_queue in self.front.items()
            if each.phase is ASKING and each is not waiter
        )
        return Place(
            tag=tag if flow.tag_is_confirmed else None,
            virtual_time=self._virtual_time,
            backlog=self.backlog - sum(on_their_way),
            weight=max(self._weight, flow.weight),
            next_tag=max(first.tag, self._virtual_time) if first and first is not flow else None,
            claimed=queue.index in waiter.claimed or len(queue.stood_in) > 1,
        )

    def forecast(self, queue: KeyQueue, waiter: Waiter, own_ahead: int) -> tuple[int, float]:
        """For a waiter behind that much of its own key queue: the cost before it, and its tag."""
        flow = self._flow(queue)
        rounds = max(own_ahead // max(queue.cost_of(waiter), 1), 1)

        def before_from_key(other: KeyQueue) -> float:
            calls = len(other.queued) + len(other.active)
            return 0 if other is queue else flow.backlogs[other] * min(rounds / max(calls, 1), 1)

        ahead = own_ahead + _estimated_sum(flow.backlogs, before_from_key)
        tag = flow.tag + ahead / waiter.call.terms.weight

        def before_from_tenant(other: Flow) -> float:
            share = max(tag - other.tag, 0.0) * other.weight
            return 0 if other is flow else min(other.backlog, share)

        return ahead + _estimated_sum(self._flows.values(), before_from_tenant), tag

    def rival_of(self, queue: KeyQueue) -> KeyQueue | None:
        """Any other key queue that waits here."""
        queues = (each for flow in self._flows.values() for each in flow.backlogs)
        return next((each for each in queues if each is not queue), None) if self.size > 1 else None

    def is_untried(self, queue: KeyQueue) -> bool:
        """Whether nothing is known of how this key queue's limit would fare here."""
        return queue.is_untried and queue.limit not in (self.limit, *self._tried_to_pass)

    def _passer(self) -> Waiter | None:
        """A queued waiter that is worth asking for although others sleep before it."""
        if self._may_have_passer:
            for flow in self._flows.values():
                for queue in flow.rotation:
                    if self._could_pass(queue):
                        return queue.queued[0]
        self._may_have_passer = False
        return None

    def _could_pass(self, queue: KeyQueue) -> bool:
        if queue.active or not queue.queued:
            return False
        return queue.cost_of(queue.queued[0]) <= self.spare or self.is_untried(queue)

    def _first_flow(self) -> Flow | None:
        """The flow with the lowest tag, of those that have a queued waiter."""
        while self._heap:
            _, serial, flow = self._heap[0]
            if serial == flow.serial:
                if flow.rotation:
                    return flow
                flow.serial = None
                if not flow.backlogs:
                    del self._flows[flow.tenant]
            heapq.heappop(self._heap)
        return None

    def _flow(self, queue: KeyQueue) -> Flow:
        return self._flows[queue.tenant]

    def _retag(self, flow: Flow, tag: float) -> None:
        if flow.serial is None or tag != flow.tag:
            flow.tag, flow.serial = tag, next(_serials)
            heapq.heappush(self._heap, (tag, flow.serial, flow))
        if len(self._heap) > 2 * len(self._flows) + 8:
            self._heap = sorted((tag, n, each) for tag, n, each in self._heap if n == each.serial)

    def _weigh(self, flow: Flow, weight: float) -> None:
        self._weight += weight - flow.weight
        flow.weight = weight

    def _add_backlog(self, flow: Flow, cost: int) -> None:
        flow.backlog += cost
        self.backlog += cost


def _step(queue: KeyQueue, waiter: Waiter) -> float:
    """How far the waiter's call moves its tenant's tag."""
    return queue.cost_of(waiter) / waiter.call.terms.weight


def _estimated_sum(items: Collection[T], measure: Callable[[T], float]) -> int:
    """The sum over all the items, scaled up from a sample if they are many."""
    total = sum(map(measure, itertools.islice(items, _SAMPLE)))
    return int(total * max(len(items) / _SAMPLE, 1))
