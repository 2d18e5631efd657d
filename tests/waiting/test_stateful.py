"""Random arrivals, cancellations and clock steps: nobody is stranded, no quota leaks, and the
limit holds.
"""

import asyncio
import uuid
from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from distlimit_async import (
    AsyncLimiter,
    FixedWindow,
    LeakyBucket,
    MemoryBackend,
    RateLimitExceeded,
    RedisBackend,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async.testing import ManualClock
from tests.properties.model import micros, model_of
from tests.support.timeline import START
from tests.waiting.crowd import BookingClock, Crowd

KINDS = [TokenBucket, LeakyBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]
METER = SlidingWindowLog(10**9, 86_400)  # It never binds, and so shows what stayed charged.
TICK = 0.05  # Every turn falls on a tick, or is served at the next.
some = st.integers(0, 10**6)


class Waiting(RuleBasedStateMachine):
    """Two processes, three users, and a limit for each user beside one that they share."""

    def __init__(self, url, clock):
        super().__init__()
        self.runner = asyncio.Runner()
        backend = RedisBackend(url, clock=clock, timeout=30) if url else MemoryBackend(clock=clock)
        self.crowd, self.calls = Crowd(backend), {}

    def act(self, action=lambda: None, seconds=0, step=TICK):
        async def main():
            action()
            await self.crowd.run(seconds, step)

        self.runner.run(main())

    @initialize(shared=st.sampled_from(KINDS), own=st.sampled_from(KINDS))
    def build(self, shared, own):
        self.limits = {"org": shared(4, 1), "user": own(4, 2)}
        name, limits = uuid.uuid4().hex, self.limits | {"meter": METER}
        self.processes = [AsyncLimiter(limits, self.crowd.backend, name=name) for _ in range(2)]

    @rule(
        process=st.integers(0, 1),
        user=st.sampled_from("abc"),
        costs=st.lists(st.integers(1, 4), min_size=1, max_size=3),
        max_wait=st.sampled_from([None, None, None, 0, 0.5, 3]),
    )
    def arrive(self, process, user, costs, max_wait):
        def add():
            for cost in costs:
                self.calls[name := len(self.calls)] = process, user, cost, self.crowd.now, max_wait
                key = {"org": "acme", "user": user, "meter": user}
                price = dict.fromkeys(key, cost)
                self.crowd.add(name, self.processes[process], key, cost=price, max_wait=max_wait)

        self.act(add)

    @rule(which=some, as_the_clock_moves=st.booleans())
    def cancel(self, which, as_the_clock_moves):
        def strike():
            self.crowd.clock.advance(TICK * as_the_clock_moves)
            if waiting := self.waiting():
                self.crowd.tasks[waiting[which % len(waiting)]].cancel()

        self.act(strike)

    @rule(ticks=st.integers(1, 15))
    def step(self, ticks):
        self.act(seconds=ticks * TICK)

    def waiting(self):
        return [name for name, task in self.crowd.tasks.items() if not task.done()]

    @invariant()
    def nobody_outstays_max_wait_or_is_miscounted(self):
        assert sum(limiter.waiters for limiter in self.processes) == len(self.waiting())
        for name in self.waiting():
            *_, arrived, max_wait = self.calls[name]
            assert max_wait is None or self.crowd.now <= arrived + max_wait + 1e-9
        assert all(type(error) is RateLimitExceeded for _, error in self.crowd.failed.values())

    def teardown(self):
        try:
            if hasattr(self, "processes"):
                self.nobody_is_stranded()
                self.the_limits_held_and_order_was_kept()
                self.no_quota_leaked()
        finally:
            self.runner.close()

    def nobody_is_stranded(self):
        for _ in range(len(self.waiting())):
            if before := len(self.waiting()):
                self.act(seconds=6, step=0.25 if self.crowd.clock.horizon == 0 else TICK)
                assert len(self.waiting()) < before

    def the_limits_held_and_order_was_kept(self):
        models, lines = {}, defaultdict(list)
        for name, at in self.crowd.served.items():
            process, user, cost, *_ = self.calls[name]
            lines[process, user].append(name)
            now = micros(START) + micros(at)
            # A booked waiter is seen up to a tick after the instant at which it was charged.
            slack = micros(TICK) if self.crowd.clock.horizon else 0
            for limit, key in ("org", ""), ("user", user):
                model = models.setdefault((limit, key), model_of(self.limits[limit]))
                assert model.retry_after(now, cost) <= slack, (name, limit)
                model.charge(now, cost)
        assert all(a < b for names in lines.values() for a, b in pairwise(names)), lines

    def no_quota_leaked(self):
        for user in "abc":
            spent = sum(self.calls[n][2] for n in self.crowd.served if self.calls[n][1] == user)
            decision = self.runner.run(self.processes[0].peek(user))
            assert decision.limits["meter"].remaining == METER.limit - spent


@pytest.mark.parametrize("clock_kind", [ManualClock, BookingClock])
@pytest.mark.parametrize("on_redis", [False, True], ids=["memory", "redis"])
def test_waiting(request, on_redis, clock_kind):
    url = request.getfixturevalue("redis_url") if on_redis else None
    examples = settings().max_examples // (3 if on_redis else 1)
    chosen = settings(max_examples=examples, stateful_step_count=25)
    run_machine(lambda: Waiting(url, clock_kind(START)), settings=chosen)


def test_two_processes_do_not_swap_claims_for_ever(redis_url):
    """Each comes to hold the claim that the other needs, and both ask in the same round trip."""
    waiting = Waiting(redis_url, ManualClock(START))
    waiting.build(LeakyBucket, LeakyBucket)
    for process, costs in (0, [1]), (0, [1, 2]), (1, [1, 2]):
        waiting.arrive(process, "a", costs, None)
    for which in 0, 1:
        waiting.cancel(which, False)
    for process, user, costs in (0, "c", [1]), (1, "c", [1]), (0, "b", [1, 2]):
        waiting.arrive(process, user, costs, None)
    waiting.teardown()
    assert len(waiting.crowd.served) == 7
