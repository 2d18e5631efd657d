"""Long waits, bookings beside slots and unlimited amounts, wake-ups, and a crowd's shares."""

import math

import pytest

from distlimit_async import (
    CalendarWindow,
    Concurrency,
    FixedWindow,
    LeakyBucket,
    SlidingWindowLog,
    TokenBucket,
)
from tests.waiting.crowd import BookingClock
from tests.waiting.paces import not_on_fakeredis

pytestmark = [not_on_fakeredis, pytest.mark.filterwarnings("ignore::ResourceWarning")]
booking = pytest.mark.parametrize("clock", [BookingClock], indirect=True)


async def test_a_wait_for_a_spent_quota_is_logged_once(make, crowd, caplog):
    limiter = make({"burst": "5/s", "quota": CalendarWindow(1, "day")})
    await crowd.join("abc", limiter)
    await crowd.run(5)
    [line] = caplog.messages
    assert "limiter 'test' is waiting for limit 'quota': about 1 day" in line


async def test_so_is_a_long_queue_of_short_turns_but_not_a_short_one(make, crowd, caplog):
    limiter = make("1/2s")
    await crowd.join(range(25), limiter)
    assert not caplog.messages
    await crowd.join(range(25, 40), limiter)
    [line] = caplog.messages
    assert "limit '2s': about 0:01:02" in line


async def test_a_wait_for_a_slot_is_logged_once_it_has_lasted_a_minute(make, crowd, caplog):
    await crowd.join("ab", make(Concurrency(1, lease=3600)))
    await crowd.run(59, step=1)
    assert not caplog.messages
    await crowd.run(9, step=1)
    [line] = caplog.messages
    assert "limit 'concurrent': over a minute" in line


@booking
async def test_slots_to_spare_keep_no_waiter_from_being_booked(make, crowd):
    limiter = make({"pace": LeakyBucket(100, 1), "running": Concurrency(1000)})
    await crowd.join(range(20), limiter)
    usage = await limiter.usage("k")
    assert usage["running"].used >= 5, "booked ahead, with their slots"
    assert await limiter.peek({"pace": "other", "running": "k"})
    await crowd.run(0.19, step=0.01)
    assert list(crowd.served.values()) == pytest.approx([n / 100 for n in range(20)])


@booking
async def test_a_scarce_slot_is_not_held_by_a_call_that_waits_for_its_rate(make, crowd):
    limiter = make({"pace": LeakyBucket(100, 1), "running": Concurrency(2)})
    await crowd.join("abc", limiter)
    assert (await limiter.usage("k"))["running"].used == 1


@booking
async def test_a_booking_denies_no_call_that_is_unlimited(make, crowd, drained):
    free = await drained(TokenBucket(1, 0.05))
    unlimited = make(TokenBucket(1, 0.05)).with_amounts(math.inf)
    await crowd.join("a", free)
    assert not crowd.served and not await make(TokenBucket(1, 0.05)).peek("k", cost=0)
    for ask in unlimited.peek, unlimited.try_acquire, unlimited.acquire:
        assert (await ask("k")).retry_after == 0
    assert not await make(TokenBucket(9, 0.05)).peek("k", cost=0), "the booking stands"
    await crowd.run(0.05, step=0.05)
    assert crowd.served == {"a": 0.05}


SHARED = {"org": TokenBucket(60, 60, burst=10), "user": TokenBucket(1, 3600, burst=10)}
BRIEF = SHARED | {"user": TokenBucket(1, 2, burst=10)}  # so that a claim on the org stays


def on(user):
    return {"org": "acme", "user": user}


@pytest.mark.parametrize("delay", ["a moment", "for ever"])
async def test_a_waiter_that_could_pass_is_woken_when_an_earlier_claim_moves_later(
    process, make, crowd, delay
):
    """The heavy call turns out to be held up by its user. The light one then delays nobody."""
    limits = SHARED if delay == "for ever" else BRIEF
    await make(limits).charge(on("other"), cost={"org": 7})
    await crowd.join(["heavy"], process(limits), on("ann"), cost={"org": 10, "user": 10})
    await crowd.join(["light"], process(limits), on("bob"))
    assert not crowd.served
    await make(limits).charge({"user": "ann"}, cost=10)
    crowd.backend.claimants.wake([*crowd.backend.claimants][:1])  # as its next poll would
    await crowd.run()
    assert crowd.served == {"light": 0}


async def test_and_when_one_leaves_behind_many_that_are_held_up_elsewhere(make, crowd):
    limits = BRIEF
    await make(limits).charge(on("other"), cost={"org": 7})
    for n in range(6):
        await crowd.join([n], make(limits), on(str(n)), cost={"org": 4, "user": 10})
    await crowd.join(["heavy"], make(limits), on("ann"), cost={"org": 10})
    await crowd.join(["light"], make(limits), on("bob"))
    for n in range(6):
        await make(limits).block({"user": str(n)}, 15)
    for claim in [*crowd.backend.claimants][:6]:
        crowd.backend.claimants.wake([claim])
        await crowd.run()
    assert not crowd.served
    await crowd.cancel("heavy")
    assert crowd.served == {"light": 0}


@pytest.mark.parametrize("kind", [FixedWindow, SlidingWindowLog])
async def test_a_hundred_processes_share_a_window_evenly(make, crowd, kind, store):
    if store is not None:
        pytest.skip("the twins are compared elsewhere, and the benchmark runs this on Redis")
    for number in range(100):
        await crowd.keep_calling(number, make(kind(500, 1)))
    await crowd.run(2)
    before = crowd.turns.copy()
    await crowd.run(4)
    turns = (crowd.turns - before).values()
    assert (len(turns), sum(turns)) == (100, 2000) and 18 <= min(turns) <= max(turns) <= 22
