"""Every store gives the same decisions as memory, field for field."""

import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.histories import KINDS, history, in_own_loop, limits_of, player_on, randoms
from tests.support.stores import SQL

FIELDS = ["allowed", "remaining", "capacity", "retry_after", "reset_after", "limit_name", "blocked"]
VERBS = [
    *["try_acquire", "acquire", "acquire", "settle", "settle"] * 3,
    *["follow"] * 3,
    *["charge", "refund", "refund", "peek", "reset", "block", "unblock"],
]
every_store = pytest.mark.parametrize("store", ["redis", *SQL], indirect=True)
every_kind = pytest.mark.parametrize("kind", [*KINDS, "several"])


def fields(decision):
    if decision is None:
        return None
    return {name: getattr(decision, name) for name in FIELDS} | dict(decision.limits)


@every_store
@every_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_one_call_at_a_time(store, kind, data, random):
    limits = data.draw(limits_of(kind))
    async with player_on(None, limits) as python, player_on(store, limits) as shared:
        for step in history(random, limits, [*VERBS, "update"], keys="kkkj", huge=True):
            python.advance(step.gap)
            shared.advance(step.gap)
            assert fields(await shared.take(step)) == fields(await python.take(step)), step
            after = [fields(await each.limiter.peek(step.key)) for each in (shared, python)]
            assert after[0] == after[1], step


@every_store
@every_kind
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_in_batches(store, kind, data, random):
    limits = data.draw(limits_of(kind))
    steps = history(random, limits, VERBS, length=80, keys="kkkj", huge=True)
    async with player_on(None, limits) as python, player_on(store, limits) as shared:
        while batch := list(itertools.islice(steps, random.randint(2, 12))):
            batch.sort(key=lambda step: step.verb == "acquire")  # Settle only permits in hand.
            settles = [step for step in batch if step.verb == "settle"]
            for step in settles[1:]:  # A settlement may take two trips.
                batch.remove(step)
            python.advance(batch[0].gap)
            shared.advance(batch[0].gap)
            # A call that finds the limiter's record expired goes again, after the others.
            await shared.limiter.acquire("another", cost=0)
            expected = [fields(await python.take(step)) for step in batch]
            results = await asyncio.gather(*map(shared.take, batch))
            for step, result, wanted in zip(batch, results, expected, strict=True):
                assert fields(result) == wanted, f"{step} among {batch}"
