"""Whom a pause holds up and for how long, and requests that a pool delays, in every HTTP client."""

import asyncio

import pytest

from distlimit_async import Concurrency, RateLimitExceeded, TokenBucket
from tests.web.clients import HOST
from tests.web.limiters import comes_to, done, queued, until
from tests.web.test_clients import spent


def host_and_all(request):
    return {"host": "b" if "localhost" in str(request.url) else "a", "all": ""}


async def test_only_requests_with_the_whole_key_are_paused(client, provider, clock):
    limiter = await client.open({"host": "9/hour", "all": "99/hour"}, key=host_and_all)
    provider.answer((429, {"Retry-After": "300"}))
    await client.send()
    paused = await queued(limiter, client.send())
    assert (await client.send(host="localhost")).status == 200
    assert len(provider.bodies) == 2
    clock.advance(300)
    assert (await paused).status == 200


async def test_a_request_that_was_waiting_already_obeys_such_a_pause(client, provider, clock):
    limits = {"host": TokenBucket(1, 10), "all": "99/hour"}
    limiter = await client.open(limits, key=host_and_all)
    provider.answer((200, {}), (429, {"Retry-After": "3600"}))
    await client.send()
    first = await queued(limiter, client.send())
    second = asyncio.create_task(client.send())
    await until(lambda: limiter.waiters == 2)
    clock.advance(10)
    assert (await first).status == 429
    clock.advance(10)
    with pytest.raises(RateLimitExceeded) as caught:
        await second
    assert (caught.value.retry_after, len(provider.bodies)) == (3590, 2)


async def test_nothing_is_sent_during_a_long_pause(client, provider, clock):
    limiter = await client.open("100/minute")
    provider.answer((429, {"Retry-After": "3600"}))
    await client.send()
    clock.advance(3000)
    with pytest.raises(RateLimitExceeded) as caught:
        await client.send()
    assert caught.value.retry_after == 600
    clock.advance(400)
    waiting = await queued(limiter, client.send())
    clock.advance(200)
    assert ((await waiting).permit.waited, len(provider.bodies)) == (200, 2)


async def test_a_short_pause_does_not_end_a_long_wait_for_the_limit(client, provider, clock):
    limiter = await client.open("1/hour")
    provider.answer((429, {"Retry-After": "5"}))
    await client.send()
    waiting = asyncio.create_task(client.send())
    while not waiting.done():
        await until(lambda: limiter.waiters or waiting.done())
        await asyncio.wait([waiting], timeout=0.05)
        clock.advance(3600)
    assert (await waiting).status == 200


async def test_pauses_double_while_refusals_go_on(client, provider, clock):
    limiter, pauses = await client.open("100/minute", max_pause=5), []
    for status in 429, 429, 429, 429, 200, 429:
        provider.answer((status, {}))
        await client.send()
        pauses.append((await done(limiter.peek(HOST))).retry_after)
        clock.advance(pauses[-1])
    assert pauses == [1, 2, 4, 5, 0, 1]


@pytest.mark.parametrize(("more", "core_goes"), [({}, True), ({"Retry-After": "60"}, False)])
async def test_only_the_resource_that_is_spent_is_paused(client, provider, more, core_goes):
    def cost(request):
        is_search = "search" in str(request.url)
        return {"core": int(not is_search), "search": int(is_search)}

    names = {"core": "core", "search": "search"}
    limits = {"core": TokenBucket(5000, 3600), "search": TokenBucket(30, 1)}
    await client.open(limits, cost=cost, follow=names, max_wait=0)
    provider.answer((403, spent(50, Resource="search") | more))
    await client.send("/search")
    client.backend.clock.advance(40)
    outcomes = await asyncio.gather(client.send("/search"), client.send(), return_exceptions=True)
    assert [not isinstance(each, RateLimitExceeded) for each in outcomes] == [False, core_goes]


async def test_requests_that_a_pool_has_held_up_do_not_leave_together(client, provider, clock):
    client.connections = 1
    limiter = await client.open({"pace": TokenBucket(1, 1), "slots": Concurrency(4, lease=600)})

    async def slots_taken():
        return (await done(limiter.usage(HOST)))["slots"].used

    sends = []
    for count in range(1, 5):
        sends.append(asyncio.create_task(client.send("/slow")))
        await comes_to(count, slots_taken)
        await until(lambda: provider.bodies)
        await asyncio.wait(
            sends, timeout=0.3 if count == 4 else 0
        )  # It has noted its time by then.
        clock.advance(1)
    provider.may_finish.set()
    for sent in 2, 3:
        await until(
            lambda sent=sent: (
                (limiter.waiters and len(provider.bodies) >= sent) or all(s.done() for s in sends)
            )
        )
        assert len(provider.bodies) == sent
        clock.advance(1)
    assert [reply.status for reply in await asyncio.gather(*sends)] == [200] * 4
    assert await slots_taken() == 0
