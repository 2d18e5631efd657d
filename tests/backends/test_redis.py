"""What the Redis backend leaves on a real server, and asks of it."""

import asyncio
import pickle
import random
import re
import time

import pytest
from redis.asyncio import Redis

from distlimit_async import AsyncLimiter, FixedWindow, RedisBackend, SlidingWindowLog, TokenBucket
from tests.support.timeline import admitted, allowed, denied, expect, move


@pytest.fixture
def store(redis_url):
    return redis_url


def commands(server):
    """How often each command ran since the last look, also inside scripts."""
    stats = server.cli("INFO", "commandstats")
    server.cli("CONFIG", "RESETSTAT")
    return {name: int(calls) for name, calls in re.findall(r"cmdstat_(\w+):calls=(\d+)", stats)}


def writes(server):
    return int(re.search(r"changes_since_last_save:(\d+)", server.cli("INFO", "persistence"))[1])


async def test_every_key_has_the_prefix_and_a_ttl_that_outlasts_it(server, redis_url, strategy):
    async with RedisBackend(redis_url, prefix="app", timeout=30) as backend:
        limiter = AsyncLimiter(strategy, backend, name="test")
        await limiter.charge("charged", cost=25)
        await (await limiter.acquire("settled", cost=8)).settle(5)
        await limiter.try_acquire("refunded", cost=8)
        await limiter.refund("refunded", cost=3)
        await limiter.block("blocked", 500)
        stored = {key: server.cli("PTTL", key) for key in server.cli("KEYS", "*")}
        assert all(key.startswith("app:") and ttl > 0 for key, ttl in stored.items())
        for key in ("charged", "settled", "refunded", "blocked"):
            needed = (await limiter.peek(key)).reset_after
            ttls = [ttl / 1000 for name, ttl in stored.items() if key in name]
            assert needed <= max(ttls, default=0) <= needed + 3600


async def test_a_ttl_keeps_up_with_calls_that_each_add_under_a_second(server, redis_url):
    async with RedisBackend(redis_url, timeout=30) as backend:
        limiter = AsyncLimiter(TokenBucket(5, 1, burst=100), backend, name="test")
        for _ in range(100):
            await limiter.try_acquire()
            (key,) = server.cli("KEYS", "*")
            assert server.cli("PTTL", key) / 1000 >= (await limiter.peek()).reset_after


async def test_a_slow_buckets_ttl_covers_its_whole_refill(server, redis_url):
    async with RedisBackend(redis_url, timeout=30) as backend:
        limiter = AsyncLimiter(TokenBucket(1, 15, burst=3), backend, name="test")
        started = time.monotonic()
        await limiter.try_acquire(cost=3)
    (key,) = server.cli("KEYS", "*")
    assert server.cli("PTTL", key) / 1000 + (time.monotonic() - started) >= 44.999


@pytest.mark.parametrize("kind", [FixedWindow, SlidingWindowLog])
async def test_a_key_that_lost_its_ttl_locks_nobody_out(server, make, clock, kind):
    limiter = make(kind(5, 60))
    await limiter.try_acquire(cost=5)
    for key in server.cli("KEYS", "*"):
        server.cli("PERSIST", key)
    move(clock, 60)
    expect(await limiter.try_acquire(), allowed(remaining=4))
    assert {server.cli("TTL", key) > 0 for key in server.cli("KEYS", "*")} == {True}


async def test_a_ttl_never_decides_under_a_manual_clock(make):
    limiter = make(FixedWindow(1, 0.001))
    await limiter.try_acquire()
    await asyncio.sleep(0.02)
    expect(await limiter.try_acquire(), denied())


async def test_peeks_denials_and_costs_of_zero_write_nothing(server, make, clock, strategy):
    limiter = make(strategy)
    await limiter.try_acquire("drained", cost=10)
    before = writes(server)
    move(clock, 1)
    assert not await limiter.try_acquire("drained")
    await limiter.try_acquire("drained", cost=0)
    assert await limiter.try_acquire("fresh", cost=0)
    move(clock, 10**6)
    assert await limiter.peek("drained")
    assert writes(server) == before


async def test_a_very_long_key_is_stored_by_its_hash(server, make):
    await make("5/s").try_acquire("x" * 100_000)
    assert 0 < max(map(len, server.cli("KEYS", "*"))) < 500


async def test_prefixes_count_apart(redis_url):
    for prefix in ("one", "two"):
        async with RedisBackend(redis_url, prefix=prefix, timeout=30) as backend:
            assert await admitted(AsyncLimiter("1/hour", backend, name="test"), 2) == 1


async def test_concurrent_calls_share_script_calls(server, make, clock):
    limiter = make(TokenBucket(1000, 60))
    await limiter.peek()
    commands(server)
    keys = [str(cost) for cost in range(1, 641)]
    decisions = await asyncio.gather(*(limiter.try_acquire(key, cost=int(key)) for key in keys))
    assert [1000 - decision.remaining for decision in decisions] == list(map(int, keys))
    sent = commands(server)
    assert sent["evalsha"] <= 64
    assert "eval" not in sent


async def test_a_burst_of_ten_thousand_keys_is_served(make):
    limiter = make("1/s; 5/minute")
    assert all(await asyncio.gather(*(limiter.try_acquire(str(key)) for key in range(10_000))))


async def test_a_flushed_script_is_loaded_again(server, make):
    limiter = make("5/hour")
    await admitted(limiter, 2)
    server.cli("SCRIPT", "FLUSH")
    assert sum(map(bool, await asyncio.gather(*(limiter.try_acquire("k") for _ in range(10))))) == 3


async def test_the_servers_clock_is_used_unless_another_is_given(server, redis_url):
    for clock in (None, time.time):
        commands(server)
        async with RedisBackend(redis_url, clock=clock, timeout=30) as backend:
            await AsyncLimiter("5/s", backend, name="test").try_acquire()
        assert ("time" in commands(server)) == (clock is None)


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("decode", [False, True])
async def test_a_lent_client_may_have_any_settings_and_stays_open(redis_url, protocol, decode):
    async with Redis.from_url(redis_url, protocol=protocol, decode_responses=decode) as client:
        connection = await client.client_id()
        async with RedisBackend(client, timeout=30) as backend:
            assert await admitted(AsyncLimiter("2/hour", backend, name="test"), 3, "clé") == 2
        assert await client.client_id() == connection


async def test_a_log_does_not_inherit_the_ttl_of_its_last_life(server, redis_url):
    """On the server's clock, where a write within the same second keeps the TTL."""
    older = "dl:v1:{test:k}:sl-1h:log"
    async with RedisBackend(redis_url, timeout=30) as backend:
        limiter = AsyncLimiter("5/hour", backend, name="test")
        for _ in range(3):  # in case a second ends between the two calls
            await limiter.reset("k")
            server.cli("RPUSH", older, "1 1")
            server.cli("EXPIRE", older, 60)
            assert await limiter.try_acquire("k") and await limiter.try_acquire("k")
            assert server.cli("TTL", older) >= 3500


async def test_a_settlement_of_thousands_of_charges(make, clock):
    limiter = make({"tokens": SlidingWindowLog(10**6, 60)})
    permit = await limiter.acquire("k")
    await asyncio.gather(*map(permit.settle, range(2, 2100)))
    _, bystander = await asyncio.gather(permit.settle(0), limiter.try_acquire("other"))
    assert bystander
    assert (await limiter.peek("k")).remaining == 10**6


async def test_a_call_leaves_the_random_seed_alone(make):
    state = random.getstate()
    await make("5/s").try_acquire()
    assert random.getstate() == state


async def test_calls_on_one_count_keep_their_order_between_scripts(make):
    alone, paired = make({"a": "5/hour"}), make({"a": "5/hour", "b": FixedWindow(9, 60)})
    calls = [limiter.try_acquire("k") for limiter in (alone, paired, alone, alone, paired)]
    decisions = await asyncio.gather(*calls)
    assert [decision.limits["a"].remaining for decision in decisions] == [4, 3, 2, 1, 0]


async def test_limiters_and_tiers_share_script_calls(server, make):
    free = make("5/hour")
    limiters = [free, make(TokenBucket(7, 60), name="other"), free.with_limits("9/hour")]
    await asyncio.gather(*(limiter.peek() for limiter in limiters * 2))  # so that none is alone
    commands(server)
    calls = (limiters[n % 3].try_acquire(str(n)) for n in range(12))
    assert [decision.remaining for decision in await asyncio.gather(*calls)] == [4, 6, 8] * 4
    assert commands(server)["evalsha"] == 2


async def test_a_busy_key_is_written_twice_in_a_batch_and_keeps_its_ttl(server, make):
    limiter = make(TokenBucket(100, 600))
    await asyncio.gather(limiter.peek(), limiter.peek())  # After a lone call, one leaves at once.
    commands(server)
    await asyncio.gather(*(limiter.try_acquire("k") for _ in range(12)))
    assert commands(server)["set"] == 2
    assert (await limiter.peek("k")).remaining == 88
    assert server.cli("TTL", "dl:v1:{test:k}:tb-10m") >= 72


async def test_a_block_holds_for_the_rest_of_its_batch(make):
    limiter = make("5/hour")
    await limiter.peek()
    calls = [limiter.try_acquire("k"), limiter.block("k", 5), limiter.try_acquire("k")]
    calls += [limiter.unblock("k"), limiter.try_acquire("k")]
    before, _, during, _, after = await asyncio.gather(*calls)
    assert (before.remaining, during.blocked, after.remaining) == (4, True, 3)


async def test_a_pickled_limiter_shares_the_counts(redis_url):
    async with RedisBackend(redis_url, prefix="app", timeout=30) as backend:
        limiter = AsyncLimiter("5/hour", backend, name="test")
        await limiter.try_acquire()
        copy = pickle.loads(pickle.dumps(limiter))
        async with copy.backend:
            assert (await copy.try_acquire()).remaining == 3


def test_a_backend_that_cannot_be_pickled_says_why(redis_url, clock):
    with pytest.raises(TypeError, match="make it from a URL"):
        pickle.dumps(RedisBackend(Redis.from_url(redis_url)))
    with pytest.raises(TypeError, match="ManualClock"):
        pickle.dumps(RedisBackend(redis_url, clock=clock))
