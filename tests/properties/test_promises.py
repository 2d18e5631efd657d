"""The promises that every strategy makes, checked after each step of a generated history."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlimit_async import LeakyBucket
from tests.properties.histories import (
    KINDS,
    YEAR,
    each_kind,
    history,
    in_own_loop,
    limits_of,
    player_on,
    randoms,
    some_cost,
)
from tests.properties.model import SECOND, micros, model_of
from tests.support.timeline import START

VERBS = ["try_acquire", "acquire", "charge", "settle"] * 3 + ["refund", "block", "update"]
every_kind = pytest.mark.parametrize("kind", [*KINDS, "several"])


async def moments(limits, random, every):
    """Play a history in memory, and pause after about one step in `every`."""
    async with player_on(None, limits) as player:
        for step in history(random, limits, VERBS):
            player.advance(step.gap)
            await player.take(step)
            ends = player.now + micros((await player.limiter.peek("k")).reset_after)
            if ends > START * SECOND + 50 * YEAR:
                return  # The clock would run out of range.
            if random.randrange(every) == 0:
                yield player, player.limiter


@every_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_a_denied_call_passes_after_retry_after_and_no_sooner(kind, data, random):
    async for player, limiter in moments(data.draw(limits_of(kind)), random, every=3):
        cost = {name: some_cost(random, each) for name, each in limiter.limits.items()}
        if not (decision := await limiter.try_acquire("k", cost=cost)):
            player.advance(micros(decision.retry_after) - 1)
            assert (await limiter.try_acquire("k", cost=cost)).retry_after == 0.000001
            player.advance(1)
            assert await limiter.try_acquire("k", cost=cost)


@each_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_a_cost_of_remaining_passes_and_one_more_does_not(kind, data, random):
    async for _, limiter in moments(data.draw(limits_of(kind)), random, every=2):
        decision = await limiter.try_acquire("k")
        if decision.remaining < decision.capacity:
            assert not await limiter.try_acquire("k", cost=decision.remaining + 1)
        if decision.remaining:
            assert await limiter.try_acquire("k", cost=decision.remaining)


@every_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_after_reset_after_a_key_is_like_a_new_one(kind, data, random):
    async for player, limiter in moments(data.draw(limits_of(kind)), random, every=6):
        player.advance(micros((await limiter.peek("k")).reset_after))
        await limiter.reset("new")
        for _ in range(3):
            cost = {name: some_cost(random, each) for name, each in limiter.limits.items()}
            old, new = [await limiter.try_acquire(key, cost=cost) for key in ("k", "new")]
            assert old == new


@each_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_a_cost_of_zero_changes_nothing_and_passes_when_anything_would(kind, data, random):
    async for _, limiter in moments(data.draw(limits_of(kind)), random, every=1):
        before = await limiter.peek("k")
        free = await limiter.try_acquire("k", cost=0)
        assert await limiter.peek("k") == before
        assert free.retry_after <= before.retry_after


@each_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_a_settlement_never_frees_what_later_calls_use(kind, data, random):
    limits = data.draw(limits_of(kind))
    strategy, ledger = limits["a"], []  # Each entry: a permit, and what no verb has taken back.
    refunded = set()
    verbs = ["acquire", "acquire", "charge", "settle", "settle"] * 3 + ["refund", "refund", "reset"]

    def quota(amount):
        """In the unit of `in_use`."""
        outlet = isinstance(strategy, LeakyBucket)
        return model_of(strategy).time_for(amount) if outlet else min(amount, strategy.capacity)

    async def in_use():
        status = await player.limiter.peek("k")
        outlet = isinstance(strategy, LeakyBucket)
        return micros(status.reset_after) if outlet else status.capacity - status.remaining

    async with player_on(None, limits) as player:
        for step in history(random, limits, verbs):
            player.advance(step.gap // 4)
            cost = step.amount["a"]
            if step.verb == "settle" and player.permits:
                permit, before = player.permit_for(step), await in_use()
                index = next(i for i, entry in enumerate(ledger) if entry[0] is permit)
                if id(permit) in refunded:
                    continue  # That would give one charge back twice.
                await permit.settle(0)
                ledger[index][1] = 0
                later = sum(amount for _, amount, at in ledger[index:] if at == player.now)
                assert min(before, quota(later)) <= await in_use() <= before, step
            elif step.verb in ("refund", "reset"):
                await player.take(step)
                cost = cost if step.verb == "refund" else sum(entry[1] for entry in ledger)
                for entry in reversed(ledger):
                    taken = min(cost, entry[1])
                    entry[1], cost = entry[1] - taken, cost - taken
                    if taken and step.verb == "refund":
                        refunded.add(id(entry[0]))
            elif (result := await player.take(step)) or step.verb == "charge":
                ledger.append([result, cost, player.now])
