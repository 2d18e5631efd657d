"""The chaos script's own load, on a limiter with a planted fault. CI runs the script whole."""

import asyncio
import itertools

import pytest

from distlimit_async import AsyncLimiter, Concurrency
from scripts.chaos.load import BULK_CALLS, KINDS, SLOTS_KEY, Report
from scripts.chaos.processes import BULK_TASKS, loaded
from scripts.chaos.tally import LONG_RUN, Tally
from tests.support.servers import wait_until

STORE = "here"
ENOUGH = 8  # calls of each kind
MIB = 2**20

_serials = itertools.count()
_kept_permits = []


class Sound(AsyncLimiter):
    """Slows the calls in bulk once it has had a round of them, or they would take two cores."""

    calls = 0

    async def try_acquire(self, key):
        self.calls += 1
        if self.calls > BULK_CALLS * BULK_TASKS:
            await asyncio.sleep(0.1)
        return await super().try_acquire(key)


class ResendsOneCallInAThousand(Sound):
    async def try_acquire(self, key):
        if str(key).startswith("bulk") and next(_serials) % 1000 == 0:
            await super().try_acquire(key)
        return await super().try_acquire(key)


class ChargesDeniedCalls(Sound):
    async def try_acquire(self, key):
        if not (decision := await super().try_acquire(key)) and isinstance(key, dict):
            await self.charge({"meter": key["meter"]}, cost={"meter": 1})
        return decision


class ChargesForEachSettlementOfATicket(Sound):
    async def acquire(self, key, **options):
        permit = await super().acquire(key, **options)
        self.key = key
        return permit

    async def settle(self, ticket, cost):
        if key := getattr(self, "key", None):
            await self.charge({"meter": key}, cost=cost)
        return await super().settle(ticket, cost)


class AdmitsWithoutCharging(Sound):
    async def try_acquire(self, key):
        return await self.peek(key)


class LetsWaitersPass(Sound):
    async def acquire(self, key, **options):
        if isinstance(key, dict):
            key = key | {"rate": f"{key['rate']}:{id(self)}"}
        return await super().acquire(key, **options)


class GivesEachJobItsOwnSlots(Sound):
    async def acquire(self, key, **options):
        return await super().acquire(f"{key}:{id(self)}" if key == SLOTS_KEY else key, **options)


class NeverReleases(Sound):
    async def acquire(self, key, **options):
        permit = await super().acquire(key, **options)
        if not any(isinstance(each, Concurrency) for each in self.limits.values()):
            return permit
        _kept_permits.append(permit)
        return await super().acquire(key, cost=0)  # a permit that holds nothing


def violations_of(make, url):
    """Load one store until every kind of call has been made."""
    tally = Tally()

    def is_done():
        check_processes()
        return all(tally.calls[STORE, kind] >= ENOUGH for kind in KINDS)

    with loaded({STORE: url}, tally, seed=1, make=make) as check_processes:
        wait_until(is_done, "calls of every kind", timeout=120)
    lines = tally.violations(STORE, tally.result(STORE, url, []), tally.jobs(STORE, []))
    return {line.split(": ")[1] for line in lines}


@pytest.mark.wide  # Each planted fault must be all that is reported, which shows this too.
def test_a_sound_limiter_is_reported_clean(redis_url):
    assert violations_of(Sound, redis_url) == set()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (ResendsOneCallInAThousand, {"charged twice"}),
        pytest.param(ChargesDeniedCalls, {"charged twice"}, marks=pytest.mark.wide),
        pytest.param(ChargesForEachSettlementOfATicket, {"charged twice"}, marks=pytest.mark.wide),
        pytest.param(
            AdmitsWithoutCharging,
            {"admitted beyond a limit", "lost with no failover"},
            marks=pytest.mark.wide,
        ),
        pytest.param(LetsWaitersPass, {"admitted beyond a limit"}, marks=pytest.mark.wide),
        pytest.param(GivesEachJobItsOwnSlots, {"jobs beyond the slots"}, marks=pytest.mark.wide),
        pytest.param(
            NeverReleases,
            {"slots leaked", "slots not freed by their release"},
            marks=pytest.mark.wide,
        ),
    ],
)
def test_a_planted_fault_is_reported(make, expected, redis_url):
    assert violations_of(make, redis_url) == expected


def test_a_kind_of_call_that_never_ran_is_reported(redis_url):
    tally = Tally()
    tally.add(0, Report(calls={(STORE, kind): 1 for kind in KINDS if kind != "ticket"}))
    lines = tally.violations(STORE, tally.result(STORE, redis_url, []), tally.jobs(STORE, []))
    assert lines == ["here: kinds of call never answered: 1"]


@pytest.mark.parametrize(
    ("seconds", "size_at", "has_grown"),
    [
        (LONG_RUN, lambda second: 60 * MIB + second * MIB // 10, True),
        (LONG_RUN, lambda second: min(second, 60) * MIB + MIB, False),
        (LONG_RUN // 10, lambda second: 60 * MIB + second * MIB, False),
    ],
    ids=["a steady leak", "a warm-up", "too short to tell"],
)
@pytest.mark.parametrize("measure", ["resident", "blocks"])
def test_memory_that_keeps_growing_is_reported(measure, seconds, size_at, has_grown):
    tally, flat = Tally(), {"resident": 200 * MIB, "blocks": 500_000}
    for second in range(seconds):
        tally.add("flat", Report(**flat))
        tally.add("other", Report(**flat | {measure: size_at(second)}))
    assert tally.has_grown() == has_grown
