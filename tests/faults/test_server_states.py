"""A server that answers but cannot serve is an outage. A damaged value fails only its call."""

import asyncio
from contextlib import contextmanager, suppress

import pytest
import redis

from distlimit_async import (
    BackendMisconfigured,
    BackendUnavailable,
    LeakyBucket,
    SlidingWindowLog,
    TokenBucket,
)
from tests.faults.conftest import recovered
from tests.support.servers import HOST, Server, wait_until
from tests.waiting.crowd import Crowd


@contextmanager
def full(server):
    server.cli("CONFIG", "SET", "maxmemory", 1)
    yield
    server.cli("CONFIG", "SET", "maxmemory", 0)


@contextmanager
def demoted(server):
    with Server() as primary:
        primary.pause()  # so that it never replaces the data
        server.cli("REPLICAOF", HOST, primary.port)
        yield
        server.cli("REPLICAOF", "NO", "ONE")


@contextmanager
def busy(server):
    def is_busy():
        try:
            server.cli("GET", "any")
        except redis.ResponseError:
            return True

    server.cli("CONFIG", "SET", "lua-time-limit", 10)
    hog = redis.Connection(host=HOST, port=server.port, protocol=2)
    hog.send_command("EVAL", "while true do end", 0)
    wait_until(is_busy, "the script to hog the server")
    yield
    server.cli("SCRIPT", "KILL")
    hog.disconnect()


@contextmanager
def loading(server):
    for key in range(100):  # Large, for a loading server answers only after each 2 MB.
        server.cli("SETRANGE", key, 500_000, "x")
    server.cli("CONFIG", "SET", "rdbcompression", "no")
    server.cli("SAVE")
    server.stop()
    server.args += ["--key-load-delay", "200000"]  # It would load for 20 s.
    server.start(wait_for="server initialized")
    yield
    server.stop()
    del server.args[-2:]
    server.start()


@pytest.mark.parametrize(
    ("state", "code"),
    [(full, "OOM|maxmemory"), (demoted, "read only"), (busy, "BUSY"), (loading, "(?i)loading")],
)
async def test_a_server_that_cannot_serve(connect, own_server, state, code):
    limiter = connect(own_server.url)
    await limiter.try_acquire("k")
    with state(own_server):
        # The first failure may be that of a connection which the server has closed.
        for _ in range(2):
            with pytest.raises(BackendUnavailable) as caught:
                await limiter.try_acquire("k")
        caught.match(code)
        assert not caught.value._may_have_run
    assert (await recovered(lambda: limiter.try_acquire("k"))).remaining == 3


async def test_every_call_of_a_crowd_is_known_not_to_have_run(connect, own_server):
    limiter = connect(own_server.url)
    await limiter.peek()
    with full(own_server):
        calls = (limiter.charge(str(key), cost=1) for key in range(500))
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {(type(error), error._may_have_run) for error in errors} == {(BackendUnavailable, False)}


async def test_denials_from_a_full_server_do_not_end_its_outage(connect, own_server, caplog):
    limiter = connect(own_server.url, on_outage="allow")
    await limiter.try_acquire("drained", cost=5)
    with full(own_server):
        for key in ["new", "drained"] * 15:
            await limiter.try_acquire(key)
            await asyncio.sleep(0.02)
    assert caplog.text.count("outage") == 1


DAMAGE = {
    "text": ("SET", "hello"),
    "empty": ("SET", ""),
    "binary": ("SET", b"\xff\x00"),
    "nan": ("SET", "[nan,inf,1,1,1,1,1,1,1]"),
    "huge": ("SET", f"[{'9' * 30},1,1,1,1,1,1,1,1]"),
    "negative": ("SET", "[1,1,-1,1,1,1,1,1,1]"),
    "words": ("SET", '["a","b",null,{},1,1,1,1,1]'),
    "number": ("SET", "5"),
    "cut short": ("SET", "[1800057600000000,5]"),
    "hash": ("HSET", "field", "value"),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_count_fails_only_its_own_calls(
    connect, server, redis_url, strategy, damage
):
    limiter = connect(redis_url, strategy, on_outage="allow")
    await limiter.try_acquire("bad")
    (key,) = server.cli("KEYS", "*")
    server.cli("DEL", key)
    server.cli(DAMAGE[damage][0], key, *DAMAGE[damage][1:])
    kind = server.cli("TYPE", key)
    calls = [limiter.try_acquire(name) for name in ("before", "bad", "after")]
    calls += [limiter.peek("bad"), limiter.charge("bad", cost=1), limiter.refund("bad", cost=1)]
    before, bad, after, *more = await asyncio.gather(*calls, return_exceptions=True)
    assert (before.allowed, before.degraded, after.allowed, after.degraded) == (True, False) * 2
    for error in bad, *more:
        assert isinstance(error, BackendMisconfigured)
        assert key in str(error)
    assert server.cli("TYPE", key) == kind
    await limiter.reset("bad")
    assert await limiter.try_acquire("bad")


async def test_damage_to_one_limit_charges_no_other(connect, server, redis_url):
    limiter = connect(redis_url, {"a": "5/hour", "b": "5/hour"})
    server.cli("SET", "dl:v1:{test:k}:b:sl-1h", "hello")
    for call in limiter.try_acquire, limiter.charge:
        with pytest.raises(BackendMisconfigured, match=":b:"):
            await call("k", cost=1)
    assert server.cli("DBSIZE") == 1


@pytest.mark.parametrize(
    "damage",
    [
        ("SET", "hello"),
        ("LSET", 0, "hello"),
        ("LSET", 1, "hello"),
        ("LSET", 1, "hello, world!"),
        ("LSET", 2, "[1]"),
        ("LTRIM", 0, 0),
        ("LTRIM", 0, 1),
    ],
    ids=str,
)
@pytest.mark.async_only
async def test_a_damaged_queue_is_named_and_can_be_reset(connect, server, redis_url, clock, damage):
    limiter = connect(redis_url, backend={"clock": clock})
    await limiter.charge("k", cost=5)
    crowd = Crowd(limiter.backend)
    await crowd.join(["waiter"], limiter)
    (queue,) = server.cli("KEYS", "*:queue")
    server.cli(damage[0], queue, *damage[1:])
    other = connect(redis_url, backend={"clock": clock})
    with pytest.raises(BackendMisconfigured, match=":queue"):
        await other.try_acquire("k")
    await other.unblock("k")
    await other.reset("k")
    assert not server.cli("KEYS", "*{test:k}*")
    await crowd.disperse()


async def test_a_damaged_block_is_named_and_can_be_lifted(connect, server, redis_url):
    limiter = connect(redis_url)
    server.cli("SET", "dl:v1:{test:k}:block", "for ever")
    with pytest.raises(BackendMisconfigured, match="k}:block"):
        await limiter.try_acquire("k")
    await limiter.unblock("k")
    assert await limiter.try_acquire("k")


@pytest.mark.parametrize("fate", ["evicted", "foreign"])
async def test_a_log_that_loses_its_list_admits_no_more(connect, server, redis_url, clock, fate):
    limiter = connect(redis_url, SlidingWindowLog(5, 60), backend={"clock": clock})
    for _ in range(5):
        await limiter.try_acquire()
        clock.advance(1)
    (entries,) = server.cli("KEYS", "*:log")
    server.cli(*(("DEL", entries) if fate == "evicted" else ("SET", entries, "hello")))
    with suppress(BackendMisconfigured):
        assert not await limiter.try_acquire()
    clock.advance(60)
    if fate == "foreign":
        await limiter.reset()
    assert (await limiter.try_acquire()).remaining == 4


async def test_an_error_in_a_strategys_lua_is_passed_on(connect, redis_url):
    class Faulty(LeakyBucket):
        code = "faulty"
        lua = LeakyBucket.lua.replace("muldiv_up(", "misspelt(")

    good = connect(redis_url, TokenBucket(5, 60))
    results = await asyncio.gather(
        good.with_limits(Faulty(5, 60)).try_acquire(), good.try_acquire(), return_exceptions=True
    )
    assert "misspelt" in str(results[0])
    assert results[1].remaining == 4
