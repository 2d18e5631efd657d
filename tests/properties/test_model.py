"""The strategies agree with the naive models. test_parity.py carries that over to Lua."""

import math
from fractions import Fraction
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlimit_async import CostTooLarge, SlidingWindowLog
from tests.properties.histories import (
    KINDS,
    MOST,
    YEAR,
    Step,
    each_kind,
    history,
    in_own_loop,
    player_on,
    randoms,
)
from tests.properties.model import SECOND, micros, model_of
from tests.support.stores import SQL

CALLS = ["try_acquire", "acquire", "peek"]
WINDOWS = ["fixed", "first_call", "calendar", "log", "segments", "counter"]
wherever_python_decides = pytest.mark.parametrize("store", ["memory", *SQL], indirect=True)


def settle(model, now, owner, paid, total):
    """`paid` has each of the call's charges: what it holds, and what could not be given back."""
    if (more := total - sum(map(sum, paid))) > 0:
        model.charge(now, more, owner)
        paid.append([more, 0])
    for position in reversed(range(len(paid))):
        held, used = paid[position][0], math.ceil(model.used(now))
        if (excess := min(held, sum(map(sum, paid[:position])) + held - total)) > 0:
            model.refund(now, excess, owner)
            paid[position][0] -= excess
            paid[position][1] += max(excess - (used - math.ceil(model.used(now))), 0)


async def compare(player, strategy, steps):
    """Take each step on the limiter and on the model, and compare what they say."""
    model, paid = model_of(strategy), {}
    for step in steps:
        player.advance(step.gap)
        now, cost = player.now, step.amount["a"]
        wait = model.retry_after(now, cost) if step.verb in CALLS else 0
        decision = await player.take(step)
        if step.verb == "acquire" and not wait:
            paid[id(decision)] = [[cost, 0]]
            model.charge(now, cost, id(decision))
        elif step.verb in ("try_acquire", "charge") and not wait:
            model.charge(now, cost)
        elif step.verb == "refund":
            model.refund(now, cost)
        elif step.verb == "reset":
            model = model_of(strategy)
        elif step.verb == "settle" and player.permits:
            settle(model, now, owner := id(player.permit_for(step)), paid[owner], cost)
        if decision is None:
            decision = await player.limiter.peek(step.key)
            wait = model.retry_after(now, 1)
        reset_after = model.reset_after(now)
        if reset_after > 99 * YEAR:
            return  # The models do not cap a debt.
        assert (decision.allowed, micros(decision.retry_after)) == (not wait, wait), step
        assert decision.remaining == model.remaining(now), step
        assert micros(decision.reset_after) == reset_after, step


@each_kind
@wherever_python_decides
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_calls_charges_and_refunds(store, kind, data, random):
    limits = {"a": data.draw(KINDS[kind])}
    steps = history(random, limits, [*CALLS, "charge", "refund"] * 4 + ["reset"])
    async with player_on(store, limits) as player:
        await compare(player, limits["a"], steps)


@pytest.mark.parametrize("kind", WINDOWS)
@wherever_python_decides
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_settlements_in_any_order(store, kind, data, random):
    limits = {"a": data.draw(KINDS[kind])}
    steps = history(random, limits, ["acquire", "acquire", "settle", "settle", "charge", "peek"])
    async with player_on(store, limits) as player:
        await compare(player, limits["a"], steps)


@pytest.mark.parametrize("segments", [None, 500])
async def test_a_long_log_with_old_entries_settled(store, segments):
    def steps(random):
        for index in range(700):
            verb = "acquire" if index < 300 else random.choice(["acquire", "settle", "peek"])
            cost = random.randint(0, 10**6 if verb == "peek" else 4000)
            gap = 400 * SECOND if index in (500, 650) else random.choice([0, SECOND, 2 * SECOND])
            yield Step(gap, verb, "k", {"a": cost}, random.randint(1, 300))
        for _ in range(10):
            yield Step(SECOND, "refund", "k", {"a": random.randint(1, 20_000)}, 0)

    log = SlidingWindowLog(10**6, 600, segments=segments)
    async with player_on(store, {"a": log}) as player:
        await compare(player, log, steps(Random(1)))


class Amounts:
    """The last override and the last scale, each with its end."""

    def __init__(self, own):
        self.own, self.changes = own, {}

    def note(self, step, now):
        if step.verb == "remove_override":
            self.changes.pop("override", None)
        elif step.verb in ("override", "scale"):
            value, lasts = step.amount
            ends = math.inf if lasts is None else now + lasts // lasts.resolution
            self.changes[step.verb] = value["a"] if step.verb == "override" else value, ends

    def at(self, now):
        live = {verb: value for verb, (value, ends) in self.changes.items() if now < ends}
        exact = live.get("override", self.own) * Fraction(str(live.get("scale", 1)))
        return exact and min(max(math.floor(exact), 1), MOST)

    def starts(self, now):
        """Of the stretches of time in which the amount stays the same."""
        return sorted({now, *(ends for _, ends in self.changes.values() if now < ends < math.inf)})


def first_fit(model, amounts, now, cost):
    """The wait until the cost fits under the amount of that instant; None if it never does."""
    starts = amounts.starts(now)
    for start, end in zip(starts, [*starts[1:], math.inf], strict=True):
        if cost <= (amount := amounts.at(start)):
            model.strategy.capacity = amount
            if (fits_at := start + model.retry_after(start, cost)) < end:
                return fits_at - now
    return None


@pytest.mark.parametrize("kind", WINDOWS)
@pytest.mark.parametrize("store", ["memory", "redis", *SQL], indirect=True)
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_overrides_and_scales(store, kind, data, random):
    strategy = data.draw(KINDS[kind])
    model, amounts = model_of(strategy), Amounts(strategy.limit)
    model.strategy = SimpleNamespace(**vars(strategy))
    verbs = ["try_acquire", "acquire"] * 3 + ["charge", "override", "scale", "remove_override"]
    async with player_on(store, {"a": strategy}) as player:
        for step in history(random, {"a": strategy}, verbs):
            player.advance(step.gap)
            amounts.note(step, now := player.now)
            if step.verb not in CALLS:
                await player.take(step)
                if step.verb == "charge":
                    model.charge(now, step.amount["a"])
            elif cost := step.amount["a"]:
                if all(0 < amounts.at(start) < cost for start in amounts.starts(now)):
                    with pytest.raises(CostTooLarge):
                        await player.take(step)
                    continue
                wait, decision = first_fit(model, amounts, now, cost), await player.take(step)
                assert decision.capacity == amounts.at(now), step
                retry_after = decision.retry_after
                assert (None if retry_after == math.inf else micros(retry_after)) == wait, step
                if decision:
                    model.charge(now, cost)
            (usage,) = (await player.limiter.usage("k")).values()
            assert (usage.used, usage.capacity) == (math.ceil(model.used(now)), amounts.at(now))
