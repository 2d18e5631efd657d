"""Redis Cluster: spreading, calls across slots, resharding and failover."""

import asyncio
import itertools
import re

import pytest
from redis.asyncio import RedisCluster

from distlimit_async import AsyncLimiter, BackendMisconfigured, BackendUnavailable, TokenBucket
from tests.faults.conftest import recovered
from tests.support.servers import HOST, Cluster, until, wait_until
from tests.support.timeline import admitted, remaining
from tests.waiting.crowd import Crowd

SHARED = {"org": "10/hour", "user": "3/hour"}


def slot_of(cluster, key):
    return cluster.servers[0].cli("CLUSTER", "KEYSLOT", f"{{test:{key}}}")


def has_redirected(server):
    """Whether it has turned a call away for a migration, since its statistics were reset."""
    return re.search("errorstat_(ASK|TRYAGAIN)", server.cli("INFO", "errorstats"))


@pytest.mark.parametrize("pattern", ["user:%d", "{same}%d", "}%d", "{}%d", "é\n%d"])
async def test_keys_spread_over_every_node_whatever_they_hold(connect, cluster, pattern):
    limiter = connect(cluster.url)
    assert all(await asyncio.gather(*(limiter.try_acquire(pattern % n) for n in range(300))))
    assert all(60 < server.cli("DBSIZE") < 140 for server in cluster.servers)


@pytest.mark.parametrize("key", ["a", "", "{}", "{a}b"])
async def test_several_limits_on_one_key(connect, cluster, key):
    assert await admitted(connect(cluster.url, "5/minute; 3/hour"), 5, key) == 3


async def test_each_strategy_and_verb(connect, cluster, strategy):
    limiter = connect(cluster.url, strategy)
    permit = await limiter.acquire("k", cost=10)
    assert not await limiter.try_acquire("k")
    await permit.settle(0)
    await limiter.block("k", 5)
    assert (await limiter.peek("k")).blocked
    await limiter.unblock("k")
    assert await limiter.try_acquire("k")


async def test_a_lent_client(connect, cluster):
    async with RedisCluster(HOST, cluster.servers[0].port, decode_responses=True) as client:
        assert await admitted(connect(client), 6) == 5
        assert await client.ping()


async def test_a_seed_that_is_gone_costs_nothing(connect, cluster, own_server):
    own_server.stop()
    url = f"redis+cluster://{own_server.address},{cluster.servers[1].address}"
    assert await admitted(connect(url), 6) == 5


async def test_the_wrong_kind_of_url_is_a_misconfiguration(connect, cluster, server):
    plain = connect(cluster.servers[0].url, on_outage="allow")
    with pytest.raises(BackendMisconfigured, match=r"redis\+cluster://"):
        await asyncio.gather(*(plain.try_acquire(str(n)) for n in range(30)))
    with pytest.raises(BackendMisconfigured, match="cluster support disabled"):
        await connect(f"redis+cluster://{server.address}", on_outage="allow").try_acquire()


async def test_each_node_loads_the_script_for_itself(connect, cluster):
    limiter = connect(cluster.url)
    for left, server in zip([4, 3, 2], cluster.servers, strict=True):
        server.cli("SCRIPT", "FLUSH")
        decisions = await asyncio.gather(*(limiter.try_acquire(str(n)) for n in range(60)))
        assert {decision.remaining for decision in decisions} == {left}


async def test_a_call_across_slots_never_admits_too_much_and_gives_back(connect, cluster):
    limiters = [connect(cluster.url, SHARED) for _ in range(2)]
    users = [f"user {n}" for n in range(6)]
    calls = [(limiter, user) for _ in range(4) for user in users for limiter in limiters]
    asks = (limiter.try_acquire({"org": "acme", "user": user}) for limiter, user in calls)
    passed = [user for (_, user), ok in zip(calls, await asyncio.gather(*asks), strict=True) if ok]
    for limiter in limiters:
        await limiter.backend.aclose()  # which sees the refunds out
    assert 0 < len(passed) <= 10
    for user in users:
        left = await remaining(limiters[0], {"org": "acme", "user": user})
        assert left == {"org": 10 - len(passed), "user": 3 - passed.count(user)}


async def test_a_burst_across_slots_does_not_crowd_the_shared_limit(connect, cluster):
    limiter = connect(cluster.url, {"org": "100/hour", "user": "1/hour"})
    keys = [{"org": "acme", "user": str(n // 10)} for n in range(300)]
    assert sum(map(bool, await asyncio.gather(*map(limiter.try_acquire, keys)))) == 30


async def test_the_other_verbs_across_slots(connect, cluster):
    limiter, key = connect(cluster.url, SHARED), {"org": "acme", "user": "ann"}
    assert slot_of(cluster, "acme") != slot_of(cluster, "ann")
    permit = await limiter.acquire(key, cost={"org": 5, "user": 2})
    await permit.settle({"org": 1, "user": 3})
    assert await remaining(limiter, key) == {"org": 9, "user": 0}
    assert (await limiter.try_acquire(key)).limit_name == "user"
    await limiter.reset(key)
    await limiter.block({"org": "acme"}, 5)
    assert (await limiter.try_acquire(key)).blocked
    await limiter.unblock(key)
    assert await remaining(limiter, key) == {"org": 10, "user": 3}


@pytest.mark.parametrize("ticks", range(0, 60, 4))
@pytest.mark.async_only
async def test_a_cancelled_call_across_slots_is_not_charged(connect, cluster, ticks):
    limiter, key = connect(cluster.url, SHARED), {"org": "acme", "user": "ann"}
    await limiter.peek(key)
    task = asyncio.create_task(limiter.acquire(key))
    for _ in range(ticks):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await limiter.backend.aclose()
    spent = not task.cancelled()
    assert await remaining(limiter, key) == {"org": 10 - spent, "user": 3 - spent}


@pytest.mark.async_only
async def test_waiting_across_slots(connect, cluster, clock):
    limits = {"org": TokenBucket(1, 1), "user": TokenBucket(1, 3)}
    limiter = connect(cluster.url, limits, backend={"clock": clock})
    await limiter.peek()
    crowd = Crowd(limiter.backend)
    for name, user in enumerate(["ann", "bob", "cy", "ann"]):
        await crowd.join([name], limiter, {"org": "acme", "user": user})
    await crowd.run(3)
    assert crowd.served == {0: 0, 1: 1, 2: 2, 3: 3}


@pytest.mark.async_only
async def test_a_call_that_needs_two_busy_slots_is_not_starved(connect, cluster, clock):
    limits = {"org": TokenBucket(1, 1), "model": TokenBucket(1, 1)}
    backend = connect(cluster.url, backend={"clock": clock}).backend
    await AsyncLimiter(limits, backend, name="test").peek()
    crowd = Crowd(backend)
    keys = {"both": {"org": "acme", "model": "ann"}}
    for n in range(2):
        keys[f"org {n}"] = {"org": "acme", "model": f"model {n}"}
        keys[f"model {n}"] = {"org": f"org {n}", "model": "ann"}
    for name, key in reversed(keys.items()):
        await crowd.keep_calling(name, AsyncLimiter(limits, backend, name="test"), key, tasks=2)
    await crowd.run(40)
    await crowd.disperse()
    assert crowd.turns["both"] >= crowd.turns["org 0"] / 2 >= 4, crowd.turns
    assert crowd.turns["both"] + crowd.turns["org 0"] + crowd.turns["org 1"] <= 41
    assert not any(server.cli("KEYS", "*:queue") for server in cluster.servers)


@pytest.mark.async_only
async def test_a_reset_elsewhere_wakes_a_waiter_whichever_node_has_its_key(connect, cluster, clock):
    """The clock stands still, so no poll can stand in for the message."""
    limiter, other = (connect(cluster.url, "1/hour", backend={"clock": clock}) for _ in range(2))
    keys = {cluster.owner(slot_of(cluster, key)): key for key in map(str, range(12))}
    assert len(keys) == 3
    crowd = Crowd(limiter.backend)
    for node, key in keys.items():
        await limiter.acquire(key)
        await crowd.join([key], limiter, key)
        assert key not in crowd.served
        node.cli("CONFIG", "RESETSTAT")
        await other.reset(key)
        assert "cmdstat_publish:calls=1," in node.cli("INFO", "commandstats")
        await until(crowd.tasks[key].done)
        assert not await other.peek(key)
    assert crowd.served == dict.fromkeys(keys.values(), 0)


async def test_a_slot_that_has_moved(connect, cluster):
    limiter = connect(cluster.url)
    await admitted(limiter, 2)
    with cluster.migrating(slot_of(cluster, "k")):
        pass
    assert await admitted(limiter, 5) == 3


@pytest.mark.parametrize("keys_moved", [False, True])
async def test_calls_wait_out_a_migration_and_are_charged_once(connect, cluster, keys_moved):
    limiter = connect(cluster.url)
    await admitted(limiter, 2)
    source = cluster.owner(slot_of(cluster, "k"))
    source.cli("CONFIG", "RESETSTAT")
    with cluster.migrating(slot_of(cluster, "k")) as move_keys:
        if keys_moved:
            move_keys()
        calls = asyncio.gather(*(limiter.try_acquire("k") for _ in range(5)))
        assert await limiter.try_acquire("elsewhere")
        await until(lambda: has_redirected(source))
        assert not calls.done()
    assert sorted(decision.remaining for decision in await calls if decision) == [0, 1, 2]


async def test_a_migration_that_never_ends_is_bounded_by_the_timeout(connect, cluster):
    limiter = connect(cluster.url, timeout=0.3)
    patient = connect(cluster.url)
    await patient.try_acquire("k")
    await recovered(lambda: limiter.peek("k"))
    source = cluster.owner(slot_of(cluster, "k"))
    source.cli("CONFIG", "RESETSTAT")
    with cluster.migrating(slot_of(cluster, "k")):
        with pytest.raises(BackendUnavailable):
            await limiter.try_acquire("k")
        await until(lambda: has_redirected(source))
    assert (await recovered(lambda: limiter.peek("k"))).remaining == 4


async def test_a_dead_node_fails_only_its_keys_until_its_replica_takes_over(connect):
    with Cluster(replicas=1) as cluster:
        limiter = connect(cluster.url)
        doomed = cluster.owner(slot_of(cluster, "k"))
        keys = map(str, itertools.count())
        safe = next(key for key in keys if cluster.owner(slot_of(cluster, key)) is not doomed)
        await admitted(limiter, 2)
        wait_until(lambda: sum(each.cli("DBSIZE") for each in cluster.servers) == 4, "replication")
        # No replica may take over until the calls below have failed.
        for server in cluster.servers:
            server.cli("CONFIG", "SET", "cluster-replica-no-failover", "yes")
            server.cli("CONFIG", "SET", "cluster-replica-validity-factor", 0)
            server.cli("CONFIG", "SET", "cluster-require-full-coverage", "no")
        doomed.stop()
        for _ in range(3):
            with pytest.raises(BackendUnavailable):
                await limiter.try_acquire("k")
        assert await limiter.try_acquire(safe)
        with pytest.raises(BackendUnavailable) as caught:
            await connect(cluster.url, SHARED).try_acquire({"org": safe, "user": "k"})
        assert not caught.value._may_have_run
        for server in set(cluster.servers) - {doomed}:
            server.cli("CONFIG", "SET", "cluster-replica-no-failover", "no")
        assert (await recovered(lambda: limiter.try_acquire("k"))).remaining == 2
