"""Wake-ups between processes. The clock stands still, so no poll can stand in for one."""

import logging

import pytest

from tests.support.servers import until
from tests.waiting.crowd import Crowd

CHANNEL = "dl:v1:wake"

pytestmark = pytest.mark.async_only  # tests/blocking has the threads' wake-ups


async def waiting(limiter):
    """A crowd of one, "a", that is asleep until a turn which is an hour away."""
    await limiter.charge("k", cost=5)
    crowd = Crowd(limiter.backend)
    await crowd.join("a", limiter)
    assert limiter.waiters == 1
    return crowd


async def woken(crowd):
    """How long "a" waited by the clock, and what it left of the limit."""
    await until(crowd.tasks["a"].done)
    assert not crowd.failed
    permit = crowd.tasks["a"].result()
    return permit.waited, permit.remaining


def listeners(server):
    return server.cli("EVAL", f"return redis.call('PUBSUB', 'NUMSUB', '{CHANNEL}')[2]", 0)


def calls(server, command):
    """How often the server has run it, since its statistics were reset."""
    _, _, rest = server.cli("INFO", "commandstats").partition(f"cmdstat_{command}:calls=")
    return int(rest.partition(",")[0] or 0)


@pytest.mark.parametrize(("verb", "left"), [("reset", 4), ("refund", 0)])
async def test_another_process_wakes_a_waiter(connect, own_server, clock, verb, left):
    limiter, other = (connect(own_server.url, backend={"clock": clock}) for _ in range(2))
    await other.peek()
    assert listeners(own_server) == 0
    crowd = await waiting(limiter)
    assert listeners(own_server) == 1
    own_server.cli("CONFIG", "RESETSTAT")
    await (other.reset("k") if verb == "reset" else other.refund("k", cost=1))
    assert await woken(crowd) == (0, left)
    assert (calls(own_server, "publish"), calls(own_server, "subscribe")) == (1, 0)
    await limiter.backend.aclose()
    await until(lambda: listeners(own_server) == 0)


async def test_a_wake_up_that_was_missed_is_made_up_for(connect, own_server, clock):
    crowd = await waiting(connect(own_server.url, backend={"clock": clock}))
    own_server.cli("CONFIG", "RESETSTAT")
    own_server.cli("FLUSHALL")  # which frees the quota with no message
    await crowd.run()
    assert not crowd.served
    assert own_server.cli("CLIENT", "KILL", "TYPE", "pubsub") == 1
    assert await woken(crowd) == (0, 4)
    assert (calls(own_server, "publish"), calls(own_server, "subscribe")) == (0, 1)


async def test_what_else_is_published_there_is_ignored(connect, own_server, clock, caplog):
    crowd = await waiting(connect(own_server.url, backend={"clock": clock}))
    own_server.cli("CONFIG", "RESETSTAT")
    for message in "", "a b -1", b"\xff \xfe", "x " + "9" * 5000:
        assert own_server.cli("PUBLISH", CHANNEL, message) == 1
    await connect(own_server.url, backend={"clock": clock}).reset("k")
    assert await woken(crowd) == (0, 4)
    assert calls(own_server, "subscribe") == 0, "they did not cost it its connection"
    assert all("is waiting for limit" in message for message in caplog.messages)


async def test_under_the_smallest_acl_waiters_poll(connect, own_server, clock, rights, caplog):
    caplog.set_level(logging.INFO)
    own_server.cli("ACL", "SETUSER", "limiter", "reset", "on", ">pw", *rights)
    url = f"redis://limiter:pw@{own_server.address}"
    limiter, other = (connect(url, backend={"clock": clock}) for _ in range(2))
    crowd = await waiting(limiter)
    await limiter.reset("k")
    assert await woken(crowd) == (0, 4), "its own process needs no message"
    crowd = await waiting(limiter)
    await other.reset("k")
    await crowd.run(0.25)
    assert not crowd.served
    await crowd.run(0.25)
    assert await woken(crowd) == (0.5, 4)
    assert listeners(own_server) == 0
    assert all("is waiting for limit" in message for message in caplog.messages)
