"""A fleet that always has work, against a hidden limit, in virtual time.

Each process has its own round trip, within a fifth of the case's, and each request's varies by a
tenth. Together the processes have enough workers to send twice the limit.
"""

import heapq
import itertools
import math
import random
from types import SimpleNamespace
from typing import NamedTuple

from distlimit_async import LearnedRate
from distlimit_async.units import SECOND
from scripts.learning.hidden import Flaky

SECONDS = 900
BOOKED_AHEAD = 0.05  # seconds before its turn, as a waiter is. It goes even if the way has shut.
EPOCH = 1_800_000_000 * SECOND


class Case(NamedTuple):
    kind: type
    rate: float
    round_trip: float
    processes: int
    guess: float  # as a multiple of the rate


class Outcome(NamedTuple):
    """Once it has had its time to settle."""

    used: float  # of the limit
    refused: float  # of the requests
    rates: list  # at which it was pacing, each second


class World:
    """The clock, the server and the tally."""

    def __init__(self, case):
        self.case, self.now, self.dice = case, 0.0, random.Random(repr(case[1:]))
        self.hidden, self.rates = case.kind(case.rate), []
        self._events, self._serials = [], itertools.count()
        self._trips = [case.round_trip * self.dice.uniform(0.8, 1.2) for _ in range(case.processes)]
        self._sent = self._passed = 0

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._serials), action, arguments))

    def send(self, process, delay, on_reply, *arguments):
        half = self._trips[process] * self.dice.uniform(0.95, 1.05) / 2
        self.after(delay + half, self._arrive, half, on_reply, arguments)

    def _arrive(self, half, on_reply, arguments):
        fits = self.hidden(self.now)
        if self.now >= self.hidden.settles_in:
            self._sent, self._passed = self._sent + 1, self._passed + fits
        self.after(half, on_reply, fits, *arguments)

    def run(self):
        while self._events[0][0] < SECONDS:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        room = sum(map(self.hidden.rate_at, range(self.hidden.settles_in, SECONDS)))
        return Outcome(self._passed / room, 1 - self._passed / max(self._sent, 1), self.rates)


def learned(case):
    """The processes share one count, and take its turns in rotation."""
    world, state = World(case), (EPOCH, EPOCH, 0, *LearnedRate.blank)
    maximum = {"maximum": case.rate} if case.kind is Flaky else {}
    guess = min(case.guess, 1) if maximum else case.guess
    strategy, turns = (
        LearnedRate(case.rate * guess, 1, **maximum),
        itertools.cycle(range(case.processes)),
    )

    def instant():
        return max(EPOCH + round(world.now * SECOND), state[0])

    def ask():
        nonlocal state
        wait, _ = strategy.check(state, at := instant(), 1, 0)
        delay = (at + wait - EPOCH) / SECOND - world.now
        if delay > BOOKED_AHEAD:
            return world.after(delay - BOOKED_AHEAD * 0.999, ask)
        state, _ = strategy.charge(state, at + wait, 1)
        world.send(next(turns), max(delay, 0), replied, state)
        world.after(0, ask)

    def replied(fits, receipt):
        nonlocal state
        if not fits:
            state = strategy.refused(state, instant(), 1, receipt, 0)

    def look():
        world.rates.append(strategy.per_second(strategy.rate(state)))
        world.after(1, look)

    ask()
    look()
    return world.run()


def each_worker(world, start):
    """Call `start` with the process of each worker."""
    case = world.case
    workers = max(math.ceil(2 * case.rate * case.round_trip), case.processes)
    for worker in range(workers):
        world.after(world.dice.uniform(0, case.round_trip), start, worker % case.processes)


def backing_off(
    case, pace=lambda world: SimpleNamespace(wait=lambda: 0, replied=lambda fits: None)
):
    """Each worker backs off as botocore's do: up to 1, 2, 4 and at most 20 s, at random."""
    world = World(case)
    pacers = [pace(world) for _ in range(case.processes)]

    def send(process, refusals=0):
        if wait := pacers[process].wait():
            return world.after(wait, send, process, refusals)
        world.send(process, 0, replied, process, refusals)

    def replied(fits, process, refusals):
        pacers[process].replied(fits)
        pause = 0 if fits else world.dice.random() * min(2 ** min(refusals, 5), 20)
        world.after(pause, send, process, 0 if fits else refusals + 1)

    each_worker(world, send)
    return world.run()


class Adaptive:
    """botocore's own rate limiter, on the world's clock."""

    def __init__(self, world):
        from botocore.retries import adaptive, bucket, throttling

        clock = SimpleNamespace(current_time=lambda: world.now)
        self._world, self._bucket = world, bucket.TokenBucket(max_rate=1, clock=clock)
        self._limiter = adaptive.ClientRateLimiter(
            rate_adjustor=throttling.CubicCalculator(starting_max_rate=0, start_time=0),
            rate_clocker=adaptive.RateClocker(clock),
            token_bucket=self._bucket,
            throttling_detector=SimpleNamespace(is_throttling_error=lambda fits: not fits),
            clock=clock,
        )
        self._queued_until = 0.0

    def wait(self):
        """Its threads would sleep on a condition. These come back one by one instead."""
        if not self._limiter._enabled:
            return 0
        self._bucket._refill()
        if self._bucket.available_capacity >= 1:
            self._bucket.acquire()
            return 0
        now, step = self._world.now, self._bucket._sleep_amount(1) + 1e-6
        self._queued_until = min(max(self._queued_until, now) + step, now + max(step, 1))
        return self._queued_until - now

    def replied(self, fits):
        self._limiter.on_receiving_response(fits=fits)


def adaptive(case):
    return backing_off(case, Adaptive)
