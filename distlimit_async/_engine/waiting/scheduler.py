"""Which of this process's waiters may ask the backend, and when. Nothing here sleeps.

    QUEUED ──> ASKING ──> BOOKED ──> ADMITTED      From any phase a waiter may leave: it has gone
      ^         │  ^                               ahead, is cancelled, has missed its deadline,
      └─────────┤  │                               or has met an error.
                v  │
              SLEEPING

Each waiter runs its own loop (wait.py), which moves it on by the steps of this module. These
invariants hold after every step, and tests/waiting/invariants.py checks that they do:

1. Each waiter is in one *key queue*, with the others of its limits, keys, priority and tenant, in
   order of arrival. None sleeps while an earlier one is queued or asleep.
2. Each key queue is in one *count queue*: that of the count that last refused it. So 200 users
   behind one shared limit make one queue, and a user behind their own limit is in nobody's way.
3. A count queue's *front* is its waiters that are ASKING, SLEEPING or BOOKED. Only they talk to
   the backend. While one sleeps, only a call that might pass without delaying it is let in.
4. A waiter holds a claim only while it is ASKING or SLEEPING, and the backend can then wake it.
5. No queue is stuck: the waiter that may ask next has been woken.
6. What a queue says is owed is the cost of its waiters that are not yet charged.
7. An empty queue is dropped, and with it all that was known of its keys and tenants.
"""

import functools
import itertools
import secrets
from _thread import RLock
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from distlimit_async._core.forks import restart_after_fork
from distlimit_async._core.policy import Policy
from distlimit_async._core.rules.claims import POLL
from distlimit_async._core.rules.standing import OVERDUE
from distlimit_async._engine.in_force import InForce
from distlimit_async._engine.tier import Tier
from distlimit_async._engine.waiting.booking import booking_for, has_spare_slots
from distlimit_async._engine.waiting.pacing import Pacing
from distlimit_async._engine.waiting.queues import Queues
from distlimit_async._engine.waiting.waiter import (
    ADMITTED,
    ASKING,
    BOOKED,
    QUEUED,
    SLEEPING,
    Waiter,
    arrivals,
)
from distlimit_async.backends.base import Backend
from distlimit_async.calls import Answer, Call, Costs, Limit, Terms
from distlimit_async.errors import BackendUnavailable
from distlimit_async.strategies.learning import CALL
from distlimit_async.units import FOREVER, MAX_USED, MILLISECOND, MINUTE, SECOND

_LONGEST_OUTAGE = 5 * SECOND  # the longest outage through which waiters keep their places
_OUTAGE_RETRY = 100 * MILLISECOND
_LOOK_EVERY = 700 * MILLISECOND  # so that waiters are judged again within a second of a change

P = ParamSpec("P")
T = TypeVar("T")


def step(
    method: Callable[Concatenate["Scheduler", P], T],
) -> Callable[Concatenate["Scheduler", P], T]:
    """A step runs under the lock. It raises nothing of its own, so an exception is an interrupt,
    such as Ctrl-C, which may have left the queues half changed. They are then made again.
    """

    @functools.wraps(method)
    def locked(self: "Scheduler", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            try:
                return method(self, *args, **kwargs)
            except BaseException:
                self._queues.rebuild()
                raise

    return locked


class Scheduler:
    """The waiters of one limiter and its tiers, which to the backend are one process."""

    def __init__(self, backend: Backend, max_waiters: int | None, in_force: InForce) -> None:
        self.clock, self.pacing, self.in_force = backend.clock, Pacing(backend.clock), in_force
        self._is_shared = backend.does_io
        self._lookout: Waiter | None = None  # It reads the limiter's record, if no call has lately.
        self.looked_at = -FOREVER
        self._max_waiters, self._queues = max_waiters, Queues(backend)
        self.waiters = self._queues.waiters.keys()  # It may be tested without the lock.
        self._outage_since: int | None = None
        self.spans_loops = False  # Its waiters are on several event loops, of which one may close.
        self._loop_id = 0
        self._has_choices = False  # Some calls may wait in several queues.
        self._closed_at = 0  # Calls that came before the backend was closed do not wait.
        self._start_afresh()
        restart_after_fork(self)

    def size(self, policy: Policy) -> int:
        if not self._has_choices:
            return self._queues.sizes[policy]
        return len({each.arrival for each in [*self.waiters] if each.tier.policy == policy})

    # What becomes of a new call.

    @step
    def must_queue(self, policy: Policy, call: Call) -> bool:
        """Whether the call goes to the back of a queue, without asking the backend first."""
        may_queue = call.terms.waits and not call.is_oversized
        return may_queue and self._is_behind(policy, call) and not self._is_full(policy, call)

    @step
    def turns_away(self, policy: Policy, call: Call) -> bool:
        """Whether the call is behind waiters, and cannot join them."""
        if call.terms.waits:
            return self._is_full(policy, call) and self._is_behind(policy, call)
        return bool(self.owed_before(policy, call))

    @step
    def owed_before(self, policy: Policy, call: Call) -> Costs:
        """The cost of the waiters that a call must not overtake; empty if there are none."""
        queues = self._queues
        for group in queues.key_groups_before(policy, call)[:1]:
            queues.drop_abandoned(queues.count_queues[next(iter(group.by_tenant.values()))])
        owed = zip(*(group.owed for group in queues.key_groups_before(policy, call)), strict=True)
        return tuple(min(sum(costs), MAX_USED) for costs in owed)

    def must_wait(self, tier: Tier, call: Call, answer: Answer, arrival: int) -> bool:
        """Whether the backend's first answer leads to a wait, rather than being the last word."""
        if not answer.allowed:
            is_in_time = answer.turn is not None and answer.known_wait <= call.terms.max_wait
            return is_in_time and not self._is_full(tier.policy, call)
        if answer.turn and answer.turn.delay:
            return True  # It is booked.
        return bool(self.waiters) and self._has_overtaken(tier.policy, call, arrival)

    # The steps of a waiter's loop, in their usual order.

    @step
    def enter(self, waiter: Waiter, answer: Answer | None) -> bool:
        """Return False if another thread has taken the last place since the caller looked."""
        is_charged = answer is not None and answer.allowed
        if not is_charged and self._is_full(waiter.tier.policy, waiter.call):
            return False
        binding = answer.turn.binding if answer and answer.turn and not is_charged else None
        loop = waiter.wakeup.loop
        self._has_choices = waiter.is_one_of_several or (self._has_choices and bool(self.waiters))
        self.spans_loops = bool(self.waiters) and (self.spans_loops or id(loop) != self._loop_id)
        self._loop_id = id(loop)
        self._queues.enter(waiter, QUEUED if answer is None else ASKING, binding)
        return True

    @step
    def begin_asking(self, waiter: Waiter, now: int) -> Call | None:
        """If the waiter may ask now, return its call with the terms on which it does."""
        self._follow_update(waiter)
        if self.spans_loops and waiter in self.waiters:
            self._queues.drop_abandoned(self._queues.of(waiter)[1])
        if waiter.error is None and waiter.arrival < self._closed_at:
            waiter.error = BackendUnavailable("the backend was closed while the call waited")
        if waiter.error is not None or not self._may_ask(waiter, now):
            return None
        if waiter.phase is QUEUED:
            waiter.answered_at = now
        elif now > waiter.ask_at + OVERDUE:
            waiter.overslept = True
        if not waiter.claim and self._needs_own_claim(waiter):
            self._queues.hold_claim(waiter, next(self._claim_ids))
        waiter.has_news, waiter.owed_at_entry = False, None
        waiter.ask_at = waiter.asked_at = now
        self._queues.move(waiter, ASKING)
        return waiter.call.with_terms(self._terms_for(waiter, now))

    @step
    def rides_out(self, waiter: Waiter, outage: BackendUnavailable) -> bool:
        """Have the waiter ask again shortly, unless the outage is too long for that."""
        now = self.clock.steady()
        since = self._outage_since = now if self._outage_since is None else self._outage_since
        time_left = min(since + _LONGEST_OUTAGE - now, waiter.time_left(now))
        if time_left <= 0 or outage._may_have_run:  # To send it again could charge it twice.
            return False
        waiter.ask_at, waiter.overslept = now + min(_OUTAGE_RETRY, time_left), True
        is_first = not self._queues.waiters[waiter].uncharged_before(waiter)
        self._queues.move(waiter, SLEEPING if is_first else QUEUED)
        return True

    def answered(self, waiter: Waiter) -> None:
        self._outage_since = None
        self.pacing.measured(self.clock.steady() - waiter.asked_at)

    @step
    def refused(self, waiter: Waiter, denial: Answer, terms: Terms) -> None:
        # The pause counts from the backend's answer. That may have been held up on its way, by a
        # busy event loop or by a test that moved its clock, until the claim or the turn is past.
        latest_answer = waiter.ask_at + (POLL if self.clock.is_real else 0)
        turn, now = denial.turn, min(self.clock.steady(), latest_answer)
        assert turn is not None  # as its terms say that it waits
        horizon = 0 if denial.blocked else terms.horizon
        self._queues.waiters[waiter].has_spare_slots = has_spare_slots(denial)
        self._queues.refused(waiter, turn)
        if not horizon and not denial.blocked and booking_for(waiter, self._queues).is_allowed:
            horizon = min(self.pacing.horizon, max(turn.delay - 1, 0))  # It can be, next time.
        pause, waiter.backoff = self.pacing.pause(turn, horizon, waiter.backoff)
        waiter.ask_at = now + min(pause, waiter.time_left(now))
        waiter.answered_at, waiter.overslept = now, False

    @step
    def admitted(self, waiter: Waiter, answer: Answer, due: int) -> int:
        """The waiter is charged as of `due`. Return when it is to make way for the next."""
        queue, count_queue = self._queues.of(waiter)
        queue.has_spare_slots = has_spare_slots(answer)
        booked_ahead = answer.turn.delay if answer.turn else 0
        status, cost = answer.statuses[queue.index], max(queue.cost_of(waiter), 1)
        room, strategy = status.remaining // cost, status.limit.strategy
        width = 1
        if room or booking_for(waiter, self._queues).is_allowed:
            rate = answer.rate(queue.index, status)
            spacing = cost * strategy.span / (rate / CALL if rate else max(strategy.limit, 1))
            tenants = count_queue.tenants
            width = self.pacing.width(count_queue.width, booked_ahead, room, spacing, tenants)
        self._queues.admitted(waiter, answer.turn, width)
        stays = booked_ahead > 0 and count_queue.could_miss_turn(queue, in_a_burst=room > 0)
        return due if stays else due - self.pacing.lead

    @step
    def may_go(self, waiter: Waiter, now: int, make_way_at: int, due: int) -> bool:
        """Whether a charged waiter goes ahead. It is QUEUED again if an earlier one must wait."""
        queue = self._queues.waiters[waiter]
        earlier = queue.uncharged_before(waiter)
        if any(each.phase is not ASKING for each in earlier):
            self._queues.move(waiter, QUEUED)
            return False
        if waiter.phase is BOOKED and now >= make_way_at:
            self._queues.move(waiter, ADMITTED)
        return now >= due and not earlier and queue.admitted[0] is waiter

    @step
    def leave(self, waiter: Waiter) -> None:
        self._queues.leave(waiter)
        if not self.waiters:
            self._outage_since = self._lookout = None
        elif waiter is self._lookout:
            self._lookout = next(reversed(self.waiters))  # The newest is likely to stay longest.
            self._lookout.wakeup.wake()

    def next_look(self, waiter: Waiter) -> int | None:
        """When the waiter is to look for changes to the amounts, if that falls to it."""
        if self._is_shared and self._lookout not in self.waiters:
            self._lookout = waiter
        if waiter is not self._lookout:
            return None
        return max(waiter.tier.register.checked_at, self.looked_at) + _LOOK_EVERY

    @step
    def newly_long_wait(self, waiter: Waiter, answer: Answer | None) -> tuple[Limit, int] | None:
        """The limit and the expected wait, for a count queue's first waiter with over a minute.

        Nobody knows the wait for a slot, so that is 0, and comes once the minute has passed.
        """
        if waiter not in self.waiters or (queues := self._queues.of(waiter))[1].has_long_wait:
            return None
        (queue, count_queue), now = queues, self.clock.steady()
        in_force = self.in_force.known(waiter.tier, queue.keys).tier.policy.limits[queue.index]
        strategy, wait = in_force.strategy, answer.known_wait if answer else 0
        if not strategy.is_leased:  # Those before it take their time too.
            behind = max(count_queue.backlog - strategy.capacity, 0)
            wait = max(wait, behind * strategy.span // max(strategy.limit, 1))
        has_waited = strategy.is_leased and now - waiter.since > MINUTE
        if not has_waited and not MINUTE < wait <= waiter.time_left(now):
            return None
        count_queue.has_long_wait = True
        return queue.limit, 0 if has_waited else wait

    # The steps of a queued waiter that has a deadline.

    @step
    def forecast(self, waiter: Waiter, mark: list[int]) -> Call | None:
        """A call that asks how long it would wait behind those before it; None if it has moved."""
        if waiter.phase is not QUEUED or waiter.owed_at_entry is not mark:
            return None
        ahead, places = self._queues.forecast(waiter, mark)
        terms = waiter.call.terms._replace(horizon=0, ahead=ahead, places=places)
        return waiter.call.with_terms(terms)

    @step
    def discount(self, waiter: Waiter) -> None:
        if queue := self._queues.waiters.get(waiter):
            queue.discount(waiter)

    @step
    def is_catching_up(self, waiter: Waiter, now: int) -> bool:
        """Whether those before it have overslept too. If so, it is woken when one is refused."""
        if waiter.phase is not QUEUED:
            return False
        _, count_queue = self._queues.of(waiter)
        self._queues.drop_abandoned(count_queue)
        if any(now < each.ask_at and not each.has_news for each in count_queue.sleepers):
            return False
        count_queue.overdue.append(waiter)
        return True

    # What happens to all of them.

    @step
    def limits_changed(self) -> None:
        """Put the waiters of an updated limiter in the queues of its new limits."""
        for waiter in self._queues.by_arrival():
            if waiter.phase in (QUEUED, SLEEPING):
                self._follow_update(waiter)

    @step
    def amounts_changed(self) -> None:
        """Have every waiter that has been refused, or may be about to be, ask again."""
        for count_queue in set(self._queues.count_queues.values()):
            for waiter in count_queue.front:
                waiter.notify()

    @step
    def dismiss(self) -> None:
        """Fail every waiter that is not yet charged, because the backend is closing."""
        self._closed_at = next(arrivals)
        for waiter in self._queues.by_arrival():
            waiter.wakeup.wake()

    def _is_full(self, policy: Policy, call: Call) -> bool:
        if self._max_waiters is None:
            return False
        return len(self._queues.key_queue(policy, call) or ()) >= self._max_waiters

    def _is_behind(self, policy: Policy, call: Call) -> bool:
        """Whether there is a queue that a call which waits belongs at the back of."""
        queues = self._queues
        if policy.is_suspended_for(call.costs):
            return False  # so that it is denied at once
        if own := queues.key_queue(policy, call):
            queues.drop_abandoned(queues.count_queues[own])
            if len(own):
                return True
        for _, busy in list(queues.count_queues_before(policy, call)):
            queues.drop_abandoned(busy)
            if busy.backlog:
                return True
        return False

    @step
    def _has_overtaken(self, policy: Policy, call: Call, arrival: int) -> bool:
        """Whether an earlier call of the same key queue has begun to wait since this one asked."""
        queue = self._queues.key_queue(policy, call) if call.terms.waits else None
        firsts = queue.admitted[:1] + queue.active[:1] + queue.queued[:1] if queue else []
        return any(each.arrival < arrival for each in firsts)

    def _may_ask(self, waiter: Waiter, now: int) -> bool:
        if waiter.phase is SLEEPING:
            return waiter.has_news or now >= waiter.ask_at
        _, count_queue = self._queues.of(waiter)
        return count_queue.next_up() is waiter

    def _needs_own_claim(self, waiter: Waiter) -> bool:
        """Whether it must get a claim if it is refused, even where its process has one already.

        That holds for the first of a count queue, and for a call that several counts hold up.
        """
        queue, count_queue = self._queues.of(waiter)
        if not queue.active and queue.stood_in - {queue.index}:
            return True
        return all(each.phase is BOOKED for each in count_queue.front)

    def _terms_for(self, waiter: Waiter, now: int) -> Terms:
        time_left, booking = max(waiter.time_left(now), 0), booking_for(waiter, self._queues)
        return waiter.call.terms._replace(
            max_wait=time_left,
            horizon=min(self.pacing.horizon, time_left) if booking.is_allowed else 0,
            book_on=booking.only_on,
            linger=self.pacing.linger,
            poll=self.pacing.poll(self._queues.sleepers),
            late=now - waiter.answered_at if waiter.overslept else 0,
            claim=waiter.claim,
            rank=waiter.rank,
            places=self._queues.places_of(waiter),
        )

    def _follow_update(self, waiter: Waiter) -> None:
        tier = waiter.limiter._tier
        if tier is waiter.tier or waiter.error is not None:
            return
        if tier.policy == waiter.tier.policy:  # as when settings are reloaded: it keeps its place
            waiter.tier = tier
            return
        try:
            call = waiter.call_under(tier)
            self.in_force.check_size(self.in_force.known(tier, call.keys), call)
        except (TypeError, ValueError) as error:
            waiter.fail(error)
            return self._queues.leave(waiter)
        self._queues.move_to_tier(waiter, tier, call)

    def _start_afresh(self) -> None:
        self._lock = RLock()
        self.owner = 1 + secrets.randbelow(10**12)
        self._claim_ids = itertools.count(1 + secrets.randbits(46))
        for waiter in self.waiters:  # Of a parent's waiters, only greenlets live on in a child.
            waiter.is_inherited = True
            if waiter.wakeup.is_thread:
                waiter.wakeup.wake()
        self._queues.clear()
