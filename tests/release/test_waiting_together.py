"""The release and today's code wait on one count.

In the tests in real time, neither side stops asking until both have been served enough, so a side
that is shut out never gets there. A slow machine only makes a test longer.
"""

import pytest

from tests.release.application import STRATEGIES, by_name
from tests.release.conftest import case

LIMIT, PERIOD = 5, 0.2
# In any stretch of time a strategy admits its rate, and at most this many limits more.
BURSTS = {"bucket": 1, "leaky": 1, "log": 1, "fixed": 2, "counter": 2}

usually_on_redis_alone = pytest.mark.parametrize(
    "url", ["redis", case("sqlite", wide=True), case("postgres", wide=True)], indirect=True
)


def test_a_claim_holds_back_the_other_sides_calls(sides, url):
    waiting, other = sides
    for side in sides:
        side.open(url, "TokenBucket(10, 10)")
    assert other.play("try_acquire", key="k", cost=6)["remaining"] == 4
    waiting.start_waiter("k", cost=10)

    denial = other.play("try_acquire", key="k")
    assert (denial["allowed"], denial["retry_after"]) == (False, 7)  # 6 s for the waiter, and 1
    assert denial == waiting.look_on("k")

    # A higher priority passes. The claim outlasts that write, and a claim of the other side's.
    assert other.play("try_acquire", key="k", priority=1)["allowed"]
    assert waiting.look_on("k")["retry_after"] == 8
    other.start_waiter("k", cost=2)
    assert [side.look_on("k")["retry_after"] for side in sides] == [10, 10]
    assert (waiting.served(), other.served()) == (0, 0)

    waiting.advance(7)
    waiting.until_served(1)
    for side, seconds in (waiting, 2), (other, 9):
        side.advance(seconds)
    other.until_served(1)
    assert [side.play("usage", key="k")["10s"]["used"] for side in sides] == [10, 10]


def contend(sides, calls):
    """Wait until each side has had that many more calls admitted. Return each side's admissions."""
    goals = [side.served() + calls for side in sides]
    for side, goal in zip(sides, goals, strict=True):
        side.until_served(goal)
    return [side.stop_callers() for side in sides]


def assert_the_rate_held(admissions, bursts):
    """A call is admitted between its asking and its being served, however late either runs."""
    for start in {admission["asked_at"] for admission in admissions}:
        ends = sorted(each["served_at"] for each in admissions if each["asked_at"] >= start)
        for admitted, end in enumerate(ends, 1):
            seconds = end - start + 0.002  # Timers may round a sleep down to a millisecond.
            assert admitted <= LIMIT * (seconds / PERIOD + bursts), f"in {seconds:.3f} s"


@pytest.mark.parametrize("kind", [case(kind, wide=kind != "bucket") for kind in BURSTS])
def test_they_share_a_rate(release, today, url, kind):
    for side in release, today:
        side.open(url, STRATEGIES[kind], LIMIT, PERIOD, real_time=True)
        side.start_callers("k", cost=1, tasks=3)
    theirs, ours = contend([release, today], calls=12)
    assert_the_rate_held(theirs + ours, BURSTS[kind])


@usually_on_redis_alone
def test_each_call_is_charged_once_to_each_of_two_limits(release, today, url):
    source = by_name({"rate": STRATEGIES["log"], "total": "SlidingWindowLog(100_000, 3600)"})
    for side in release, today:
        side.open(url, source, LIMIT, PERIOD, real_time=True)
        side.start_callers({"rate": "acme", "total": side.version}, cost=1, tasks=3)
    theirs, ours = contend([release, today], calls=12)
    assert_the_rate_held(theirs + ours, BURSTS["log"])
    for side, own in (release, theirs), (today, ours):
        assert today.play("usage", key={"total": side.version})["total"]["used"] == len(own)


@usually_on_redis_alone
def test_light_calls_leave_room_for_the_other_sides_heavy_one(sides, url):
    """The heavy call needs the whole limit, so it is served only if its claim is respected."""
    heavy, light = sides
    for side in sides:
        side.open(url, STRATEGIES["bucket"], LIMIT, PERIOD, real_time=True)
    light.start_callers("k", cost=1, tasks=4)
    light.until_served(LIMIT + 1)
    heavy.start_callers("k", cost=LIMIT, tasks=1)
    heavy_calls, light_calls = contend(sides, calls=2)
    assert_the_rate_held(heavy_calls * LIMIT + light_calls, BURSTS["bucket"])


@usually_on_redis_alone
def test_they_share_slots(release, today, url):
    for side in release, today:
        side.open(url, "Concurrency(2, lease=600)", real_time=True)
        side.start_callers("k", cost=1, tasks=3, hold=0.02)
    theirs, ours = contend([release, today], calls=6)
    calls = theirs + ours
    for start in (call["served_at"] for call in calls):
        assert sum(call["served_at"] <= start < call["done_at"] for call in calls) <= 2
    assert today.play("usage", key="k")["concurrent"]["used"] == 0
