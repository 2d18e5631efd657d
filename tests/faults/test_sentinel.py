"""Limiting follows a Sentinel failover, with no restart."""

import asyncio
import inspect
import re
from contextlib import ExitStack

import pytest
from redis.asyncio.sentinel import Sentinel

from distlimit_async import BackendMisconfigured, BackendUnavailable
from distlimit_async.backends.redis.topology import sentinel as topology
from tests.faults.conftest import recovered
from tests.faults.look_ups import connections_for_look_ups, link_of, look_up
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Sentinels, until, wait_until
from tests.support.timeline import admitted


@pytest.fixture
def group():
    with Sentinels() as group:
        yield group


def replicated(group):
    def offset(server):
        return int(re.search(r"master_repl_offset:(\d+)", server.cli("INFO", "replication"))[1])

    primary, replica = group.servers
    written = offset(primary)
    wait_until(lambda: offset(replica) >= written, "replication")


async def test_a_crash_of_the_primary_and_of_a_sentinel(connect, group):
    manager = Sentinel([(HOST, sentinel.port) for sentinel in group.sentinels])
    by_url = connect(group.url)
    by_client = connect(manager.master_for(group.service))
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
    old.cli("ACL", "SETUSER", "default", "-slaveof", "-replicaof")  # so that it is never demoted
    await admitted(limiter, 2)
    replicated(group)
    group.sentinels[0].cli("SENTINEL", "FAILOVER", group.service)
    wait_until(lambda: group.primary() is new, "the promotion")
    async with asyncio.timeout(30):
        while not new.cli("KEYS", "*probing*"):
            await limiter.charge("probing", cost=1)
            await asyncio.sleep(0.05)
    assert old.cli("ROLE")[0] == "master"
    assert await admitted(limiter, 5) == 3


# The least that release 1.0.0 needed on the servers, and on the sentinels.
SMALLEST_ACL = (
    "~dl:* +evalsha +eval +time +mget +set +del +exists +lindex +lset +ltrim +rpush +pexpire"
)
SMALLEST_SENTINEL_ACL = "+sentinel|get-master-addr-by-name"


def restricted_url(group, addresses, *, on_sentinels):
    for server in group.servers:
        server.cli("ACL", "SETUSER", "limiter", "on", ">pw", *SMALLEST_ACL.split())
    url = f"redis+sentinel://limiter:pw@{','.join(addresses)}/{group.service}"
    if not on_sentinels:
        return url
    for sentinel in group.sentinels:
        sentinel.cli("ACL", "SETUSER", "asker", "on", ">pw", SMALLEST_SENTINEL_ACL)
    return f"{url}?sentinel_username=asker&sentinel_password=pw"


@pytest.mark.parametrize("event", ["planned failover", "crash"])
@pytest.mark.async_only
async def test_a_stale_sentinel_that_answers_first_is_outvoted(connect, event, monkeypatch):
    # A vote needs both fresh sentinels, and a busy machine may hold one up for longer than this.
    monkeypatch.setattr(topology, "_GRACE", 100 * topology._GRACE)
    with Sentinels(stale=True) as group, ExitStack() as stack:
        (old, new), (*fresh, stale) = group.servers, group.sentinels
        slow = [stack.enter_context(Proxy(sentinel.port, delay=0.02)) for sentinel in fresh]
        addresses = [stale.address, *(f"{HOST}:{proxy.port}" for proxy in slow)]
        urls = [restricted_url(group, addresses, on_sentinels=each) for each in (False, True)]
        running = [connect(url, "10/hour") for url in urls]
        for limiter in running:
            await recovered(lambda limiter=limiter: limiter.try_acquire("k"))
        replicated(group)
        if event == "crash":
            old.stop()
        else:
            fresh[0].cli("SENTINEL", "FAILOVER", group.service)
        ask = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", group.service
        wait_until(lambda: all(int(s.cli(*ask)[1]) == new.port for s in fresh), "the promotion")
        assert int(stale.cli(*ask)[1]) == old.port

        async def remaining_after_a_call(limiter):
            await recovered(lambda: limiter.peek("k"))
            for _ in range(2):  # the first may have begun before the promotion
                await look_up(limiter)
            return (await limiter.try_acquire("k")).remaining

        everyone = [*running, *(connect(url, "10/hour") for url in urls)]
        assert [await remaining_after_a_call(each) for each in everyone] == [7, 6, 5, 4]
        assert (await connect(new.url, "10/hour").peek("k")).remaining == 4

        # One sentinel with the newer epoch is enough, and silence does not undo what they said.
        fresh[1].stop()
        assert await remaining_after_a_call(connect(urls[0], "10/hour")) == 3
        fresh[0].stop()
        assert [await remaining_after_a_call(each) for each in running] == [2, 1]

        if event == "planned failover":
            old.cli("REPLICAOF", HOST, new.port)
            with pytest.raises(BackendUnavailable, match="name only a replica"):
                await connect(urls[1]).peek("k")


@pytest.mark.async_only
async def test_a_planned_failover_under_load_loses_no_charge(connect, group, loop_time):
    """Calls are held from the announcement of a successor until its promotion.

    The sentinels announce it but cannot promote it, so that the test can make calls in between.
    """
    url = restricted_url(group, [each.address for each in group.sentinels], on_sentinels=True)
    for sentinel in group.sentinels:
        rights = "resetchannels +subscribe &+selected-slave &+switch-master"  # as the manual adds
        sentinel.cli("ACL", "SETUSER", "asker", *rights.split())
        for command in "SLAVEOF", "REPLICAOF":
            sentinel.cli("SENTINEL", "SET", group.service, "rename-command", command, "CUT-OFF")
    limiter, (_, new) = connect(url, "100/hour"), group.servers
    on_old, on_new = (connect(server.url, "100/hour") for server in group.servers)
    assert await admitted(limiter, 10) == 10
    replicated(group)
    await until(lambda: "cmd=subscribe" in group.sentinels[0].cli("CLIENT", "LIST"))

    loop_time.slow_down(30)  # Calls are held for only a second, which a busy machine may use up.
    group.sentinels[0].cli("SENTINEL", "FAILOVER", group.service)
    await asyncio.to_thread(
        wait_until, lambda: "user=limiter" in new.cli("CLIENT", "LIST"), "a look at the successor"
    )
    calls = [asyncio.create_task(limiter.try_acquire("k")) for _ in range(20)]
    assert (await on_old.peek("k")).remaining == 90
    assert not any(call.done() for call in calls)

    new.cli("REPLICAOF", "NO", "ONE")
    assert sorted(each.remaining for each in await asyncio.gather(*calls)) == list(range(70, 90))
    assert [(await each.peek("k")).remaining for each in (on_old, on_new)] == [90, 70]


@pytest.fixture(scope="module")
def steady():
    """A group that no test fails over."""
    with Sentinels() as group:
        yield group


async def test_look_ups_keep_their_connections_and_closing_leaves_none(connect, steady):
    before = asyncio.all_tasks()
    with Proxy(steady.sentinels[0].port) as proxy:
        limiter = connect(f"valkey+sentinel://{HOST}:{proxy.port}/{steady.service}")
        await limiter.peek()
        # The subscriber connects in the background, and the sentinels also connect to each other.
        [subscriber] = link_of(limiter)._subscribers
        await until(lambda: subscriber.is_listening)
        assert await connections_for_look_ups(limiter, lambda: proxy.accepted) == 0
        await limiter.backend.aclose()
        assert asyncio.all_tasks() == before
        wait_until(lambda: not proxy.connections, "the connections to close")


@pytest.mark.parametrize("given_by", ["url", "client"])
async def test_force_master_ip(connect, steady, given_by):
    source = f"{steady.url}?force_master_ip=localhost"
    if given_by == "client":
        if "force_master_ip" not in inspect.signature(Sentinel).parameters:
            pytest.skip("this redis-py has no force_master_ip")
        source = Sentinel(
            [(HOST, steady.sentinels[0].port)], force_master_ip="localhost"
        ).master_for(steady.service)
    limiter = connect(source)
    assert await limiter.peek()
    assert list(limiter._tier.gate.counts._current().pipes) == [
        f"localhost:{steady.servers[0].port}"
    ]
