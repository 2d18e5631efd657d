"""How a call stands on one count: how long it must wait, given the others in the queue.

1. A call must fit after the claims before it, but for those that it would not delay.
2. It must also leave room for their processes' further calls, up to their fair share. If only
   that holds it back it is *yielding*, and asks again soon.
3. If everything would fit within the horizons of all, it may go first, since the others can
   still be booked. Otherwise each turn would wait for a round trip from the process it falls to.
"""

from bisect import bisect_left
from math import inf

from distlimit_async._core.rules.count import Count
from distlimit_async._core.rules.queue import JUDGED_CLAIMS, Claim, Queue
from distlimit_async.calls import Place, Rank, Terms
from distlimit_async.units import MAX_USED, SECOND

OVERDUE = SECOND // 10  # a claim that is later than this no longer reserves a share


class Standing:
    """The judgement of one call on one count."""

    # What a count with no queue says.
    behind = False  # others go first
    yielding = False
    tag = virtual_time = 0.0
    tenant_tag = -inf  # where its tenant stands by the store's record
    place: Place | None = None
    claims_ahead: tuple[Claim, ...] | list[Claim] = ()  # the claims that go first
    unjudged = 0  # how many more do, in a long queue; each counts as the queue's mean cost
    before = 0  # the cost of them all

    def __init__(self, count: Count, cost: int, terms: Terms) -> None:
        self.count, self.cost = count, cost
        index = count.stored.index
        self._own_ahead = terms.ahead[index] if terms.ahead else 0
        # `wait` is the estimate that users see. `least_wait` is certain, so a waiter sleeps by it.
        self.wait, self.remaining = count.check(cost, self._own_ahead)
        self.least_wait = self.wait_alone = self.wait
        self.had_queue = count.queue is not None
        if terms.waits:
            self.place = terms.places[index] if terms.places else None
            self._find_tag(terms)
        if count.queue is not None and cost:
            self._queue_up(count.queue, terms)
        self.reset = count.reset_after()
        self.blocked_for = count.blocked_for()
        if block := self.blocked_for:
            self.wait, self.least_wait = max(self.wait, block), max(self.least_wait, block)
            self.remaining, self.reset = 0, max(self.reset, block)

    @property
    def waits_for_slots(self) -> bool:
        """Whether nobody can tell how long its wait is."""
        return self.count.stored.strategy.is_leased and not self.blocked_for

    @property
    def claimed(self) -> bool:
        return self.place is not None and self.place.claimed

    def _find_tag(self, terms: Terms) -> None:
        """Also takes the call's own claim and placeholder out of this copy of the queue."""
        count, place = self.count, self.place
        virtual_time = place.virtual_time if place else 0.0
        if count.queue is not None:
            virtual_time = max(virtual_time, count.queue.virtual_times.get(terms.priority, 0.0))
            count.queue.withdraw(terms.claim)
            placeholder = count.queue.take_placeholder(terms.owner, terms.priority)
            if placeholder and terms.tenant is None:
                self.tenant_tag = placeholder.tag
        if terms.tenant is not None:
            share = count.stored.shares.states.get((count.key, terms.priority, terms.tenant))
            _, lapse, tag, virtual_time_then = share or (0, 0, 0.0, 0.0)
            if lapse > count.now:
                self.tenant_tag, virtual_time = tag, max(virtual_time, virtual_time_then)
        self.virtual_time = virtual_time
        if place is not None and place.tag is not None:
            self.tag = place.tag
        else:
            self.tag = max(virtual_time, self.tenant_tag)

    def _queue_up(self, queue: Queue, terms: Terms) -> None:
        count, cost = self.count, self.cost
        tag = self.tag if terms.waits else inf  # A call that does not wait is last in its priority.
        self.claims_ahead = self._would_delay(self._claims_before(queue, tag, terms), tag, terms)
        # What goes first: for certain, by the known backlogs, and if more calls keep coming.
        certain = self._own_ahead
        if self.unjudged:
            mean_cost = sum(claim.cost for claim in queue.claims) // len(queue.claims)
            certain += self.unjudged * mean_cost
        likely = most = certain
        horizon, shortfall = terms.horizon, 0
        for claim in self.claims_ahead:
            share = max(claim.cost, _share(claim.priority, claim.tag, claim.weight, tag, terms))
            until_due = claim.due_at - count.now
            is_due = -OVERDUE - terms.late <= until_due <= self.wait_alone + terms.horizon
            certain += claim.cost
            likely += min(share, claim.backlog)
            most += share if terms.waits and is_due else min(share, claim.backlog)
            horizon = min(horizon, claim.horizon)
            if self.place is not None:
                # A waiter with a smaller limit needs the usage to fall further than this one does.
                shortfall = max(shortfall, count.stored.strategy.capacity - claim.capacity)
        for each in queue.placeholders:
            if each.priority >= terms.priority and not (terms.ahead and each.owner == terms.owner):
                share = _share(each.priority, each.tag, each.weight, tag, terms)
                expected = terms.waits and (each.priority == terms.priority or each.backlog > 0)
                likely += min(share, each.backlog)
                most += share if expected else min(share, each.backlog)
        self.before = certain
        if most == self._own_ahead:
            return
        wait, remaining = count.check(cost, most + shortfall)
        if wait <= horizon:
            self.remaining = remaining
            return
        self.behind, self.remaining = True, 0
        self.least_wait = count.wait(cost, certain)
        self.yielding = self.least_wait <= horizon
        self.wait, remaining = count.check(cost, likely + shortfall)
        if self.wait:
            self.remaining = remaining
        self.wait = max(self.wait, 1)

    def _claims_before(self, queue: Queue, tag: float, terms: Terms) -> list[Claim]:
        if self.claimed and terms.rank is not None:
            own: tuple[int, Rank, int] = -terms.priority, terms.rank, terms.claim
            return queue.claims[: bisect_left(queue.claims, own, key=Claim.sort_key)]
        return queue.claims[: queue.place_for(terms.priority, tag)]

    def _would_delay(self, claims: list[Claim], tag: float, terms: Terms) -> list[Claim]:
        """Leave out each claim whose turn comes after this call's and is no later for it."""
        count, cost = self.count, self.cost
        delayed: list[Claim] = []
        ahead, wait = self._own_ahead, self.wait_alone
        for index, claim in enumerate(claims):
            if len(delayed) == JUDGED_CLAIMS:
                self.unjudged = len(claims) - index
                break
            if terms.ahead and claim.owner == terms.owner:
                continue  # `ahead` counts this process's waiters already.
            until_ready = claim.ready_at - count.now
            if delayed and wait:  # The call waits anyway, so a rough answer will do.
                if until_ready <= wait:
                    delayed.append(claim)
                continue
            turn, followers = count.wait(claim.cost, ahead), 0
            if until_ready > turn and terms.passes_stalled:
                continue
            if until_ready > turn:
                # Another count holds it up. The calls that will go with it keep their share too.
                share = _share(claim.priority, claim.tag, claim.weight, tag, terms)
                turn, followers = until_ready, max(min(share, claim.backlog) - claim.cost, 0)
            later_turn = count.wait(claim.cost, ahead + followers + cost)
            # The wait for a slot is only a hint, so any slot that it needs may be what delays it.
            needs_slots = count.stored.strategy.is_leased and later_turn >= max(until_ready, 1)
            if turn <= wait or later_turn > turn or needs_slots:
                delayed.append(claim)
                ahead += claim.cost
                wait = count.wait(cost, ahead)
        return delayed


def _share(priority: int, tag: float, weight: float, own_tag: float, terms: Terms) -> int:
    """The cost that another process may have before the caller, if it wants that much."""
    if priority > terms.priority:
        return MAX_USED
    return int(min(max(own_tag - tag, 0.0) * weight, MAX_USED))
