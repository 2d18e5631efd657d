"""Leases agree with the naive model, in Python and in Lua.

The counts are driven directly, so that renewals come at any instant, late, or not at all.
"""

import itertools
from dataclasses import dataclass
from datetime import timedelta
from random import Random

import pytest

from distlimit_async import Concurrency
from distlimit_async._core.changes import GiveBack, Renew, Reset
from distlimit_async.calls import Call, Limit
from tests.properties.model import micros, model_of
from tests.support.stores import SQL

LEASE = micros(30)

# The gaps and verbs to draw from. A crowd makes a long log. A few holders keep emptying theirs.
CROWD = (
    [0] * 6 + [1, 1000, LEASE // 100, LEASE // 30],
    [*["take"] * 6, *["renew"] * 5, *["release"] * 3, "renew, and lose the reply", "wait"],
)
FEW = (
    [0, 0, 1, LEASE // 30, LEASE // 10, LEASE // 3],
    [*["take"] * 6, *["renew"] * 8, *["release"] * 6, "renew, and lose the reply", "wait"],
)


async def free_slots(counts):
    (status,) = (await counts.peek(Call(("k",), (0,)))).statuses
    return status.remaining


@dataclass(eq=False)
class Holder:
    slots: int
    receipt: object
    charge: int | None  # the model's name for it, or None once its fate is unknown
    ends: int

    def change(self, kind):
        held = 0 if self.charge is None else self.slots
        return kind(0, "k", self.slots, self.receipt, held)


@pytest.mark.parametrize("store", ["memory", "redis", *SQL], indirect=True)
@pytest.mark.parametrize("limit", [1, 7, 200, 10**12])
@pytest.mark.parametrize(("gaps", "verbs"), [CROWD, FEW], ids=["a crowd", "a few"])
async def test_takes_renewals_and_releases_in_any_order(backend, clock, limit, gaps, verbs):
    dice, slots, names = Random(limit), Concurrency(limit, lease=30), itertools.count()
    counts = backend.prepare([Limit("test", "concurrent", slots, False)])
    model, holders = model_of(slots), []

    for step in range(800):
        clock.advance(timedelta(microseconds=dice.choice(gaps)))
        now, verb = clock.now(), dice.choice(verbs) if holders else "take"
        holder = holders and dice.choice(holders)
        if step % 300 == 299:
            await counts.adjust([Reset(0, "k")])
            model = model_of(slots)
            for each in holders:
                each.ends = now
        elif verb == "take":
            cost = dice.randint(1, limit // 40 + 1)
            answer = await counts.take(Call(("k",), (cost,)))
            assert answer.wait == model.retry_after(now, cost)
            if answer.allowed:
                receipt = answer.receipt(0)
                holders.append(Holder(cost, receipt, name := next(names), now + LEASE))
                model.charge(now, cost, name)
        elif verb == "wait":  # until a lease is about to end, or just has
            if dice.random() < 0.3:
                gap = max(holder.ends - now - dice.randint(0, 1), 0)
                clock.advance(timedelta(microseconds=gap))
        elif verb == "release":
            holders.remove(holder)
            if holder.charge is not None:
                await counts.adjust([holder.change(GiveBack)])
                model.release(holder.charge)
        else:
            (receipt,) = await counts.adjust([holder.change(Renew)])
            assert (receipt is not None) == (now < holder.ends)
            if receipt is None:
                holders.remove(holder)
            else:
                model.release(holder.charge)
                model.charge(now, holder.slots, name := next(names))
                holder.charge = None
                if verb == "renew":
                    holder.receipt, holder.charge, holder.ends = receipt, name, now + LEASE
        assert await free_slots(counts) == model.remaining(clock.now()), (step, verb)


@pytest.mark.parametrize("store", ["memory", "redis", *SQL], indirect=True)
async def test_the_last_holder_keeps_its_slot_for_a_whole_lease_after_a_renewal(backend, clock):
    counts = backend.prepare([Limit("test", "concurrent", Concurrency(2, lease=30), False)])
    receipts = []
    for _ in range(2):
        answer = await counts.take(Call(("k",), (1,)))
        receipts.append(answer.receipt(0))
        clock.advance(10)
    await counts.adjust([GiveBack(0, "k", 1, receipts[0], 1)])
    await counts.adjust([Renew(0, "k", 1, receipts[1], 1)])

    clock.advance(29)
    assert await free_slots(counts) == 1
    clock.advance(1)
    assert await free_slots(counts) == 2
