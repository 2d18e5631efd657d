"""The subscriber outlasts lost connections and refusals, and closes cleanly."""

import asyncio

import pytest
from fakeredis import FakeAsyncRedis, FakeServer

from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.subscriber import Subscriber
from distlimit_async.backends.redis.transport.target import read_target
from tests.support.servers import until


@pytest.fixture
async def subscribe():
    before, made = asyncio.all_tasks(), []

    def build(source):
        pool, heard = Pool(read_target(source).options), []
        subscriber = Subscriber(pool, ["a", "b"], lambda *message: heard.append(message))
        made.append((subscriber, pool))
        return subscriber, heard

    yield build
    for subscriber, pool in made:
        await subscriber.aclose()
        await pool.disconnect()
    assert asyncio.all_tasks() - before <= {asyncio.current_task()}


async def test_it_subscribes_again_after_a_restart(subscribe, own_server):
    subscriber, heard = subscribe(own_server.url)
    await until(lambda: own_server.cli("PUBLISH", "a", "first"))
    await until(lambda: heard)
    own_server.stop()
    await until(lambda: not subscriber.is_listening)
    own_server.start()
    await until(lambda: own_server.cli("PUBLISH", "b", "second"))
    await until(lambda: len(heard) == 2)
    assert heard == [(b"a", b"first"), (b"b", b"second")]
    await subscriber.aclose()
    await until(lambda: not own_server.cli("PUBLISH", "a", "third"))


async def test_a_refusal_is_not_repeated_at_once(subscribe, own_server):
    own_server.cli("ACL", "SETUSER", "default", "-subscribe")
    subscriber, _ = subscribe(own_server.url)
    await until(lambda: subscriber._retry)
    assert not subscriber.is_listening
    assert subscriber._retry.when() > asyncio.get_running_loop().time() + 30


async def test_on_fakeredis(subscribe):
    client = FakeAsyncRedis(server=FakeServer())
    subscriber, heard = subscribe(client)
    await until(lambda: subscriber.is_listening)
    await client.publish("a", "hello")
    await until(lambda: heard)
    assert heard == [(b"a", b"hello")]
