"""Python and Lua agree on claims, bookings, priorities, tenants and wake-ups, field for field.

The counts are driven directly, by callers that keep what a waiter would keep but are less orderly.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from random import Random

import pytest

from distlimit_async import Concurrency, MemoryBackend, RedisBackend
from distlimit_async._core import changes as change
from distlimit_async._core.rules.queue import JUDGED_CLAIMS
from distlimit_async.calls import NO_WAIT, Call, Limit, Place, Terms, Turn
from distlimit_async.testing import ManualClock
from distlimit_async.units import FOREVER, MILLISECOND, SECOND
from tests.support.timeline import START, STRATEGIES, resized

STEPS = 500
FEW, MANY = 10, 80  # callers
SHARE_OF_A_PERIOD = [0, 0, 0, 0.0001, 0.001, 0.002, 0.01, 0.02, 0.05, 0.1]
PERIOD = 60 * SECOND
KINDS = STRATEGIES | {"slots": Concurrency(10, lease=60)}


@dataclass
class Caller:
    tier: int
    keys: tuple
    costs: tuple
    terms: Terms
    places: list = field(default_factory=list)
    due_in: int = 0


class Twins:
    """The same limits on both backends. Each verb is run on both, and must do the same."""

    def __init__(self, strategies, redis):
        self.redis, self.memory = redis, MemoryBackend(clock=redis.clock)
        self.woken = {redis: [], self.memory: []}
        self.strategies, self.seen = strategies, Counter()
        tiers = [strategies, [resized(each, 8) for each in strategies]]
        limits = [[Limit("test", str(n), each, True) for n, each in enumerate(t)] for t in tiers]
        self.counts = [(redis.prepare(each), self.memory.prepare(each)) for each in limits]

    async def decide(self, verb, tier, keys, costs, terms):
        """Returns the turn, whether the call was admitted, and each backend's receipts."""
        (in_lua, in_python), call = self.counts[tier], Call(keys, costs, terms)
        lua = await getattr(in_lua, verb)(call)
        turn = self.turn(lua)
        self.memory.store.new_claim = lambda: turn.claim  # Ids are random, and break ties.
        if verb == "judge":  # which only a backend with shards needs as a verb
            python = in_python._rules.judge(call, self.redis.clock.now(), write=True)
        else:
            python = await getattr(in_python, verb)(call)
        assert self.figures(lua) == self.figures(python), (verb, call)
        assert turn == self.turn(python), (verb, call)
        await self.compare_wake_ups()
        for backend, woken in self.woken.items():
            backend.claimants[turn.claim] = lambda woken=woken: woken.append(turn.claim)
        self.seen.update(claimed=bool(turn.claim), booked=bool(lua.allowed and turn.delay))
        self.seen["far back"] += turn.renew_in > JUDGED_CLAIMS * terms.poll
        return turn, lua.allowed, [receipts_of(lua), receipts_of(python)]

    async def adjust(self, tier, changes, python_changes=None):
        """Returns each backend's receipt for the first change."""
        in_lua, in_python = self.counts[tier]
        lua, python = (
            await in_lua.adjust(changes),
            await in_python.adjust(python_changes or changes),
        )
        assert [*map(shape, lua)] == [*map(shape, python)], changes
        self.seen.update(renewed=isinstance(changes[0], change.Renew) and lua[0] is not None)
        await self.compare_wake_ups()
        return lua[0], python[0]

    async def compare_wake_ups(self):
        await asyncio.sleep(0)
        lua, python = self.woken.values()
        assert lua == python
        self.seen.update(woken=len(lua))
        lua.clear()
        python.clear()

    @staticmethod
    def figures(answer):
        charged = [receipt is not None for receipt in receipts_of(answer)]
        return answer.allowed, answer.blocked, answer.statuses, charged

    @staticmethod
    def turn(answer):
        """An admission that met no queue says nothing, whether or not it was judged."""
        return answer.turn or Turn([None] * len(answer.statuses))


def shape(result):
    """How much was freed; or whether there is a receipt, whose generation is random."""
    return result if isinstance(result, int | None) else "receipt"


def receipts_of(answer):
    return [answer.receipt(index) for index in range(len(answer.statuses))]


def new_caller(dice, width, crowd=FEW):
    terms = Terms(
        priority=dice.choice([0, 0, 0, 0, 1, -1]),
        owner=dice.randint(1, crowd - 2) << 15,  # Lua first compares the low 16 bits.
        waits=True,
        max_wait=dice.choice([FOREVER, FOREVER, FOREVER, PERIOD]),
        tenant=dice.choice([None, None, "a", "b}%", b"\xff" * 32]),
        # Lua keeps a running sum of a long queue's weights, which is exact only for round ones.
        weight=dice.choice([1.0, 1.0, 2.0, *([0.3, 1e-6, 1e6] if crowd == FEW else [0.25])]),
        horizon=dice.choice([0, 100 * MILLISECOND, 900 * MILLISECOND]),
        linger=dice.choice([0, 20 * MILLISECOND, 900 * MILLISECOND]),
        poll=dice.choice([SECOND // 2, 20 * SECOND, PERIOD]),
    )
    keys = tuple(dice.choice("kkkj") for _ in range(width))
    costs = tuple(dice.choice([0, 1, 1, 1, 1, 2, 3, 8]) for _ in range(width))
    return Caller(dice.choice([0, 0, 0, 1]), keys, costs, terms, [None] * width)


async def ask(twins, dice, caller):
    """Returns the receipts if it is admitted."""
    terms = caller.terms._replace(
        places=caller.places if any(caller.places) else (),
        late=dice.choice([0, 0, 0, SECOND]),
        book_on=dice.choice([None, None, dice.randrange(len(caller.keys))]),
        elsewhere=dice.choice([0] * 9 + [5 * SECOND]),
    )
    turn, admitted, receipts = await twins.decide(
        "judge" if terms.elsewhere else "take", caller.tier, caller.keys, caller.costs, terms
    )
    for index, tags in enumerate(turn.tags):
        next_tag = dice.choice([None, tags and tags[1] + dice.random()])
        backlog, weight = dice.choice([1, 3, 50]), terms.weight + dice.choice([0, 0, 1.5])
        caller.places[index] = tags and Place(*tags, backlog, weight, next_tag, not admitted)
    caller.due_in = turn.delay
    caller.terms = caller.terms._replace(claim=turn.claim, rank=turn.rank)
    return receipts if admitted else None


async def interfere(twins, dice, width, charges):
    caller = new_caller(dice, width)
    index, verb = dice.randrange(width), dice.choice(["take", "peek", "adjust", "settle"])
    if verb == "adjust":
        count, amount = (index, caller.keys[index]), dice.randint(1, 4)
        adjustments = [
            change.Charge(*count, amount),
            *[change.Refund(*count, amount)] * 2,
            change.Reset(*count),
            *[change.Block(*count, whole_key, 2 * SECOND) for whole_key in (False, True)],
            *[change.Unblock(*count, whole_key) for whole_key in (False, True)],
        ]
        await twins.adjust(caller.tier, [dice.choice(adjustments)])
    elif verb != "settle":
        ahead = tuple(dice.randint(0, 5) for _ in range(width))
        estimates = [caller.terms._replace(ahead=ahead), Terms(owner=1, ahead=ahead)]
        terms = dice.choice([NO_WAIT, Terms(priority=1), *(estimates if verb == "peek" else ())])
        await twins.decide(verb, caller.tier, caller.keys, caller.costs, terms)
    elif charges:
        caller, receipts = charges.pop()
        if cost := caller.costs[index]:
            key, is_leased = caller.keys[index], twins.strategies[index].is_leased
            kind = change.Renew if is_leased and dice.random() < 1 / 3 else change.GiveBack
            both = ([kind(index, key, cost, own[index], cost)] for own in receipts)
            renewed = await twins.adjust(caller.tier, *both)
            if kind is change.Renew and all(renewed):
                for own, receipt in zip(receipts, renewed, strict=True):
                    own[index] = receipt
                charges.append((caller, receipts))


@pytest.mark.parametrize(("width", "crowd"), [(1, FEW), (3, FEW), (2, MANY)])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_crowd_of_waiters(redis_url, kind, width, crowd):
    dice, clock = Random(f"{kind} {width}"), ManualClock(START)
    others = [each for name, each in STRATEGIES.items() if name != "calendar"]
    strategies = [KINDS[kind], *dice.sample(others, width - 1)]
    callers, charges = [new_caller(dice, width, crowd) for _ in range(crowd)], []
    async with RedisBackend(redis_url, clock=clock, timeout=30) as redis:
        twins = Twins(strategies, redis)
        for _ in range(STEPS):
            caller, gap = (
                dice.choice(callers),
                int(dice.choice(SHARE_OF_A_PERIOD) * PERIOD * 2 / crowd),
            )
            if (luck := dice.random()) < 0.25:
                await interfere(twins, dice, width, charges)
            elif luck < 0.3:
                claim = caller.terms.claim
                changes = [change.Withdraw(n, key, claim) for n, key in enumerate(caller.keys)]
                await twins.adjust(caller.tier, changes)
                callers[callers.index(caller)] = new_caller(dice, width, crowd)
            elif receipts := await ask(twins, dice, caller):
                charges.append((caller, receipts))
            elif luck > (
                0.85 if crowd == FEW else 0.985
            ):  # It comes back as its turn is due, or in time to be booked.
                early = dice.choice([0, caller.terms.horizon // 2])
                clock.advance(timedelta(microseconds=max(caller.due_in - early, 0)))
                await ask(twins, dice, caller)
            clock.advance(timedelta(microseconds=gap))
    wanted = "claimed", "woken", "booked" if crowd == FEW else "far back"
    if kind == "slots":
        wanted = "claimed", "woken", *["renewed"] * (width == 1)
    assert all(twins.seen[each] for each in wanted), twins.seen
