"""Limiting follows a Sentinel failover, with no restart."""

import asyncio

import pytest
from redis.asyncio.sentinel import Sentinel

from distlimit_async import BackendMisconfigured
from tests.faults.conftest import recovered
from tests.support.servers import HOST, Sentinels, wait_until
from tests.support.timeline import admitted


@pytest.fixture
def group():
    with Sentinels() as group:
        yield group


def replicated(group):
    wait_until(lambda: len({each.cli("DBSIZE") for each in group.servers}) == 1, "replication")


async def test_a_crash_of_the_primary_and_of_a_sentinel(connect, group):
    manager = Sentinel([(HOST, sentinel.port) for sentinel in group.sentinels])
    by_url = connect(group.url, timeout=1)
    by_client = connect(manager.master_for(group.service), timeout=1)
    assert await admitted(by_url, 1) + await admitted(by_client, 1) == 2
    with pytest.raises(BackendMisconfigured, match="mistyped"):
        await connect(group.url.replace("limits", "mistyped"), on_outage="allow").try_acquire()
    replicated(group)
    group.sentinels[0].stop()
    group.servers[0].stop()
    assert (await recovered(lambda: by_url.try_acquire("k"))).remaining == 2
    assert (await recovered(lambda: by_client.try_acquire("k"))).remaining == 1


async def test_a_manual_failover_is_followed_while_the_old_primary_still_answers(connect, group):
    limiter, (old, new) = connect(group.url), group.servers
    await admitted(limiter, 2)
    replicated(group)
    group.sentinels[0].cli("SENTINEL", "FAILOVER", group.service)
    wait_until(lambda: group.primary() is new, "the promotion")
    async with asyncio.timeout(30):
        while not new.cli("KEYS", "*probing*"):
            assert old.cli("ROLE")[0] == "master"
            await limiter.charge("probing", cost=1)
            await asyncio.sleep(0.05)
    assert await admitted(limiter, 5) == 3
