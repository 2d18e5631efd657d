import asyncio

from distlimit_async import FixedWindow, LeakyBucket, SlidingWindowLog, TokenBucket
from tests.support.timeline import STRATEGIES, allowed, denied, expect, remaining

LLM = {"requests": SlidingWindowLog(5, 60), "tokens": TokenBucket(600, 60)}
TEAM = {"org": FixedWindow(3, 60), "user": SlidingWindowLog(2, 60)}


def member(user, org="acme"):
    return {"org": org, "user": user}


async def test_a_denied_call_costs_nothing_anywhere(make):
    limiter = make([FixedWindow(10, 1), FixedWindow(100, 60)])
    decisions = await asyncio.gather(*(limiter.try_acquire("k") for _ in range(200)))
    assert sum(map(bool, decisions)) == 10
    assert await remaining(limiter) == {"1s": 0, "1m": 90}


async def test_no_strategy_is_charged_when_another_denies(make):
    limiter = make({**STRATEGIES, "gate": FixedWindow(1, 60)})
    await limiter.charge("k", cost={"gate": 1})
    expect(await limiter.try_acquire("k"), denied(limit_name="gate"))
    assert await remaining(limiter) == {**dict.fromkeys(STRATEGIES, 10), "gate": 0}


async def test_two_limits_on_one_key_count_apart(make):
    limiter = make("5/10s; 60/hour")
    await limiter.try_acquire("k")
    assert await remaining(limiter) == {"10s": 4, "1h": 59}


async def test_a_decision_sums_up_its_limits(play):
    await play(
        [FixedWindow(3, 10), FixedWindow(5, 60)],
        (0, "try", 2, allowed(remaining=1, capacity=3, limit_name="10s", reset_after=60)),
        (0, "try", 2, denied(remaining=1, limit_name="10s", retry_after=10)),
        (10, "try", 2, allowed(remaining=1, reset_after=50)),
        (10, "try", 2, denied(limit_name="1m", retry_after=50)),
        (20, "try", 1, allowed(remaining=0, capacity=5, limit_name="1m")),
    )


async def test_a_denial_names_the_longest_wait_and_still_gives_the_smallest_remaining(make):
    limiter = make({"pace": LeakyBucket(1, 1), "tokens": FixedWindow(100, 60)})
    await limiter.try_acquire(cost={"tokens": 70})
    decision = await limiter.try_acquire(cost={"tokens": 70})
    expect(decision, denied(limit_name="tokens", retry_after=60, remaining=0, capacity=1))
    expect(decision.limits["pace"], {"remaining": 0, "retry_after": 1, "reset_after": 1})
    expect(decision.limits["tokens"], {"remaining": 30, "capacity": 100, "retry_after": 60})


async def test_a_limit_left_out_of_a_cost_is_charged_one_in_a_call(make):
    limiter = make(LLM)
    await limiter.try_acquire("k", cost={"tokens": 400})
    await limiter.acquire("k", cost={"requests": 0})
    await limiter.try_acquire("k")
    assert await remaining(limiter) == {"requests": 3, "tokens": 198}


async def test_a_limit_left_out_is_untouched_by_charge_refund_and_settle(make):
    limiter = make(LLM)
    permit = await limiter.acquire("k", cost={"tokens": 400})
    await permit.settle({"tokens": 100})
    await limiter.charge("k", cost={"tokens": 50})
    await limiter.refund("k", cost={"tokens": 20})
    assert await remaining(limiter) == {"requests": 4, "tokens": 470}


async def test_one_settlement_may_charge_one_limit_and_refund_another(make):
    limiter = make(LLM)
    permit = await limiter.acquire("k", cost={"tokens": 400})
    await permit.settle({"requests": 3, "tokens": 0})
    assert await remaining(limiter) == {"requests": 2, "tokens": 600}


async def test_changing_the_mappings_later_does_not_mislead_a_permit(make):
    limiter, key, cost = make(LLM), {"requests": "k", "tokens": "k"}, {"tokens": 400}
    permit = await limiter.acquire(key, cost=cost)
    key["tokens"], cost["tokens"] = "other", 1
    await permit.settle({"tokens": 100})
    assert await remaining(limiter) == {"requests": 4, "tokens": 500}


async def test_one_named_limit_takes_a_plain_cost(play):
    await play({"tokens": "100/s"}, (0, "try", 40, allowed(remaining=60, limit_name="tokens")))


async def test_each_limit_may_have_its_own_key(make):
    limiter = make(TEAM)
    for key, verdict in [
        (member("ann"), allowed()),
        (member("ann"), allowed()),
        (member("ann"), denied(limit_name="user")),
        (member("ann", org="other"), denied(limit_name="user")),
        (member("bob"), allowed()),
        (member("cat"), denied(limit_name="org")),
    ]:
        expect(await limiter.try_acquire(key), verdict, key)
    assert await remaining(limiter, member("cat", org="other")) == {"org": 3, "user": 2}


async def test_a_plain_key_is_that_key_for_every_limit(make):
    limiter = make(TEAM)
    await limiter.try_acquire("x")
    assert await remaining(limiter, member("x", org="x")) == {"org": 2, "user": 1}


async def test_other_verbs_act_on_the_limits_named(make):
    limiter = make(TEAM)
    await limiter.try_acquire(member("ann"))
    await limiter.reset({"user": "ann"})
    assert await remaining(limiter, member("ann")) == {"org": 2, "user": 2}
    await limiter.charge({"user": "ann"}, cost=1)
    await limiter.refund({"org": "acme"}, cost=1)
    assert await remaining(limiter, member("ann")) == {"org": 3, "user": 1}
