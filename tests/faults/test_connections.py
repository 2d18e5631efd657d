"""Connections that are closed, slow to open, or whose login fails or expires."""

import asyncio
import gc
import socket
import sys

import psutil
import pytest
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import Connection
from redis.credentials import CredentialProvider

from distlimit_async import AsyncLimiter, BackendMisconfigured, BackendUnavailable, RedisBackend
from distlimit_async.backends.redis.transport.wire import Relay
from tests.faults.conftest import one_call_is_charged, recovered
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Server, until
from tests.support.timeline import admitted

NOAUTH = "NOAUTH Authentication required."


class Provider(CredentialProvider):
    def __init__(self, password="s3cret", *, delay=0, failures=0):
        self.password, self.delay, self.failures, self.calls = password, delay, failures, 0

    async def get_credentials_async(self):
        self.calls += 1
        await asyncio.sleep(self.delay)
        if self.calls <= self.failures:
            raise RuntimeError("no token today")
        return (self.password,)


class RenamedWriter(Connection):
    """As if redis-py kept its stream under another name: only its own code finds `_writer`."""

    @property
    def _writer(self):
        if "distlimit_async" in sys._getframe(1).f_globals["__name__"]:
            raise AttributeError("_writer")
        return self.renamed

    @_writer.setter
    def _writer(self, writer):
        self.renamed = writer


def client(port, **options):
    return Redis(connection_pool=ConnectionPool(host=HOST, port=port, **options))


def wire_of(limiter):
    (pipe,) = limiter.backend._links.current().pipes.values()
    return pipe._wire


@pytest.fixture(scope="module")
def running():
    with Server("--requirepass", "s3cret") as server:
        yield server


@pytest.fixture
def guarded(running):
    running.cli("FLUSHALL")
    return running


@pytest.mark.parametrize("kind", [Connection, RenamedWriter])
@pytest.mark.async_only
async def test_a_connection_closed_while_the_task_was_busy(connect, server, redis_url, kind):
    limiter = connect(client(server.port, connection_class=kind), on_outage="allow")
    for left in 4, 3, 2, 1, 0, 0:
        decision = await limiter.try_acquire()
        assert (decision.remaining, decision.degraded) == (left, False)
        assert isinstance(wire_of(limiter), Relay) == (kind is RenamedWriter)
        server.cli("CLIENT", "KILL", "TYPE", "normal")  # and the loop gets no turn to notice
    assert not decision


@pytest.mark.parametrize("lent", [False, True])
@pytest.mark.async_only
async def test_keepalive_is_on(connect, server, lent):
    limiter = connect(client(server.port, socket_keepalive=None) if lent else server.url)
    await limiter.peek()
    ours = wire_of(limiter)._transport.get_extra_info("socket")
    assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    if hasattr(socket, "TCP_KEEPIDLE"):
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30


async def test_a_login_slower_than_the_timeout_finishes_in_the_background(connect, guarded):
    timed_out = asyncio.Event()

    class SlowProvider(Provider):
        async def get_credentials_async(self):
            credentials = await super().get_credentials_async()
            await timed_out.wait()  # On a busy machine, the timeout may come after the delay.
            return credentials

    provider = SlowProvider(delay=0.4)
    limiter = connect(client(guarded.port, credential_provider=provider), timeout=0.25)
    with pytest.raises(BackendUnavailable):
        await limiter.try_acquire()
    timed_out.set()
    assert await one_call_is_charged(limiter)


async def test_slowness_does_not_hide_a_wrong_password(connect, guarded):
    provider = Provider("wrong", delay=0.2)
    limiter = connect(client(guarded.port, credential_provider=provider), timeout=0.1)
    with pytest.raises(BackendMisconfigured, match="password"):
        await recovered(limiter.try_acquire)


async def test_a_login_that_hangs_holds_up_neither_the_next_nor_closing(connect, guarded):
    before, provider = asyncio.all_tasks(), Provider(delay=3600)
    stuck, moving_on = (
        connect(client(guarded.port, credential_provider=provider), timeout=0.2) for _ in range(2)
    )
    for limiter in stuck, moving_on:
        with pytest.raises(BackendUnavailable):
            await limiter.try_acquire()
    provider.delay = 0
    async with asyncio.timeout(30):
        assert await one_call_is_charged(moving_on)
        for limiter in stuck, moving_on:
            await limiter.backend.aclose()
    assert asyncio.all_tasks() == before


async def test_a_provider_that_fails_once_is_an_outage(connect, guarded):
    limiter = connect(client(guarded.port, credential_provider=Provider(failures=1)))
    with pytest.raises(BackendUnavailable, match=r"credential provider.*no token today"):
        await limiter.try_acquire()
    assert (await limiter.try_acquire()).remaining == 4


@pytest.mark.parametrize("kind", [Connection, RenamedWriter])
async def test_an_expired_token_is_renewed_and_the_call_sent_again(connect, guarded, kind):
    with Proxy(guarded.port) as proxy:
        provider = Provider()
        limiter = connect(client(proxy.port, credential_provider=provider, connection_class=kind))
        assert await admitted(limiter, 1) == 1
        for logins, left in (2, 3), (3, 2):
            proxy.refuse(NOAUTH)
            assert (await limiter.try_acquire("k")).remaining == left
            assert provider.calls == logins


async def test_a_call_that_ran_beside_a_refused_one_is_not_sent_again(connect, guarded):
    with Proxy(guarded.port) as proxy:
        limiter = connect(client(proxy.port, credential_provider=Provider()))
        await limiter.peek()
        proxy.delay, replies = 0.2, proxy.replies
        proxy.refuse(NOAUTH, to=b"refused")
        ran = asyncio.create_task(limiter.try_acquire("ran"))
        while proxy.replies == replies:  # The refusal must queue behind that reply.
            await asyncio.sleep(0.001)
        assert guarded.cli("KEYS", "*ran*")
        proxy.delay = 0
        decisions = await asyncio.gather(ran, limiter.try_acquire("refused"))
        decisions += [await limiter.peek("ran"), await limiter.peek("refused")]
        assert [decision.remaining for decision in decisions] == [4] * 4


async def test_noauth_after_a_fresh_login_is_a_misconfiguration(connect, proxy):
    for _ in range(2):
        proxy.refuse(NOAUTH)
    with pytest.raises(BackendMisconfigured, match="NOAUTH"):
        await connect(proxy.url, on_outage="allow").try_acquire()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("verb", ["try_acquire", "acquire"])
def test_loops_that_are_dropped_unclosed_leak_no_descriptors(redis_url, verb):
    limiter = AsyncLimiter("100/hour", RedisBackend(redis_url, timeout=30), name="test")
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(100):
        assert asyncio.new_event_loop().run_until_complete(getattr(limiter, verb)())
    for _ in range(3):  # finalizers keep some objects for another round
        gc.collect()
    assert psutil.Process().num_fds() <= before


async def test_a_backend_that_is_dropped_unclosed_disconnects(proxy):
    limiter = AsyncLimiter("5/s", RedisBackend(proxy.url, timeout=30), name="test")
    assert await limiter.try_acquire()
    assert proxy.connections == 1
    del limiter
    gc.collect()
    await until(lambda: not proxy.connections)
