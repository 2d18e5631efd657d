"""An index of who waits where. It keeps the invariants in scheduler.py, whose lock it is under."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from distlimit_async._core.changes import Withdraw
from distlimit_async._core.policy import Policy
from distlimit_async._engine.tier import Tier
from distlimit_async._engine.waiting.count_queue import CountId, CountQueue
from distlimit_async._engine.waiting.key_queue import Caller, KeyGroup, KeyQueue
from distlimit_async._engine.waiting.waiter import (
    ASKING,
    BOOKED,
    OUTSIDE,
    QUEUED,
    SLEEPING,
    Phase,
    Waiter,
)
from distlimit_async.backends.base import Backend
from distlimit_async.calls import Call, Costs, Keys, Place, StoredKey, Turn


class Queues:
    """All the waiters of one limiter and its tiers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.waiters: dict[Waiter, KeyQueue] = {}  # The rest can be made again from these.
        self.count_queues: dict[KeyQueue, CountQueue] = {}
        self.by_keys: dict[Keys, dict[Caller, KeyGroup]] = {}
        self.by_count: dict[CountId, dict[int, CountQueue]] = {}  # and then by priority
        self.sizes: Counter[Policy] = Counter()
        self.sleepers = 0

    def of(self, waiter: Waiter) -> tuple[KeyQueue, CountQueue]:
        queue = self.waiters[waiter]
        return queue, self.count_queues[queue]

    def by_arrival(self) -> list[Waiter]:
        return sorted(self.waiters, key=attrgetter("arrival"))

    def key_queue(self, policy: Policy, call: Call) -> KeyQueue | None:
        groups = self.by_keys.get(call.keys)
        group = groups.get(Caller.of(policy, call)) if groups else None
        return group.by_tenant.get(call.terms.tenant) if group else None

    def key_groups_before(self, policy: Policy, call: Call) -> list[KeyGroup]:
        """Those that a call which does not wait must not overtake."""
        own = Caller.of(policy, call)
        return [
            group
            for caller, group in self.by_keys.get(call.keys, {}).items()
            if caller.policy == policy
            and caller.priority >= own.priority
            and caller.needs_slots <= own.needs_slots
        ]

    def count_queues_before(self, policy: Policy, call: Call) -> Iterator[tuple[int, CountQueue]]:
        """The queues that would hold this call up, each with the index of its limit."""
        for index, limit in enumerate(policy.limits):
            by_priority = self.by_count.get(CountId.of(limit, call.keys[index]))
            queue = by_priority.get(call.terms.priority) if by_priority else None
            if queue and call.costs[index] > queue.spare and queue.limit == limit:
                yield index, queue

    def enter(self, waiter: Waiter, phase: Phase, binding: int | None = None) -> None:
        """Add a waiter. `binding` is the limit that has refused it, if one has."""
        policy, call = waiter.tier.policy, waiter.call
        queue = self.key_queue(policy, call)
        if queue is None:
            if binding is None:
                costliest = call.costs.index(max(call.costs))
                binding, _ = next(self.count_queues_before(policy, call), (costliest, None))
            queue = self._open_key_queue(call.keys, Caller.of(policy, call), call.terms.tenant)
            self._attach(queue, binding, call.terms.weight)
        if waiter.deadline is not None:
            waiter.owed_at_entry = queue.owed_so_far()
        self.waiters[waiter] = queue
        self.sizes[policy] += 1
        self.move(waiter, phase)
        self.count_queues[queue].renew_if_outgrown()

    def leave(self, waiter: Waiter) -> None:
        if (queue := self.waiters.get(waiter)) is None:
            return
        self.move(waiter, OUTSIDE)
        del self.waiters[waiter]
        self.sizes[policy := queue.caller.policy] -= 1
        if not len(queue):
            self._drop_key_queue(queue)
            if not self.sizes[policy]:
                del self.sizes[policy]

    def move(self, waiter: Waiter, phase: Phase) -> None:
        """Change a waiter's phase, and keep the invariants."""
        was, waiter.phase = waiter.phase, phase
        queue, count_queue = self.of(waiter)
        self.sleepers += (phase is SLEEPING) - (was is SLEEPING)
        if was is QUEUED and phase is ASKING:
            count_queue.choose(queue, waiter)
            queue.stood_in |= {queue.index}
        queue.track(waiter, was)
        count_queue.track(queue, waiter)
        gives_up_its_turn = phase is QUEUED or phase is OUTSIDE
        if gives_up_its_turn:
            count_queue.give_back_turn(queue, waiter)
        if phase is QUEUED or phase is SLEEPING:
            self._restore_order(queue, waiter)
        if queue.admitted and was is not QUEUED:
            queue.admitted[0].wakeup.wake()  # It may have been waiting for this one to go first.
        if phase is SLEEPING:
            count_queue.wake_overdue()
        count_queue.wake_next()
        if gives_up_its_turn:
            # This wakes the claims behind it. It comes last, so that its successor asks first.
            self._withdraw(waiter)

    def move_to_tier(self, waiter: Waiter, tier: Tier, call: Call) -> None:
        """Put an uncharged waiter in the queues of other limits."""
        old_queue = self.waiters[waiter]
        try:
            self.leave(waiter)
            waiter.tier, waiter.call = tier, call
            self.enter(waiter, QUEUED)
        except BaseException:  # It may be another thread's, which `rebuild` must not lose.
            self.waiters[waiter], waiter.phase, old_queue.index = old_queue, QUEUED, 0
            raise
        waiter.wakeup.wake()

    def refused(self, waiter: Waiter, turn: Turn) -> None:
        """The backend has refused an ASKING waiter, which now sleeps or goes back in the queue."""
        (queue, count_queue), binding = self.of(waiter), turn.binding
        if turn.claim:
            self._note_claim(waiter, turn)
        if queue.uncharged_before(waiter):  # Only the first of a key queue sleeps.
            count_queue.width = 1
            return self.move(waiter, QUEUED)

        if binding != queue.index:  # Another count holds it up now.
            count_queue.wake_overdue()
            self._detach(queue)
            count_queue = self._attach(queue, binding, waiter.call.terms.weight)
        # A key queue that is new to this count must not jump those that wait here already.
        has_had_its_wait = binding in queue.stood_in or count_queue.backlog == queue.owed[binding]
        may_sleep = bool(turn.claim) and has_had_its_wait
        tags = turn.tags[binding] if may_sleep else None
        its_tenant_is_next = count_queue.refused(queue, waiter, tags, turn.spare)
        if may_sleep and its_tenant_is_next:
            queue.stood_in |= {binding}
            self.move(waiter, SLEEPING)
        else:
            self.move(waiter, QUEUED)

    def admitted(self, waiter: Waiter, turn: Turn | None, width: int) -> None:
        """The backend has charged an ASKING waiter, and dropped its claims."""
        queue, count_queue = self.of(waiter)
        waiter.claimed = {}
        self._withdraw(waiter)
        count_queue.width = width
        if turn:
            queue.next_tags = turn.tags
        count_queue.admitted(queue, waiter, turn.tags[queue.index] if turn else None)
        self.move(waiter, BOOKED)

    def hold_claim(self, waiter: Waiter, claim: int) -> None:
        if claim != waiter.claim:
            waiter.claim = claim
            self._backend.watch(claim, waiter.notify)

    def places_of(self, waiter: Waiter) -> tuple[Place | None, ...]:
        queue, count_queue = self.of(waiter)
        if count_queue.is_untried(queue):
            return ()  # It asks as a newcomer does.
        places: list[Place | None] = [None] * len(queue.keys)
        for index in queue.stood_in.union(waiter.claimed):
            tag, virtual_time = waiter.claimed.get(index) or queue.next_tags[index] or (None, 0.0)
            owed, weight = queue.owed[index], waiter.call.terms.weight
            places[index] = Place(tag, virtual_time, owed, weight, claimed=True)
        places[queue.index] = place = count_queue.place_of(queue, waiter, waiter.tag)
        count_queue.reported_backlog = place.backlog
        return tuple(places)

    def forecast(self, waiter: Waiter, mark: list[int]) -> tuple[Costs, tuple[Place | None, ...]]:
        """For each limit, the cost before a queued waiter in this process, and its place."""
        queue, count_queue = self.of(waiter)
        ahead = queue.ahead_of(mark)
        ahead[queue.index], tag = count_queue.forecast(queue, waiter, ahead[queue.index])
        for priority, other in self.by_count[count_queue.count].items():
            if priority > count_queue.priority:
                ahead[queue.index] += other.backlog
        places: list[Place | None] = [None] * len(ahead)
        places[queue.index] = count_queue.place_of(queue, waiter, tag)
        return tuple(ahead), tuple(places)

    def drop_abandoned(self, count_queue: CountQueue) -> None:
        """If a queue is stuck behind an event loop that closed without cancelling, clear it."""
        first = next(iter(count_queue.front), None) or count_queue.next_up()
        if first is None and count_queue.size:
            first = next(iter(self.waiters))
        if first and first.wakeup.abandoned:
            for waiter in [each for each in self.waiters if each.wakeup.abandoned]:
                self.leave(waiter)

    def rebuild(self) -> None:
        """Make the index again, from each waiter and its phase. All of them then look again."""
        waiters = [(each, each.phase, self.waiters[each].index) for each in self.by_arrival()]
        self.clear()
        for waiter, phase, binding in waiters:
            if phase is OUTSIDE:
                self._withdraw(waiter)
            else:
                waiter.tag = None
                self.enter(waiter, phase, binding)
                waiter.notify()

    def clear(self) -> None:
        """Forget every waiter, with no word to the backend."""
        for waiter in self.waiters:
            waiter.phase = OUTSIDE
        for index in self.waiters, self.count_queues, self.by_keys, self.by_count, self.sizes:
            index.clear()
        self.sleepers = 0

    def _restore_order(self, queue: KeyQueue, waiter: Waiter) -> None:
        """This waiter must wait, so later ones of its key queue that are ahead must go back."""
        for later in queue.active.copy():
            if later.arrival > waiter.arrival and later.phase is SLEEPING:
                self.move(later, QUEUED)
        for later in reversed(queue.admitted):
            if later.arrival < waiter.arrival:
                break
            later.wakeup.wake()

    def _note_claim(self, waiter: Waiter, turn: Turn) -> None:
        if turn.claim != waiter.claim and waiter.wakeup.is_thread:
            waiter.has_news = True  # Its backend may have only just begun to listen.
        self.hold_claim(waiter, turn.claim)
        waiter.claimed = {index: tags for index, tags in enumerate(turn.tags) if tags}
        waiter.rank = turn.rank

    def _withdraw(self, waiter: Waiter) -> None:
        if not waiter.claim:
            return
        self._backend.unwatch(waiter.claim)
        claims = [Withdraw(i, waiter.call.keys[i], waiter.claim) for i in waiter.claimed]
        waiter.claim, waiter.claimed, waiter.rank = 0, {}, None
        if claims:
            waiter.tier.gate.withdraw(claims)

    def _open_key_queue(self, keys: Keys, caller: Caller, tenant: StoredKey | None) -> KeyQueue:
        groups = self.by_keys.setdefault(keys, {})
        group = groups.get(caller) or groups.setdefault(caller, KeyGroup(keys, caller))
        queue = group.by_tenant[tenant] = KeyQueue(group, tenant)
        return queue

    def _drop_key_queue(self, queue: KeyQueue) -> None:
        self._detach(queue)
        del queue.group.by_tenant[queue.tenant]
        if not queue.group.by_tenant:
            del self.by_keys[queue.keys][queue.caller]
            if not self.by_keys[queue.keys]:
                del self.by_keys[queue.keys]

    def _attach(self, queue: KeyQueue, index: int, weight: float) -> CountQueue:
        limit, priority = queue.caller.policy.limits[index], queue.caller.priority
        count = CountId.of(limit, queue.keys[index])
        by_priority = self.by_count.setdefault(count, {})
        if priority not in by_priority:
            by_priority[priority] = CountQueue(count, priority, limit)
        count_queue = self.count_queues[queue] = by_priority[priority]
        queue.index, queue.is_untried = index, count_queue.limit != limit
        count_queue.add(queue, weight)
        return count_queue

    def _detach(self, queue: KeyQueue) -> None:
        count_queue = self.count_queues.pop(queue)
        for waiter in queue.active:
            count_queue.give_back_turn(queue, waiter)
        count_queue.remove(queue)
        if count_queue.size:
            count_queue.wake_next()
        else:
            del self.by_count[count_queue.count][count_queue.priority]
            if not self.by_count[count_queue.count]:
                del self.by_count[count_queue.count]
