"""Within a priority, waiting tenants share the limit that binds by their weights."""

import gc
import operator
import sys

import pytest

from distlimit_async import LeakyBucket, TokenBucket
from distlimit_async.backends.sql.backend import SQLBackend
from tests.support.stores import query
from tests.waiting.crowd import BookingClock
from tests.waiting.paces import allowance, every_kind, not_on_fakeredis, paced

pytestmark = not_on_fakeredis

TWENTY = TokenBucket(20, 1)


def assert_shares(got, weights):
    """Each has within 10% of its share of what all have had."""
    assert got.keys() == weights.keys(), got
    each = sum(got.values()) / sum(weights.values())
    assert dict(got) == pytest.approx({name: each * w for name, w in weights.items()}, rel=0.1)


@every_kind
async def test_shares_follow_weights_whatever_the_costs_tasks_and_processes(
    drained, process, crowd, kind
):
    strategy = paced(kind, 40)
    await drained(strategy)
    weights, costs = {"many": 1, "heavy": 1, "paying": 2}, {"many": 1, "heavy": 5, "paying": 2}
    for tenant, processes, tasks in ("many", 3, 30), ("heavy", 1, 4), ("paying", 2, 6):
        options = {"tenant": tenant, "weight": weights[tenant], "cost": costs[tenant]}
        for _ in range(processes):
            await crowd.keep_calling(tenant, process(strategy), tasks=tasks, **options)
    turns = await crowd.run_periods(strategy, 8)
    spent = {tenant: turns[tenant] * cost for tenant, cost in costs.items()}
    assert_shares(spent, weights)
    # A window may end with less left than the next call costs.
    assert sum(spent.values()) >= 0.9 * allowance(strategy, 8)


@pytest.mark.parametrize("kind", ["bucket", "leaky", "fixed", "log"])
@pytest.mark.parametrize("clock", [BookingClock], indirect=True)
async def test_a_tenant_with_one_task_gets_its_share(drained, process, crowd, kind):
    strategy = paced(kind, 20)
    await drained(strategy)
    await crowd.keep_calling("crowded", process(strategy), tasks=100, tenant="crowded")
    await crowd.keep_calling("lone", process(strategy), tasks=1, tenant="lone")
    await crowd.run(4.5, step=0.01)
    assert_shares(crowd.turns, {"crowded": 1, "lone": 1})


async def test_a_tenant_gains_nothing_by_having_a_process_to_itself(drained, make, crowd):
    shared = await drained(TWENTY)
    for tenant in "abc":
        await crowd.keep_calling(tenant, shared, tenant=tenant)
    await crowd.keep_calling("d", make(TWENTY), tenant="d")
    assert_shares(await crowd.run_periods(TWENTY, 6), dict.fromkeys("abcd", 1))


async def test_a_tenant_gains_nothing_by_being_in_every_process(drained, make, crowd):
    await drained(TWENTY)
    for local in "abc":
        limiter = make(TWENTY)
        for tenant in "everywhere", local:
            await crowd.keep_calling(tenant, limiter, tenant=tenant)
    assert_shares(await crowd.run_periods(TWENTY, 8), dict.fromkeys(["everywhere", *"abc"], 1))


async def test_hundreds_of_tenants_get_equal_shares(drained, make, crowd):
    """They are more than a count has room for claims, and are spread unevenly."""
    strategy = TokenBucket(300, 1)
    large, small = await drained(strategy), make(strategy)
    for n in range(300):
        await crowd.keep_calling(n, large if n % 5 else small, tasks=1 + n % 3, tenant=str(n))
    turns = await crowd.run_periods(strategy, 3)
    assert turns.total() == 900
    assert {turns[n] for n in range(300)} <= {2, 3, 4}


@pytest.mark.parametrize(("binds", "turns"), [("tokens", (4, 1)), ("requests", (1, 1))])
async def test_shares_are_of_the_limit_that_binds(process, crowd, binds, turns):
    limits = {"requests": TokenBucket(10_000, 1), "tokens": TokenBucket(10_000, 1)}
    limits[binds] = strategy = TokenBucket(400 if binds == "tokens" else 20, 1)
    await process(limits).charge({binds: "k"}, cost={binds: strategy.capacity})
    for tenant, tokens in ("short", 10), ("long", 40):
        await crowd.keep_calling(tenant, process(limits), cost={"tokens": tokens}, tenant=tenant)
    expected = dict(zip(["short", "long"], turns, strict=True))
    assert_shares(await crowd.run_periods(strategy, 6), expected)


async def test_a_tenant_gains_nothing_by_having_more_users(process, crowd):
    limits = {"model": LeakyBucket(20, 1), "user": TokenBucket(100, 1)}
    for tenant, users in ("large", 12), ("small", 1):
        limiter = process(limits)
        for user in range(users):
            key = {"model": "gpt", "user": f"{tenant} {user}"}
            await crowd.keep_calling(tenant, limiter, key, tenant=tenant)
    assert_shares(await crowd.run_periods(limits["model"], 5), {"large": 1, "small": 1})


async def test_what_a_tenant_cannot_use_goes_to_the_others(process, crowd):
    limits = {"model": LeakyBucket(20, 1), "org": LeakyBucket(2, 1)}
    key = {"model": "gpt", "org": "capped"}
    await crowd.keep_calling("capped", process(limits), key, tenant="capped", weight=10)
    for tenant in "ab":
        key = {"model": "gpt", "org": tenant}
        await crowd.keep_calling(tenant, process(limits), key, cost={"org": 0}, tenant=tenant)
    turns = await crowd.run_periods(limits["model"], 5)
    assert turns.total() == 100
    assert_shares(turns, {"capped": 10, "a": 45, "b": 45})


@pytest.mark.parametrize("kind", ["bucket", "leaky", "log"])
@pytest.mark.parametrize("was_here_before", [False, True])
async def test_a_tenant_earns_no_credit_by_idling(drained, process, crowd, kind, was_here_before):
    strategy = paced(kind, 20)
    await drained(strategy)
    for tenant in "ab":
        await crowd.keep_calling(tenant, process(strategy), tenant=tenant)
    limiter = process(strategy)
    if was_here_before:
        await crowd.join(["once"], limiter, tenant="idler")
    await crowd.run_periods(strategy, 4)
    await crowd.keep_calling("idler", limiter, tasks=30, tenant="idler")
    turns = await crowd.run_periods(strategy, 6)  # so that calls in flight at each end weigh little
    assert dict(turns) == pytest.approx({"a": 40, "b": 40, "idler": 40}, rel=0.1)


@pytest.mark.parametrize("kind", ["bucket", "leaky", "log"])
async def test_a_tenant_owes_nothing_for_quota_that_nobody_else_wanted(process, crowd, kind):
    strategy = paced(kind, 20)
    await crowd.keep_calling("early", process(strategy), tenant="early")
    assert (await crowd.run_periods(strategy, 4))["early"] == 80
    await crowd.keep_calling("late", process(strategy), tasks=30, tenant="late")
    turns = await crowd.run_periods(strategy, 2)
    assert dict(turns) == pytest.approx({"early": 20, "late": 20}, abs=2)


async def test_a_tenants_calls_go_in_order_of_arrival(drained, crowd):
    limiter = await drained(TokenBucket(4, 1, burst=10))
    for n, cost in enumerate([7, 1, 10, 2, 1]):
        for tenant in "a", "b", None:
            await crowd.join([(tenant, n)], limiter, cost=cost, tenant=tenant, weight=1 + n)
    await crowd.run(16)
    for tenant in "a", "b", None:
        assert [n for owner, n in crowd.served if owner == tenant] == [0, 1, 2, 3, 4]


@every_kind
async def test_with_no_tenant_equal_processes_get_equal_shares(drained, make, crowd, kind):
    strategy = paced(kind, 20)
    await drained(strategy)
    for name in "abcd":
        await crowd.keep_calling(name, make(strategy), tasks=25)
    assert_shares(await crowd.run_periods(strategy, 5), dict.fromkeys("abcd", 1))


async def test_no_weight_outranks_a_priority(drained, process, crowd):
    await drained(TWENTY)
    await crowd.keep_calling("huge", process(TWENTY), tenant="huge", weight=1000)
    for tenant, weight in ("a", 1), ("b", 3):
        await crowd.keep_calling(tenant, process(TWENTY), tenant=tenant, weight=weight, priority=1)
    assert_shares(await crowd.run_periods(TWENTY, 4), {"a": 1, "b": 3})


async def test_a_cancelled_call_does_not_count_against_its_tenant(drained, process, crowd):
    await drained(TWENTY)
    await crowd.keep_calling("steady", process(TWENTY), tenant="steady")
    limiter = process(TWENTY)
    await crowd.join(range(10), limiter, cost=20, tenant="fickle")
    await crowd.cancel(*range(10))
    await crowd.keep_calling("fickle", limiter, tenant="fickle")
    assert_shares(await crowd.run_periods(TWENTY, 2), {"steady": 1, "fickle": 1})


@pytest.mark.parametrize("extreme", [5e-324, 1e-9, 1e9, sys.float_info.max])
async def test_an_extreme_weight_does_not_spoil_the_shares_after_it(
    drained, process, crowd, extreme
):
    await drained(TWENTY)
    await crowd.keep_calling("odd", process(TWENTY), tenant="odd", weight=extreme)
    assert await crowd.run_periods(TWENTY, 1) == {"odd": 20}
    for tenant, weight in ("a", 1), ("b", 3):
        await crowd.keep_calling(tenant, process(TWENTY), tenant=tenant, weight=weight)
    assert (await crowd.run_periods(TWENTY, 1)).total() == 20
    await crowd.stop_calling("odd")
    assert_shares(await crowd.run_periods(TWENTY, 4), {"a": 1, "b": 3})


async def test_any_text_is_a_tenant_of_its_own(drained, process, crowd):
    tenants = ["", " ", "a", "A", "a:b", "a}b", "a%7Db", "a\r\nb", "\0", "é", "\ud800", "None"]
    tenants += ["x" * 5000 + ending for ending in "12"]
    strategy = TokenBucket(len(tenants), 1)
    await drained(strategy)
    for tenant in tenants:
        await crowd.keep_calling(tenant, process(strategy), tenant=tenant)
    turns = await crowd.run_periods(strategy, 6)
    assert {turns[tenant] for tenant in tenants} <= {5, 6, 7}


class TestTenantsThatHaveGone:
    async def come_and_go(self, crowd, limiters, tenants):
        """Each tenant has a call that is served, one that is cancelled and one that gives up."""
        for n, tenant in enumerate(tenants):
            limiter = limiters[n % len(limiters)]
            for fate, max_wait in ("served", None), ("cancelled", None), ("gives up", 0.5):
                crowd.add((fate, n), limiter, tenant=tenant, max_wait=max_wait)
        await crowd.run(0.25)
        await crowd.cancel(*(("cancelled", n) for n in range(len(tenants))))
        await crowd.run(5)
        assert all(task.done() for task in crowd.tasks.values())
        assert all(("served", n) in crowd.served for n in range(len(tenants)))
        crowd.tasks.clear()
        crowd.failed.clear()  # An error's traceback holds the call's arguments.

    @pytest.mark.parametrize("stays_busy", [False, True])
    async def test_the_process_forgets_them(self, drained, make, crowd, stays_busy):
        limiters = [await drained(TWENTY), make(TWENTY)]
        tenants = [f"tenant {n}" for n in range(30)]
        references = list(map(sys.getrefcount, tenants))
        await self.come_and_go(crowd, limiters, tenants)
        if stays_busy:
            await crowd.keep_calling("other", limiters[0], tenant="other")
        for _ in range(8):
            await crowd.run(1)
            await limiters[0].peek("k")  # A memory backend sweeps as it is called.
        gc.collect()
        held = sum(map(operator.gt, map(sys.getrefcount, tenants), references))
        assert held <= len(limiters)  # Each may still know of its latest call.

    async def test_the_store_forgets_them(self, request, drained, make, crowd, store, backend):
        limiters = [await drained(TWENTY), make(TWENTY)]
        await self.come_and_go(crowd, limiters, [f"tenant {n}" for n in range(30)])
        if store is None:
            for _ in range(8):
                await crowd.run(1)
                await limiters[0].peek("k")
            assert len(backend) == 0
        elif isinstance(backend, SQLBackend):
            await crowd.run(120)
            await limiters[0].try_acquire("another")
            rows = query(request, store, "SELECT id FROM distlimit WHERE id <> 'version'")
            assert sorted(rows) == ["test|#|limiter", "test|another|count|1s|tb-1s"]
        else:  # Redis expires keys by its own clock.
            server = request.getfixturevalue("server")
            assert -1 not in {server.cli("PTTL", key) for key in server.cli("KEYS", "*")}


async def test_the_first_waiter_keeps_its_place_when_it_renews_its_claim(drained, crowd):
    limiter = await drained(TokenBucket(1, 1))
    for tenant in "abc":
        await crowd.join([tenant], limiter, tenant=tenant)
    await crowd.run(3)
    assert crowd.served == {"a": 1, "b": 2, "c": 3}
