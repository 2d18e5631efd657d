"""Slots on Cluster and Sentinel, and behind twemproxy."""

import asyncio

import pytest

from distlimit_async import Concurrency, RateLimitExceeded
from tests.faults.test_leases import LEASE, renewed
from tests.support.servers import Sentinels, wait_until
from tests.web.limiters import queued

LIMITS = {"org": Concurrency(2, lease=LEASE), "user": Concurrency(1, lease=LEASE), "rate": "99/day"}


def keys(user):
    return {"org": "acme", "user": user, "rate": user}


@pytest.fixture(params=["cluster", "twemproxy"])
def shards(request, hosted):
    return request.getfixturevalue("cluster") if request.param == "cluster" else hosted("twemproxy")


async def test_slots_in_several_shards_are_taken_renewed_and_handed_on(connect, clock, shards):
    one, other = (connect(shards.url, LIMITS, backend={"clock": clock}) for _ in range(2))
    ann, bob = await one.acquire(keys("ann")), await one.acquire(keys("bob"))
    for _ in range(4):
        renewed(ann, clock, bob)
    with pytest.raises(RateLimitExceeded, match="org"):
        await other.acquire(keys("cat"), max_wait=0)
    waiting = await queued(other, other.acquire(keys("cat")))
    await ann.release()
    while not (await asyncio.wait([waiting], timeout=0.05))[0]:
        clock.advance(0.1)  # Where no wake-up can reach it, it polls.
    for permit in bob, waiting.result():
        assert not permit.lost
        await permit.release()
    assert await other.peek(keys("ann"), cost={"org": 2})


async def test_a_lease_follows_its_key_to_another_node(connect, cluster, clock):
    limiter = connect(cluster.url, Concurrency(1, lease=LEASE), backend={"clock": clock})
    async with limiter.throttle("k") as permit:
        renewed(permit, clock)
        with cluster.migrating(cluster.servers[0].cli("CLUSTER", "KEYSLOT", "{test:k}")):
            pass
        for _ in range(3):
            renewed(permit, clock)
        assert not await limiter.peek("k")
    assert await limiter.peek("k")


async def test_a_lease_that_was_replicated_outlives_a_failover(connect, clock):
    with Sentinels() as group:
        limiter = connect(group.url, Concurrency(1, lease=LEASE), backend={"clock": clock})
        async with limiter.throttle("k") as permit:
            old, new = group.servers
            wait_until(lambda: new.cli("DBSIZE"), "replication")
            group.sentinels[0].cli("SENTINEL", "FAILOVER", group.service)
            # A renewal that was sent to the old primary would wait for this clock to try again.
            ask = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", group.service
            wait_until(
                lambda: all(int(each.cli(*ask)[1]) == new.port for each in group.sentinels),
                "every sentinel to name the new primary",
            )
            old.stop()
            for _ in range(4):
                renewed(permit, clock)
            fresh = connect(new.url, Concurrency(1, lease=LEASE), backend={"clock": clock})
            assert (bool(await fresh.peek("k")), permit.lost) == (False, False)
