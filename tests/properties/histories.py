"""Generated strategies and histories, over the whole stated range, and a player for them."""

import asyncio
import functools
import uuid
from contextlib import asynccontextmanager, nullcontext
from datetime import timedelta
from typing import NamedTuple

import pytest
from hypothesis import strategies as st

from distlimit_async import (
    AsyncLimiter,
    CalendarWindow,
    FixedWindow,
    LeakyBucket,
    MemoryBackend,
    RateLimitExceeded,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)
from distlimit_async._engine.following import Report
from distlimit_async.testing import ManualClock
from tests.properties.model import SECOND, micros
from tests.support.following import follow
from tests.support.stores import backend_on
from tests.support.timeline import START, resized

MOST = 10**12
DAY = 86_400 * SECOND
YEAR = 366 * DAY
ZONES = ["UTC", "Europe/Paris", "America/Santiago", "America/Havana", "Australia/Lord_Howe"]

amounts = st.one_of(
    st.integers(1, 20),
    st.integers(1, MOST),
    st.integers(0, 10**6).map(lambda less: MOST - less),
)
periods = st.one_of(
    st.sampled_from([SECOND, 1000, 60 * SECOND, YEAR]),
    st.integers(1000, 10 * SECOND),
    st.integers(1000, YEAR),
    st.integers(0, DAY).map(lambda less: YEAR - less),
).map(lambda count: timedelta(microseconds=count))


@st.composite
def buckets(draw, stepwise):
    limit, period = draw(amounts), draw(periods)
    slowest = limit * (timedelta(days=20 * 365) // period)
    return TokenBucket(limit, period, burst=min(draw(amounts), slowest), stepwise=stepwise)


KINDS = {
    "bucket": st.builds(TokenBucket, amounts, periods) | buckets(stepwise=False),
    "stepwise": buckets(stepwise=True),
    "leaky": st.builds(LeakyBucket, amounts, periods),
    "fixed": st.builds(FixedWindow, amounts, periods),
    "first_call": st.builds(FixedWindow, amounts, periods, start=st.just("first_call")),
    "calendar": st.builds(
        CalendarWindow,
        amounts,
        st.sampled_from(["day", "week", "month"]),
        tz=st.sampled_from(ZONES),
    ),
    "log": st.builds(SlidingWindowLog, amounts, periods),
    "segments": st.builds(SlidingWindowLog, amounts, periods, segments=st.integers(1, 100)),
    "counter": st.builds(SlidingWindowCounter, amounts, periods),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
randoms = st.randoms(use_true_random=True)  # Hypothesis picks the seed, and reports it.


def limits_of(kind):
    """One limit of this kind, or two to three of any kinds for "several"."""
    if kind == "several":
        chosen = st.lists(st.one_of(*KINDS.values()), min_size=2, max_size=3)
        return chosen.map(lambda each: dict(zip("abc", each, strict=False)))
    return KINDS[kind].map(lambda strategy: {"a": strategy})


def span(strategy):
    """The period in microseconds, or about that for a calendar."""
    if isinstance(strategy, CalendarWindow):
        return DAY * {"day": 1, "week": 7, "month": 30}[strategy.unit]
    return micros(strategy.period)


def some_gap(random, strategy):
    """A time between calls: mostly a part of the period, and often right at an edge."""
    period = span(strategy)
    parts = [random.randint(0, period // share) for share in (1, 3, 10, 10, 50, 50)]
    edge = period + random.choice([-1, 0, 0, 1, period])
    return random.choice([0, 0, 1, edge, -(-period // strategy.limit), *parts])


def some_cost(random, strategy):
    """A cost that can fit."""
    most = strategy.capacity
    parts = [random.randint(1, most // share + 1) for share in (1, 2, 5, 5, 20, 20)]
    return min(most, random.choice([0, 1, 1, most, *parts]))


class Step(NamedTuple):
    gap: int
    verb: str
    key: object
    amount: object
    permit: int  # For "settle" and "follow": how many permits back.


def history(random, limits, verbs, *, length=40, keys="k", huge=False):
    """Steps with these verbs. `huge` lets charges and new limits be of any size."""
    for _ in range(length):
        verb, pacer = random.choice(verbs), random.choice(list(limits.values()))
        key = random.choice(keys)
        if len(limits) > 1 and random.random() < 0.5:
            key = {name: random.choice(keys) for name in limits}
        amount = {name: some_cost(random, strategy) for name, strategy in limits.items()}
        if verb in ("charge", "refund", "settle") and huge and random.random() < 0.15:
            amount = {name: random.choice([MOST, random.randint(0, MOST)]) for name in limits}
        elif verb == "settle":
            amount = {name: cost // random.choice([1, 4, 50]) for name, cost in amount.items()}
        elif verb == "follow":
            amount = {name: Report(left, random.choice([0, 0, 3])) for name, left in amount.items()}
        elif verb == "block":
            amount = timedelta(microseconds=some_gap(random, pacer))
        elif verb in ("override", "scale"):
            lasts = random.choice([None, *(max(some_gap(random, pacer), 1) * n for n in (1, 3, 9))])
            value = random.choice([0, 0.1, 0.5, 0.5, 0.75, 1, 2, 3.5])
            if verb == "override":
                value = {name: min(int(each.limit * value), MOST) for name, each in limits.items()}
            amount = value, lasts and timedelta(microseconds=lasts)
        elif verb == "update":
            amount = limits = {name: _resized(random, each) for name, each in limits.items()}
        yield Step(some_gap(random, pacer), verb, key, amount, random.randint(1, 4))


def _resized(random, strategy):
    limit = random.choice([1, strategy.limit // 3 + 1, strategy.limit * 2, random.randint(1, MOST)])
    limit = min(limit, MOST)
    if isinstance(strategy, TokenBucket):
        return resized(strategy, limit, burst=min(strategy.capacity, limit * 20))
    return resized(strategy, limit)


class Player:
    """Takes the steps of a history on one limiter."""

    def __init__(self, limiter, clock):
        self.limiter = limiter
        self.clock = clock
        self.now = START * SECOND
        self.permits = []

    def advance(self, gap):
        self.now += gap
        self.clock.advance(timedelta(microseconds=gap))

    def permit_for(self, step):
        return self.permits[-min(step.permit, len(self.permits))] if self.permits else None

    async def take(self, step):
        """The decision or permit, for the verbs that have one."""
        match step.verb:
            case "acquire":
                try:
                    permit = await self.limiter.acquire(step.key, cost=step.amount, max_wait=0)
                except RateLimitExceeded as error:
                    return error.decision
                self.permits.append(permit)
                return permit
            case "settle":
                if self.permits:
                    await self.permit_for(step).settle(step.amount)
            case "follow":
                if self.permits:
                    await follow(self.permit_for(step), step.amount, headroom=step.permit // 4 / 5)
            case "block":
                await self.limiter.block(step.key, step.amount)
            case "override":
                await self.limiter.override(step.key, step.amount[0], seconds=step.amount[1])
            case "scale":
                factor, seconds = step.amount
                await self.limiter.scale(factor, limits=self.limiter.limits, seconds=seconds)
            case "reset" | "unblock" | "remove_override":
                await getattr(self.limiter, step.verb)(step.key)
            case "update":
                self.limiter.update(step.amount)
            case _:
                return await getattr(self.limiter, step.verb)(step.key, cost=step.amount)
        return None


@asynccontextmanager
async def player_on(store, limits):
    """A player with fresh keys, in memory (None) or on this store."""
    clock = ManualClock(START)
    if store is None:
        opened = nullcontext(MemoryBackend(clock=clock))
    else:
        opened = backend_on(store, clock=clock)
    async with opened as backend:
        yield Player(AsyncLimiter(limits, backend, name=uuid.uuid4().hex), clock)


def in_own_loop(test):
    """Run each generated example in an event loop of its own."""

    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run
