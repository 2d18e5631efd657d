"""Within a priority nobody starves, and a waiter holds up only the calls that would delay it."""

import pytest

from distlimit_async import CalendarWindow, LeakyBucket, SlidingWindowLog, TokenBucket
from tests.support.timeline import START, allowed, denied, expect
from tests.waiting.crowd import BookingClock
from tests.waiting.paces import DAY, allowance, every_kind, not_on_fakeredis, paced

pytestmark = not_on_fakeredis


@every_kind
async def test_a_call_that_needs_two_busy_counts_gets_a_share(process, crowd, kind):
    strategy = paced(kind, 20)
    limits = {"org": strategy, "model": strategy}
    both = {"org": "A", "model": "M"}
    await process(limits).charge({"org": "A"}, cost=20)
    if strategy.period:  # The counts are then never free at the same instant by chance.
        await crowd.run(0.025, step=0.025)
    await process(limits).charge({"model": "M"}, cost=20)
    rivals = [(shared, n) for shared in both for n in range(3)]
    for shared, n in rivals:
        key = dict.fromkeys(both, f"{shared} {n}") | {shared: both[shared]}
        await crowd.keep_calling((shared, n), process(limits), key)
    await crowd.keep_calling("both", process(limits), both)
    if strategy.period:
        await crowd.run(5, step=0.025)
    else:
        await crowd.run_periods(strategy, 5)
    turns = [crowd.turns[rival] for rival in rivals]
    assert crowd.turns["both"] >= max(turns) / 4, crowd.turns
    assert min(turns) >= allowance(strategy, 5) / 8, crowd.turns


async def test_calls_whose_counts_form_a_ring_do_not_deadlock(process, crowd):
    """Each needs two of three counts, so each can hold a claim that the next one needs."""
    limits = dict.fromkeys("xyz", TokenBucket(8, 1))
    await process(limits).charge("k", cost=dict.fromkeys(limits, 8))
    for pair in "xy", "yz", "zx":
        cost = {name: 2 * (name in pair) for name in limits}
        await crowd.keep_calling(pair, process(limits), cost=cost)
    await crowd.run(6)
    assert min(crowd.turns[pair] for pair in ("xy", "yz", "zx")) >= 8, crowd.turns


@every_kind
async def test_a_call_for_the_whole_limit_is_served_among_light_ones(drained, make, crowd, kind):
    strategy = paced(kind, 10)
    await drained(strategy)
    for name in "abc":
        await crowd.keep_calling(name, make(strategy))
    await crowd.run_periods(strategy, 1)
    await crowd.join(["heavy"], make(strategy), cost=10)
    await crowd.run_periods(strategy, 4)
    assert "heavy" in crowd.served


@pytest.mark.parametrize("kind", ["bucket", "leaky", "log"])
@pytest.mark.parametrize("contender", ["process", "tier"])
async def test_a_hundred_contenders_get_equal_shares(make, crowd, kind, contender):
    strategy = paced(kind, 50)
    parent = make({"shared": strategy})
    await parent.charge("k", cost=50)
    for n in range(100):
        limits = {"shared": strategy, "own": TokenBucket(1000 + n, 1)}
        limiter = make(limits) if contender == "process" else parent.with_limits(limits)
        await crowd.keep_calling(n, limiter, {"shared": "k", "own": str(n)}, tasks=2)
    calls = crowd.count_calls()
    turns = await crowd.run_periods(strategy, 4)
    assert turns.total() == allowance(strategy, 4)
    assert {turns[n] for n in range(100)} <= {1, 2, 3}
    assert 1 <= calls.count("take") / turns.total() <= 3
    assert len(calls) - calls.count("take") <= 100 * 4  # Each looks for overrides once a second.


async def test_more_processes_than_a_count_has_claims_are_all_served(drained, make, crowd):
    strategy = TokenBucket(100, 1)
    await drained(strategy)
    for n in range(300):
        await crowd.keep_calling(n, make(strategy), tasks=1)
    turns = await crowd.run_periods(strategy, 5)
    assert len(turns) == 300
    assert turns.total() >= 495


@pytest.mark.parametrize("kind", ["bucket", "leaky", "fixed", "log", "counter"])
async def test_processes_with_a_lower_limit_do_not_starve_in_a_deploy(drained, make, crowd, kind):
    old, new = paced(kind, 50), paced(kind, 45)
    await drained(old)
    for name, strategy in enumerate([old, old, new, new]):
        await crowd.keep_calling(name, make(strategy), tasks=10)
    await crowd.run(4, step=0.02)
    assert min(crowd.turns[name] for name in range(4)) >= crowd.turns.total() / 16, crowd.turns
    assert crowd.turns.total() >= 0.8 * allowance(new, 4)


class TestPassingAWaiter:
    MONTHLY = CalendarWindow(1000, "month")

    async def test_a_job_that_waits_for_next_month_leaves_this_month_open(self, make, crowd):
        jobs, web = make(self.MONTHLY), make(self.MONTHLY)
        await web.charge("k", cost=400)
        await crowd.join(["job"], jobs, cost=700)
        expect(await web.try_acquire("k"), allowed(remaining=599))
        await crowd.join(["small"], web, cost=599)
        await crowd.run(16 * DAY, step=DAY)
        assert crowd.served == {"small": 0, "job": 16 * DAY}

    async def test_on_its_own_limiter_and_key_it_is_not_passed(self, make, crowd):
        limiter = make(self.MONTHLY)
        await limiter.charge("k", cost=400)
        await crowd.join(["job"], limiter, cost=700)
        expect(await limiter.try_acquire("k"), denied())

    async def test_a_call_for_another_key_passes_too(self, process, crowd):
        limits = {"org": self.MONTHLY, "user": TokenBucket(1000, 1)}
        await process(limits).charge({"org": "acme"}, cost=400)
        for user, cost in ("ann", 700), ("bob", 1):
            key = {"org": "acme", "user": user}
            await crowd.join([user], process(limits), key, cost={"org": cost})
        assert await process(limits).try_acquire({"org": "acme", "user": "cy"})
        assert crowd.served == {"bob": 0}

    async def test_only_as_much_passes_as_does_not_delay_the_waiter(self, make, crowd):
        strategy = SlidingWindowLog(10, 10)
        here, there = make(strategy), make(strategy)
        await here.charge("k", cost=4)
        await crowd.run(1)
        await crowd.join(["heavy"], here, cost=7)
        assert [bool(await there.try_acquire("k")) for _ in range(5)] == [True] * 3 + [False] * 2
        await crowd.run(9)
        assert crowd.served == {"heavy": 10}


class TestWhileBookingAhead:
    @pytest.fixture
    def clock(self):
        return BookingClock(START)

    @pytest.mark.parametrize("user", ["1", "2"], ids=["same id", "another id"])
    async def test_a_user_whose_id_is_the_orgs_leaves_the_org_open(self, make, crowd, user):
        limiter = make({"org": TokenBucket(10_000, 1), "user": LeakyBucket(20, 1)})
        await crowd.keep_calling("looping", limiter, {"org": "1", "user": user}, tasks=1)
        for n in range(50):
            assert await limiter.try_acquire({"org": "1", "user": f"other {n}"})
            await crowd.run(0.01, step=0.01)
        assert crowd.turns == {"looping": 11}

    @pytest.mark.parametrize("kind", ["stepwise", "fixed", "log"])
    async def test_a_process_with_one_task_is_not_crowded_out(self, drained, make, crowd, kind):
        strategy = paced(kind, 50)
        await crowd.keep_calling("crowded", await drained(strategy), tasks=200)
        await crowd.keep_calling("lone", make(strategy), tasks=1)
        await crowd.run(3.5, step=0.01)
        assert crowd.turns["lone"] >= crowd.turns.total() / 4, crowd.turns
        assert crowd.turns.total() == 150

    @pytest.mark.parametrize("kind", ["bucket", "leaky", "fixed", "log", "counter"])
    async def test_booking_keeps_shares_and_priorities(self, drained, make, crowd, kind):
        strategy = paced(kind, 50)
        await drained(strategy)
        for tenant, weight, tasks in ("a", 1, 40), ("b", 1, 5), ("c", 2, 10):
            options = {"tenant": tenant, "weight": weight}
            await crowd.keep_calling(tenant, make(strategy), tasks=tasks, **options)
        await crowd.run(1.8, step=0.02)
        await crowd.join(["urgent"], make(strategy), priority=1)
        await crowd.run(2.2, step=0.02)
        assert crowd.served["urgent"] <= 2
        quarter = crowd.turns.total() / 4
        expected = {"a": quarter, "b": quarter, "c": 2 * quarter}
        assert dict(crowd.turns) == pytest.approx(expected, rel=0.1)
        assert crowd.turns.total() >= allowance(strategy, 4) - 4


@pytest.mark.parametrize("waits", ["the twin", "the raised one", "both"])
async def test_a_tier_that_is_raised_does_not_queue_behind_its_twin(make, crowd, waits):
    parent = make("5/hour")
    raised, twin = parent.with_limits("1/hour"), parent.with_limits("1/hour")
    await parent.charge("k", cost=1)
    if waits != "the raised one":
        await crowd.join(["twin's"], twin)
    if waits != "the twin":
        await crowd.join(["its own"], raised)
    raised.update("100/hour")
    await crowd.run()
    assert await raised.try_acquire("k")
    await crowd.join(["later"], raised)
    assert list(crowd.served) == ["its own"] * (waits != "the twin") + ["later"]
