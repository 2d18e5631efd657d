"""A plain URL is exact whatever is behind it: a proxy, an endpoint with slots, or Kvrocks."""

import asyncio
import pickle
import re
from collections import Counter

import pytest
from redis.asyncio import Redis

from distlimit_async import BackendMisconfigured, BackendUnavailable, LeakyBucket, RedisBackend
from distlimit_async.backends.redis.routing import endpoint
from tests.faults.conftest import recovered
from tests.support.hosts import HOSTS, Twemproxy
from tests.support.proxy import Proxy
from tests.support.servers import Server, until
from tests.waiting.crowd import Crowd

USERS = [f"user-{number}" for number in range(20)]
PAIR = {"org": "30/hour", "user": "10/hour"}


@pytest.fixture(params=HOSTS)
def host(request, hosted):
    return hosted(request.param)


@pytest.fixture
def twemproxy(hosted):
    return hosted("twemproxy")


async def admitted_together(limiter, rounds=20):
    """By user. All call at once, and each is the first in turn."""
    admitted = Counter()
    for first in range(rounds):
        users = USERS[first:] + USERS[:first]
        decisions = await asyncio.gather(*map(limiter.try_acquire, users))
        admitted.update(user for user, allowed in zip(users, decisions, strict=True) if allowed)
    return admitted


def script_runs(server):
    """Since the last look."""
    stats = server.cli("INFO", "commandstats")
    server.cli("CONFIG", "RESETSTAT")
    return sum(map(int, re.findall(r"cmdstat_eval\w*:calls=(\d+)", stats)))


async def shares_scripts(limiter, server):
    script_runs(server)
    await asyncio.gather(*map(limiter.peek, USERS[:10]))
    return script_runs(server) <= 2  # The first may leave at once.


async def test_concurrent_users_get_their_limit_and_a_blocked_one_nothing(connect, host):
    await connect(host.url).block(USERS[7], 60)
    admitted = await admitted_together(connect(host.url, "10/hour"))
    assert admitted == {user: 10 for user in USERS if user != USERS[7]}


async def test_a_lent_client_is_as_safe(connect, twemproxy):
    limiter = connect(Redis.from_url(twemproxy.url), "10/hour")
    assert await admitted_together(limiter) == dict.fromkeys(USERS, 10)
    assert all(server.cli("DBSIZE") for server in twemproxy.servers)


async def test_first_calls_with_several_keys(connect, host):
    limiter = connect(host.url, PAIR)
    calls = [{"org": "acme", "user": user} for user in USERS]
    assert all(await asyncio.gather(*map(limiter.try_acquire, calls)))
    for number, call in enumerate(calls[:6], 1):
        await connect(host.url, PAIR).charge(call, cost={"org": 1, "user": 2})
        limits = (await connect(host.url, PAIR).peek(call)).limits
        assert (limits["org"].remaining, limits["user"].remaining) == (10 - number, 7)
    assert sum(map(bool, await asyncio.gather(*map(limiter.try_acquire, calls)))) == 4


@pytest.mark.async_only
async def test_a_first_call_that_is_cancelled_at_any_step_costs_nothing(connect, twemproxy):
    call, kept = {"org": "acme", "user": "ann"}, 0
    for turns in range(1, 400, 13):
        limiter = connect(twemproxy.url, {"org": "99/hour", "user": "99/hour"})
        task = asyncio.create_task(limiter.try_acquire(call))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        kept += not task.cancelled()
        await limiter.backend.aclose()
    assert {each.remaining for each in (await limiter.peek(call)).limits.values()} == {99 - kept}


@pytest.mark.async_only
async def test_the_smallest_acl_keeps_batches_and_atomic_calls(connect, own_server, rights):
    own_server.cli("ACL", "SETUSER", "limiter", "on", ">pw", *rights)
    limiter = connect(f"redis://limiter:pw@{own_server.address}", PAIR)
    await limiter.peek("warm")
    assert own_server.cli("DBSIZE") == 0
    assert await shares_scripts(limiter, own_server)
    assert await limiter.try_acquire({"org": "acme", "user": "ann"})
    assert script_runs(own_server) == 1
    assert own_server.cli("ACL", "LOG") == []


@pytest.mark.async_only
async def test_so_does_an_acl_for_one_limiters_keys(connect, own_server):
    own_server.cli("ACL", "SETUSER", "limiter", "on", ">pw", "~dl:v1:{test:*", "+@all")
    limiter = connect(f"redis://limiter:pw@{own_server.address}")
    await limiter.peek()
    assert await shares_scripts(limiter, own_server)


async def test_a_proxy_takes_a_servers_place(connect, server, redis_url, twemproxy):
    with Proxy(server.port) as address:
        limiter = connect(address.url, "10/hour")
        assert not (await limiter.peek()).degraded
        assert not limiter._tier.gate.counts._current().router.is_sharded
        address.target_port = twemproxy.proxy.port
        address.reset()
        await recovered(limiter.peek)
        assert await admitted_together(limiter) == dict.fromkeys(USERS, 10)


@pytest.mark.async_only
async def test_a_proxy_with_one_server_is_not_taken_for_that_server(connect):
    with Twemproxy(shards=1) as host:
        limiter = connect(host.url)
        assert await limiter.try_acquire()
        assert not await shares_scripts(limiter, host.servers[0])


@pytest.mark.async_only
async def test_a_server_that_was_full_when_surveyed_gets_batches_later(
    connect, own_server, monkeypatch
):
    monkeypatch.setattr(endpoint, "_SHORTEST_DOUBT", 0.01)
    own_server.cli("CONFIG", "SET", "maxmemory", 1)
    limiter = connect(own_server.url)
    assert await limiter.peek()
    own_server.cli("CONFIG", "SET", "maxmemory", 0)
    async with asyncio.timeout(30):
        while not await shares_scripts(limiter, own_server):
            await asyncio.sleep(0.01)


async def test_a_connection_that_is_cut_in_its_survey_charges_nothing(connect, proxy):
    limiter = connect(proxy.url)
    proxy.drop_reply(to=b"survey")
    with pytest.raises(BackendUnavailable):
        await limiter.try_acquire()
    assert (await limiter.try_acquire()).remaining == 4


@pytest.mark.async_only
async def test_an_endpoint_that_begins_to_keep_slots_apart(connect, proxy):
    limiter = connect(proxy.url)
    await asyncio.gather(limiter.peek(), limiter.peek())  # so that the next calls leave together
    proxy.refuse("CROSSSLOT Keys in request don't hash to the same slot")
    decisions = await asyncio.gather(*map(limiter.try_acquire, USERS[:5]))
    assert [decision.remaining for decision in decisions] == [4] * 5


async def test_a_proxy_that_ignores_hash_tags_is_refused(connect):
    with Twemproxy(hash_tag=None) as host, pytest.raises(BackendMisconfigured, match="hash_tag"):
        await connect(host.url, on_outage="allow").try_acquire()


async def test_a_proxy_with_a_password(connect):
    with Twemproxy(server_args=("--requirepass", "pw"), redis_auth="pw") as host:
        assert await connect(f"redis://:pw@{host.proxy.address}").try_acquire()
        for login in "", ":wrong@":
            with pytest.raises(BackendMisconfigured, match="password"):
                await connect(f"redis://{login}{host.proxy.address}", on_outage="allow").peek()


async def test_each_shard_loads_the_script_again(connect, twemproxy):
    limiter = connect(twemproxy.url, "10/hour")
    admitted = Counter()
    for server in twemproxy.servers:
        admitted += await admitted_together(limiter, rounds=4)
        server.cli("SCRIPT", "FLUSH")
    assert admitted + await admitted_together(limiter) == dict.fromkeys(USERS, 10)


@pytest.mark.parametrize("is_connected", [True, False])
async def test_a_dead_shard_leaves_the_others_limiting(connect, caplog, monkeypatch, is_connected):
    monkeypatch.setattr(endpoint, "_QUIET", 0.3)
    with Twemproxy() as host:
        limiter = connect(host.url, "10/hour", on_outage="allow")
        if is_connected:
            await limiter.peek()
        host.servers[0].stop()
        admitted = await admitted_together(limiter)
        assert set(admitted.values()) == {10, 20}
        assert list(admitted.values()).count(10) == len(host.servers[1].cli("KEYS", "*1h"))
        assert "outage: " in caplog.text

        host.servers[0].start()
        async with asyncio.timeout(30):
            while limiter.backend._links.settings.breaker.down:
                await asyncio.gather(*map(limiter.peek, USERS))
        assert "outage over" in caplog.text


async def test_limiting_resumes_after_the_proxy_was_down(connect):
    with Twemproxy() as host:
        limiter = connect(host.url, "10/hour")
        admitted = await admitted_together(limiter, rounds=3)
        host.proxy.stop()
        for _ in range(3):
            with pytest.raises(BackendUnavailable):
                await limiter.try_acquire()
        host.proxy.start()
        await recovered(limiter.peek)
        assert admitted + await admitted_together(limiter) == dict.fromkeys(USERS, 10)


@pytest.mark.async_only
async def test_waiters_manage_without_wake_ups(connect, twemproxy, clock, loop_time):
    with Proxy(twemproxy.proxy.port) as counter:
        limiter = connect(counter.url, LeakyBucket(5, 1), backend={"clock": clock})
        crowd = Crowd(limiter.backend)
        await crowd.join(range(6), limiter)
        # One connection is for calls, and two attempts to subscribe are hung up on.
        await until(lambda: (counter.accepted, counter.connections) == (3, 1))
        for _ in range(5):
            await crowd.run(0.2, step=0.2)
            loop_time.leap(1)
        assert crowd.served == {n: n / 5 for n in range(6)}
        assert counter.accepted == 3


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.async_only
async def test_the_setting_skips_the_survey_and_travels_in_a_pickle(connect, sharded):
    with Server() as server:
        copy = pickle.loads(pickle.dumps(connect(server.url, backend={"sharded": sharded})))
        async with copy.backend:
            await copy.peek()
            assert script_runs(server) == 1 + sharded  # The limiter's record is on its own shard.
            assert await shares_scripts(copy, server) is not sharded


def test_a_bad_setting():
    with pytest.raises(TypeError, match="True, False or None, not 'yes'"):
        RedisBackend("redis://host", sharded="yes")
    with pytest.raises(ValueError, match="for a plain URL"):
        RedisBackend("redis+cluster://host", sharded=False)
