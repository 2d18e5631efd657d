"""What waits for the end of a response's body: its slot and its settlement."""

import asyncio

import aiohttp
import httpx
import httpx2
import pytest
import requests

from distlimit_async import AsyncLimiter, Concurrency, Limiter
from distlimit_async.integrations.aiohttp import client_middleware
from distlimit_async.integrations.httpx import limit
from distlimit_async.integrations.requests import limit as limit_session
from tests.web.clients import HOST
from tests.web.limiters import ONE_SLOT, comes_to, done, slots_in_use, until
from tests.web.test_following import ESTIMATE, JSON, LIMITS, left, real_cost, tokens_left, usage
from tests.web.test_limit import close, kinds, libraries, new_client

EVENTS = {"Content-Type": "text/event-stream"}


def cost_in_a_header(response):
    return {"tokens": int(response.headers["x-cost"])}


@pytest.mark.parametrize("ending", ["read", "closed"])
async def test_a_stream_is_settled_once_at_its_end(client, provider, ending):
    calls = []
    settle = lambda response: calls.append(1) or cost_in_a_header(response)  # noqa: E731
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=settle)
    provider.answer((200, EVENTS | {"x-cost": "40"}))
    read, close = await client.begin("/slow")
    assert await tokens_left(limiter) == 9000
    provider.may_finish.set()
    if ending == "read":
        assert await done(read()) == b"hello"
    await done(close())
    await comes_to(9960, tokens_left, limiter)
    assert calls == [1]


async def test_a_streamed_reply_that_is_read_whole_gives_settle_its_body(client, provider):
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=real_cost)
    provider.answer(usage(15))
    read, _ = await client.begin("/")
    assert await done(read()) == b'{"usage": 15}'
    assert await tokens_left(limiter) == 9985


async def test_a_failure_to_settle_a_stream_is_logged(client, provider, caplog):
    await client.open(LIMITS, cost=ESTIMATE, settle=real_cost)
    provider.answer((200, EVENTS))
    _, close = await client.begin("/slow")
    provider.may_finish.set()
    await done(close())
    await until(lambda: "settle failed" in caplog.text)


@pytest.mark.parametrize("has_ticket", [False, True])
async def test_a_settlement_by_hand_stops_at_the_providers_count(client, provider, has_ticket):
    limiter = await client.open(LIMITS, cost=ESTIMATE, follow={"tokens": "tokens"})
    provider.answer((200, EVENTS | left(9000)))
    permit = (await client.send()).permit
    assert not has_ticket or permit.ticket
    assert await done(permit.settle({"tokens": 10}))
    assert await tokens_left(limiter) == 9000


async def test_an_error_that_is_never_closed_is_settled_and_frees_its_slot(client, provider):
    limits = LIMITS | {"slot": Concurrency(1)}
    limiter = await client.open(limits, cost=ESTIMATE, settle=cost_in_a_header)
    provider.answer((500, {"x-cost": "0"}))
    _, close = await client.begin("/slow")
    assert [each.used for each in (await done(limiter.usage(HOST))).values()] == [1, 0, 0]
    provider.may_finish.set()
    await done(close())


async def test_an_error_is_settled_by_its_body_if_that_is_needed(client, provider, caplog):
    limiter = await client.open(LIMITS, cost=ESTIMATE, settle=real_cost)
    provider.answer((400, JSON, b'{"usage": 7}'))
    assert (await client.send()).text == '{"usage": 7}'
    assert (await tokens_left(limiter), caplog.text.count("settle failed")) == (9993, 0)


async def test_settle_does_not_take_an_errors_body_from_a_caller_that_streams(provider):
    provider.answer(*[(500, JSON, b'{"usage": 7}')] * 2)
    with limit_session(requests.Session(), Limiter(LIMITS), settle=real_cost) as session:
        session.trust_env = False
        assert session.get(provider.url, stream=True, timeout=30).raw.read() == b'{"usage": 7}'
    middleware = client_middleware(AsyncLimiter(LIMITS), settle=real_cost)
    async with (
        aiohttp.ClientSession(middlewares=[middleware]) as session,
        session.get(provider.url) as response,
    ):
        assert await response.content.read() == b'{"usage": 7}'


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_slot_is_renewed_only_while_somebody_reads(client, provider, clock, is_read):
    limiter = await client.open({"slot": Concurrency(1, lease=30)})
    read, close = await client.begin("/slow")
    if is_read:
        blocks = client.limiter_type is Limiter
        reading = asyncio.ensure_future(asyncio.to_thread(read) if blocks else read())
        await asyncio.wait([reading], timeout=0.3)  # It is waiting for the body by then.
    for _ in range(60):
        clock.advance(1)
        await done(limiter.peek(HOST))  # In process it is a call that renews.
    assert (await done(limiter.usage(HOST)))["slot"].used == is_read
    provider.may_finish.set()
    if is_read:
        assert await reading == b"hello"
    await done(close())


@libraries
@kinds
@pytest.mark.parametrize("ending", ["cut", "break"])
async def test_a_stream_that_is_cut_or_left_frees_its_slot(library, kind, provider, ending):
    limiter = kind(ONE_SLOT)
    client = limit(new_client(library, kind), limiter)
    provider.answer((200, {"Content-Length": "50"}))
    response = await done(client.send(client.build_request("GET", provider.url), stream=True))
    try:
        if kind is AsyncLimiter:
            async for _ in response.aiter_bytes():
                if ending == "break":
                    break
        else:
            for _ in response.iter_bytes():
                if ending == "break":
                    break
    except (httpx.RemoteProtocolError, httpx2.RemoteProtocolError):
        assert ending == "cut"
    await comes_to(0, slots_in_use, limiter, HOST)
    await close(client)


@pytest.mark.parametrize("is_in_use", [False, True])
async def test_on_any_backend_a_lease_needs_progress_if_told_so(backend, clock, is_in_use):
    limiter = AsyncLimiter({"running": Concurrency(1, lease=30)}, backend, name="api")
    permit = await limiter.acquire("k")
    permit._slots.renew_only_with(object if is_in_use else int)
    for _ in range(3):
        receipts = [lease.receipt for lease in permit._slots._leases]
        clock.advance(11)
        await limiter.peek("k")
        if is_in_use:
            await until(
                lambda old=receipts: old != [each.receipt for each in permit._slots._leases]
            )
    assert (await slots_in_use(limiter, "k"), permit.lost) == (is_in_use, not is_in_use)
    await permit.release()
