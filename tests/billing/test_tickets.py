"""Settling a call in another process, by its ticket."""

import asyncio
import math
import re
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distlimit_async import (
    AsyncLimiter,
    BackendMisconfigured,
    CalendarWindow,
    FixedWindow,
    MemoryBackend,
    RedisBackend,
    TokenBucket,
)
from tests.billing.conftest import used
from tests.properties.histories import (
    KINDS,
    history,
    in_own_loop,
    limits_of,
    player_on,
    randoms,
)
from tests.support.proxy import Proxy
from tests.support.servers import Server

QUOTA = CalendarWindow(1000, "year")
LLM = {"requests": "10/minute", "tokens": QUOTA}
WEEK = timedelta(days=7)
noises = st.lists(st.sampled_from("Az0-_+/=. \n\0é\ud800"), max_size=3).map("".join)


@pytest.mark.parametrize("kind", [*KINDS, "several"])
@settings(max_examples=4)
@given(data=st.data(), random=randoms)
@in_own_loop
async def test_a_ticket_settles_as_its_permit_would(store, kind, data, random):
    limits = data.draw(limits_of(kind))
    verbs = ["acquire", "acquire", "settle", "settle", "settle", "charge"]
    async with player_on(None, limits) as plain, player_on(store, limits) as player:
        for step in history(random, limits, verbs, length=30, huge=True):
            for each in plain, player:
                each.advance(min(step.gap, 5 * 3600 * 10**6))  # so that no ticket expires
            await plain.take(step)
            if step.verb == "settle" and player.permits and random.random() < 0.7:
                for _ in range(2):
                    assert await player.limiter.settle(player.permit_for(step).ticket, step.amount)
            else:
                await player.take(step)
            assert await player.limiter.usage("k") == await plain.limiter.usage("k"), step


async def test_the_permit_and_its_ticket_keep_one_account(make):
    limiter, worker = make(QUOTA), make(QUOTA)
    permit = await limiter.acquire("k", cost=100)
    assert await permit.settle(150) is True
    ticket = permit.ticket
    for settle, total in [(worker.settle, 300), (None, 300), (None, 20), (worker.settle, 100)]:
        assert await (settle(ticket, total) if settle else permit.settle(total)) is True
        assert await used(limiter) == total
    assert permit.ticket == ticket


async def test_twin_calls_have_tickets_of_their_own(make):
    limiter = make(QUOTA)
    for permit in [await limiter.acquire("k", cost=0) for _ in range(3)]:
        await limiter.settle(permit.ticket, 10)
    assert await used(limiter) == 30


@pytest.mark.parametrize("amount", [100, math.inf])
async def test_any_tier_settles_by_the_amounts_of_the_call(make, clock, amount):
    free = make(TokenBucket(10, 100))
    tier = free.with_amounts(amount)
    permit = await tier.acquire("k", cost=1)
    await free.with_amounts(0).settle(permit.ticket, 100)
    assert (await tier.peek("k")).reset_after == 100


@pytest.mark.parametrize(
    "key", ["", "a b/c?d=é&\"'\\\n\0", "{%}:", "\ud83d\ude00", "😀" * 200, "x" * 10**5], ids=len
)
async def test_any_key_survives(make, key):
    limiter = make(LLM)
    ticket = (await limiter.acquire({"requests": "r", "tokens": key})).ticket
    assert re.fullmatch(r"dl1\.[\w-]{1,2000}", ticket, re.ASCII)
    await limiter.settle(ticket, {"tokens": 70})
    assert await used(limiter, {"tokens": key}) == 70
    assert await used(limiter, {"requests": "r"}) == 1


@settings(max_examples=150)
@given(start=st.integers(0, 999), length=st.integers(0, 999), noise=noises)
@in_own_loop
async def test_a_damaged_ticket_changes_nothing(start, length, noise):
    limiter = AsyncLimiter(QUOTA)
    ticket = (await limiter.acquire("k", cost=5)).ticket
    start %= len(ticket) + 1
    head, tail = ticket[:start], ticket[start:]
    other = "B" if tail.startswith("A") else "A"
    damaged = {head, tail, head + noise + tail[length:], head + other + tail[1:]}
    for text in damaged - {ticket}:
        with pytest.raises(ValueError, match="damaged"):
            await limiter.settle(text, 900)
    assert await used(limiter) == 5


async def test_what_is_no_ticket_gets_a_short_error():
    limiter = AsyncLimiter(QUOTA)
    permit = await limiter.acquire()
    for text in permit.ticket * 10**5, "dl1." + "A" * 10**5, "dl2" + permit.ticket[3:]:
        with pytest.raises(ValueError, match="damaged") as error:
            await limiter.settle(text, 1)
        assert len(str(error.value)) < 200
    for thing in permit, permit.ticket.encode(), None:
        with pytest.raises(TypeError, match="ticket must be the str"):
            await limiter.settle(thing, 1)


async def test_another_limiters_ticket_is_refused(make):
    ticket = (await make(LLM).acquire("k")).ticket
    others = [
        (make(LLM, name="other"), {"tokens": 5}, "another limiter's"),
        (AsyncLimiter(LLM, MemoryBackend(), name="test"), {"tokens": 5}, "another limiter's"),
        (make({"tokens": FixedWindow(9, 60)}), {"tokens": 5}, "not for limit 'tokens'"),
        (make({"tokens": QUOTA}), 5, "must be a mapping"),
        (make(LLM), {"token": 5}, "names 'token'"),
        (make(LLM), {"tokens": -1}, "from 0"),
    ]
    for limiter, cost, message in others:
        with pytest.raises(ValueError, match=message):
            await limiter.settle(ticket, cost)
    assert await used(make({"tokens": QUOTA})) == 1


async def test_a_ticket_is_good_for_seven_days(make, clock):
    limiter = make(QUOTA)
    ticket = (await limiter.acquire("k", cost=5)).ticket
    await limiter.settle(ticket, 50)
    clock.advance(WEEK - timedelta(microseconds=1))
    assert await limiter.settle(ticket, 50)
    clock.advance(timedelta(microseconds=1))
    with pytest.raises(ValueError, match="expired"):
        await limiter.settle(ticket, 50)
    assert await used(limiter) == 50


async def test_a_shadowed_call_stays_uncharged(make):
    limiter = make("1/hour", shadow=True)
    await limiter.acquire("k")
    assert await limiter.settle((await limiter.acquire("k")).ticket, 9)
    assert await used(limiter) == 1


@pytest.fixture
async def on_redis(server, redis_url, clock):
    with Proxy(server.port) as proxy:
        async with RedisBackend(proxy.url, clock=clock, timeout=30) as backend:
            yield AsyncLimiter(QUOTA, backend, name="test"), proxy


async def test_only_a_ticket_that_changes_something_has_a_record(server, on_redis):
    limiter, _ = on_redis
    permit = await limiter.acquire("k", cost=5)
    await permit.settle(9)
    await limiter.settle(permit.ticket, 9)
    assert not server.cli("KEYS", "*:ticket:*")
    await permit.settle(12)
    (record,) = server.cli("KEYS", "*:ticket:*")
    assert server.cli("TTL", record) == pytest.approx(WEEK.total_seconds(), abs=120)
    for damage in "[1,2,3]", "text", '["a"]':
        server.cli("SET", record, damage)
        with pytest.raises(BackendMisconfigured, match=":ticket:"):
            await permit.settle(50)
    assert await used(limiter) == 12


@pytest.mark.parametrize("total", [10, 500])
@pytest.mark.parametrize("has_ticket", [True, False])
async def test_a_lost_reply_is_confirmed_only_with_a_ticket(on_redis, has_ticket, total):
    limiter, proxy = on_redis
    permit = await limiter.acquire("k", cost=100)
    assert not has_ticket or permit.ticket
    proxy.drop_reply()
    assert await permit.settle(total) is False
    assert await permit.settle(total) is has_ticket
    assert await limiter.settle(permit.ticket, total) is has_ticket
    assert await used(limiter) == total


async def test_a_settlement_is_not_confirmed_by_one_that_is_still_on_its_way(on_redis):
    limiter, proxy = on_redis
    permit = await limiter.acquire("k", cost=100)
    proxy.drop_reply()
    first = asyncio.create_task(permit.settle(300))
    await asyncio.sleep(0)
    with pytest.raises(RuntimeError, match="read it before"):
        _ = permit.ticket
    assert [await permit.settle(300), await first] == [False, False]
    permit = await limiter.acquire("other")
    assert await asyncio.gather(permit.settle(7), permit.settle(7)) == [True, True]


async def test_what_an_outage_let_through_stays_uncharged(clock):
    with Server() as server:
        async with RedisBackend(server.url, clock=clock, timeout=30) as backend:
            limiter = AsyncLimiter(QUOTA, backend, name="test", on_outage="allow")
            with server.refusing_writes():
                permit = await limiter.acquire("k", cost=100)
            assert permit.degraded
            for total, charged in (130, 30), (20, 0), (100, 0):
                assert await limiter.settle(permit.ticket, total)
                assert await used(limiter) == charged


async def test_a_repeat_finishes_what_only_some_nodes_of_a_cluster_stored(cluster):
    limits = dict.fromkeys("abcdef", QUOTA)
    keys = {name: name for name in limits}
    async with RedisBackend(cluster.url, timeout=30) as backend:
        limiter = AsyncLimiter(limits, backend, name="test")
        ticket = (await limiter.acquire(keys)).ticket
        with cluster.servers[0].refusing_writes():
            assert not await limiter.settle(ticket, dict.fromkeys(limits, 40))
        assert any(server.cli("KEYS", "*:ticket:*") for server in cluster.servers)
        while not await limiter.settle(ticket, dict.fromkeys(limits, 40)):
            await asyncio.sleep(0.05)
        assert [usage.used for usage in (await limiter.usage(keys)).values()] == [40] * 6
