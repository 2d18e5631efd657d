"""The calls that are made on a store, and what is noted of them for the tally.

A *meter* is a key that only one caller charges, under a limit that never binds. The caller knows
what it should hold, so any more was charged twice and any less was lost. A *shared* key is called
by every process, beyond its limit, so it shows whether too much is admitted.
"""

import asyncio
import itertools
import logging
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import astuple, dataclass, field

from distlimit_async import (
    AnyOf,
    AsyncLimiter,
    BackendUnavailable,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    RateLimitExceeded,
    SlidingWindowCounter,
    SlidingWindowLog,
    TokenBucket,
)

MINUTE, DAY = 60, 86_400
METER = FixedWindow(10**12, 30 * DAY, start="first_call")
# A key of these limits is called for one second, and gets nothing back until long after that.
ALGORITHMS = {
    "token": TokenBucket(1, 5 * MINUTE, burst=150),
    "leaky": LeakyBucket(1, 5 * MINUTE),
    "fixed": FixedWindow(150, 5 * MINUTE, start="first_call"),
    "log": SlidingWindowLog(150, 5 * MINUTE),
    "counter": SlidingWindowCounter(150, 366 * DAY),
}
SHARED = ALGORITHMS | {
    "several": FixedWindow(5, 5 * MINUTE, start="first_call"),
    "first": FixedWindow(2, 5 * MINUTE, start="first_call"),
    "second": FixedWindow(2, 5 * MINUTE, start="first_call"),
    "changed": FixedWindow(6, 5 * MINUTE, start="first_call"),
}
# An override of 12 and a scale of a half give that 6. With either missed, it would be more.
UNCHANGED = FixedWindow(1000, 5 * MINUTE, start="first_call")
RATE = TokenBucket(5, 1, burst=2)  # for which callers wait
RATE_KEY_SECONDS = 5  # for which one of its keys is called
SLOTS = Concurrency(3, lease=1)  # shorter than the longest faults, so that some leases are lost
SLOTS_KEY = "jobs"
OWN_SLOT = Concurrency(1, lease=5 * MINUTE)  # so long that no renewal can delay its release
LONGEST_JOB = 1.5  # seconds
METER_SECONDS = 10  # after which a caller takes a new meter
BULK_CALLS = 200  # that a task makes between two notes
RETRY = 0.05  # seconds

KINDS = {
    "bulk": "Calls in bulk",
    "shared": "Calls on shared keys",
    "several": "Calls with several limits",
    "changed": "Calls under an override and a scale",
    "any": "Calls with `AnyOf`",
    "settled": "Calls settled twice",
    "ticket": "Calls settled by ticket",
    "foreign": "Tickets settled by another process",
    "waiting": "Calls that wait",
    "slot": "Calls for a slot",
    "blocking": "Blocking calls",
}


@dataclass
class Meter:
    """It should hold from `charged` to `charged + in_doubt`."""

    store: str
    key: str
    charged: int = 0
    in_doubt: int = 0  # what the calls that met an outage may have added
    given_back: int = 0  # by settlements, which a failover can lose
    since: float = 0
    until: float = 0


@dataclass
class Report:
    """What a process has seen in about a second."""

    decisions: Counter = field(default_factory=Counter)  # by store, as are `failures`
    failures: Counter = field(default_factory=Counter)
    calls: Counter = field(default_factory=Counter)  # by (store, one of KINDS)
    admitted: Counter = field(default_factory=Counter)  # by (store, one of SHARED, second)
    meters: list = field(default_factory=list)  # the fields of each that is no longer called
    turns: list = field(default_factory=list)  # of waiters: (store, key, asked, admitted)
    spells: list = field(default_factory=list)  # in a slot: (store, from, until, lease was lost)
    unfreed: list = field(default_factory=list)  # (store, when a released slot was still taken)
    resumed: list = field(default_factory=list)  # (store, when an outage ended, when it began)
    resident: int = 0  # bytes
    blocks: int = 0  # that Python's objects hold, which is about one for each
    cpu_seconds: float = 0  # since the process began
    is_last: bool = False


def limiter_on(backend, limits=None, make=AsyncLimiter, name="chaos"):
    return make(limits or {"meter": METER}, backend, name=name)


def shared_key(kind, second):
    return f"{kind}:{second}"


def algorithm_at(second):
    return list(ALGORITHMS)[second % len(ALGORITHMS)]


def rate_key(second):
    return shared_key("rate", second // RATE_KEY_SECONDS)


class ReleaseFailures(logging.Handler):
    """The limiters that have logged an outage, which is the only sign that a release failed."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def emit(self, record):
        self.names.update(arg for arg in record.args if str(arg).startswith("own-slot"))


class Caller:
    """Makes calls on one store, from one task or thread. Each `call_` method is one of a kind."""

    _serials = itertools.count()

    def __init__(self, process, store, backend, make, *, is_blocking=False):
        def limiter(limits=None, **options):
            return limiter_on(backend, limits, make, **options)

        self._process, self._store, self._is_blocking = process, store, is_blocking
        self._name = f"{process.name}:{next(self._serials)}"
        self._dice = random.Random(self._name)
        self._open_meters = {}  # by kind
        self._metered = limiter()
        self._shared = {name: limiter(strategy) for name, strategy in ALGORITHMS.items()}
        self._several = limiter({"meter": METER, "shared": SHARED["several"]})
        self._changed = limiter({"meter": METER, "changed": UNCHANGED})
        self._either = limiter({"meter": METER, "shared": SHARED["first"]})
        self._billed = limiter({"requests": METER, "meter": METER})
        self._rated = limiter({"meter": METER, "rate": RATE})
        self._jobs = limiter(SLOTS)
        self._own_slot = limiter(OWN_SLOT, name=f"own-slot:{self._name}")

    async def keep_calling(self, calls, pause):
        """Make these calls in turn until the load stops, with pauses of about `pause` seconds."""
        for call in itertools.cycle(calls):
            if self._process.is_stopping:
                break
            try:
                await call(self)
            except BackendUnavailable:
                self._note_failure()
                await self._wait_for_store()
            except Exception as error:
                error.add_note(f"The store was: {self._store}")
                raise
            await asyncio.sleep(self._dice.uniform(0, 2 * pause))
        for kind in list(self._open_meters):
            self._close_meter(kind)

    async def call_in_bulk(self, tasks):
        """Many tasks charge one meter without a pause. They all stop if a call fails."""
        process, meter, try_acquire = self._process, self._meter("bulk"), self._metered.try_acquire

        async def charge():
            key, admitted = meter.key, 0
            try:
                while admitted < BULK_CALLS and not (meter.in_doubt or process.is_stopping):
                    if not await try_acquire(key):
                        raise AssertionError(f"{self._store} denied a call on the meter {key}")
                    admitted += 1
            except BackendUnavailable:
                meter.in_doubt += 1
            meter.charged += admitted
            self._note("bulk", admitted)

        await asyncio.gather(*(charge() for _ in range(tasks)))
        if meter.in_doubt:
            failed_at = time.time()
            self._note_failure(meter.in_doubt)
            await self._wait_for_store(meter.key)
            with process.reporting() as report:
                report.resumed.append((self._store, time.time(), failed_at))

    async def call_shared(self):
        """A burst on this second's key, whose algorithm changes each second."""
        algorithm = algorithm_at(second := int(time.time()))

        async def call():
            decision = await self._shared[algorithm].try_acquire(shared_key(algorithm, second))
            self._note("shared")
            self._note_admission(decision, algorithm, second)

        await self._at_once(call, 32)

    async def call_several(self):
        await self._call_beside_a_meter(self._several, "several", "shared", int(time.time()))

    async def call_under_changes(self):
        """Every caller makes the same changes to this second's key, and then calls it."""
        limiter, key = self._changed, shared_key("changed", second := int(time.time()))
        await limiter.override({"changed": key}, 12, seconds=5 * MINUTE)
        await limiter.scale(0.5, limits=["changed"], seconds=5 * MINUTE)
        await self._call_beside_a_meter(limiter, "changed", "changed", second)

    async def call_any_of(self):
        """Two shared keys beside one meter, which only the choice that is admitted may charge."""
        meter, second = self._meter("any"), int(time.time())
        choices = {
            kind: {"meter": meter.key, "shared": shared_key(kind, second)}
            for kind in ("first", "second")
        }

        async def call():
            meter.in_doubt += 1
            with suppress(RateLimitExceeded):
                permit = await self._either.acquire(
                    AnyOf(*choices.values()), max_wait=self._dice.choice([0, 1])
                )
                meter.charged += 1
                self._note_admission(permit, permit.key["shared"].partition(":")[0], second)
            meter.in_doubt -= 1
            self._note("any")

        await self._at_once(call, 3)

    async def _call_beside_a_meter(self, limiter, kind, limit, second):
        """The shared limit denies most calls, which must then cost the meter nothing."""
        meter = self._meter(kind)
        keys = {"meter": meter.key, limit: shared_key(kind, second)}

        async def call():
            meter.in_doubt += 1
            decision = await limiter.try_acquire(keys)
            meter.in_doubt -= 1
            meter.charged += bool(decision)
            self._note(kind)
            self._note_admission(decision, kind, second)

        await self._at_once(call, 4)

    async def call_and_settle(self):
        meter = self._meter("settled")
        permit, estimate, total = await self._acquire_estimate(meter, "settled")
        confirmed = [await permit.settle({"meter": total}) for _ in range(2)]
        if any(confirmed):
            meter.charged += total
        else:
            meter.charged += min(estimate, total)
            meter.in_doubt += abs(total - estimate)

    async def call_with_ticket(self):
        """This process and the next both settle the call. This one insists, and then repeats."""
        meter = self._meter("ticket")
        permit, _, total = await self._acquire_estimate(meter, "ticket")
        ticket, cost = permit.ticket, {"meter": total}
        self._process.pass_on(self._store, (ticket, cost))
        await asyncio.sleep(self._dice.uniform(0, 0.2))  # so that either may be the first
        while not await self._billed.settle(ticket, cost):
            await asyncio.sleep(RETRY)
        await permit.settle(cost)
        meter.charged += total

    async def call_with_foreign_tickets(self):
        for ticket, cost in self._process.received(self._store):
            if await self._billed.settle(ticket, cost):
                self._note("foreign", is_decision=False)

    async def call_and_wait(self):
        meter, asked_at = self._meter("waiting"), time.time()
        key = rate_key(int(asked_at))
        meter.in_doubt += 1
        with suppress(RateLimitExceeded):
            await self._rated.acquire({"meter": meter.key, "rate": key}, **self._place_in_queue())
            meter.charged += 1
            with self._process.reporting() as report:
                report.turns.append((self._store, key, asked_at, time.time()))
        meter.in_doubt -= 1
        self._note("waiting")

    async def call_for_a_job(self):
        """Note the spell for which a job surely had its slot. It stops if its lease is lost."""
        with suppress(RateLimitExceeded):
            permit = await self._jobs.acquire(SLOTS_KEY, **self._place_in_queue())
            began = held_until = time.time()
            end = began + self._dice.uniform(0, LONGEST_JOB if self._dice.random() < 0.3 else 0.3)
            while (now := time.time()) < end and not permit.lost:
                held_until = now
                await asyncio.sleep(0.05)
            with self._process.reporting() as report:
                report.spells.append((self._store, began, held_until, permit.lost))
            await permit.release()
        self._note("slot")

    async def call_and_release(self):
        """Take a slot that nobody else wants, release it, and look at once whether it is free."""
        key, failures = str(next(self._serials)), self._process.release_failures.names
        permit = await self._own_slot.acquire(key, max_wait=0)
        self._note("slot")
        failures.discard(self._own_slot.name)
        released_at = time.time()
        await permit.release()
        [usage] = (await self._own_slot.usage(key)).values()
        if usage.used and self._own_slot.name not in failures:
            with self._process.reporting() as report:
                report.unfreed.append((self._store, released_at))

    async def _acquire_estimate(self, meter, kind):
        """Returns the permit, the estimate, and the total that the call is to be settled at."""
        estimate, total = self._dice.sample(range(1, 100), 2)
        meter.in_doubt += estimate
        permit = await self._billed.acquire(meter.key, cost={"meter": estimate})
        meter.in_doubt -= estimate
        meter.given_back += max(0, estimate - total)
        self._note(kind)
        return permit, estimate, total

    async def _at_once(self, call, count):
        """Every call runs to its end, whatever becomes of the others. A thread makes just one."""
        calls = (call() for _ in range(1 if self._is_blocking else count))
        for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
            if not isinstance(error, BackendUnavailable):
                raise error
            self._note_failure()

    async def _wait_for_store(self, key=""):
        """Calls that fail would only leave more meters in doubt."""
        while not self._process.is_stopping:
            with suppress(BackendUnavailable):
                await self._metered.peek(key)
                return
            await asyncio.sleep(RETRY)

    def _place_in_queue(self):
        weight = self._dice.randint(1, 3)
        priority = self._dice.choice([0, 0, 0, 1])
        return {"max_wait": 2, "priority": priority, "tenant": f"t{weight}", "weight": weight}

    def _meter(self, kind):
        """A meter is given up after a failure, so that doubt cannot hide a double charge."""
        now, meter = time.time(), self._open_meters.get(kind)
        if meter and (meter.in_doubt or now > meter.since + METER_SECONDS):
            self._close_meter(kind)
        if kind not in self._open_meters:
            key = f"{kind}:{now:.0f}:{self._process.name}:{next(self._serials)}"
            self._open_meters[kind] = Meter(self._store, key, since=now)
        return self._open_meters[kind]

    def _close_meter(self, kind):
        meter = self._open_meters.pop(kind)
        meter.until = time.time()
        with self._process.reporting() as report:
            report.meters.append(astuple(meter))

    def _note(self, kind, count=1, *, is_decision=True):
        with self._process.reporting() as report:
            report.calls[self._store, "blocking" if self._is_blocking else kind] += count
            report.decisions[self._store] += count * is_decision

    def _note_admission(self, decision, kind, second):
        if decision:
            with self._process.reporting() as report:
                report.admitted[self._store, kind, second] += 1

    def _note_failure(self, count=1):
        with self._process.reporting() as report:
            report.failures[self._store] += count
