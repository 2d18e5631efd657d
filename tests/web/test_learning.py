"""Every HTTP client tells a `LearnedRate` of refusals."""

import asyncio

import pytest

from distlimit_async import LearnedRate, RateLimitExceeded
from tests.web.clients import HOST
from tests.web.limiters import done, until

LIMITS = {"pace": LearnedRate(10, 1)}


async def rate(limiter):
    return (await done(limiter.usage(HOST)))["pace"].rate


async def says_slow_down(response):
    return "slow down" in await response.text()


@pytest.mark.parametrize(
    ("status", "expected"), [(429, 9), (503, 9), (529, 9), (200, 10), (403, 10), (500, 10)]
)
async def test_which_statuses_are_refusals(client, provider, status, expected):
    limiter = await client.open(LIMITS)
    provider.answer((status, {}))
    assert (await client.send()).status == status
    assert await rate(limiter) == expected
    assert (await done(limiter.peek(HOST))).retry_after == 0.1  # with no backing off on top


async def test_retry_after_is_obeyed_and_learned_from(client, provider):
    limiter = await client.open(LIMITS, max_pause=60)
    provider.answer((429, {"Retry-After": "3600"}))
    await client.send()
    with pytest.raises(RateLimitExceeded) as refusal:
        await client.send()
    assert (refusal.value.retry_after, await rate(limiter)) == (3600, 9)


async def test_a_refusal_that_only_its_body_tells_is_retried(client, provider, clock):
    is_aiohttp = type(client).__name__ == "Aiohttp"
    refused_if = says_slow_down if is_aiohttp else lambda response: "slow down" in response.text
    limiter = await client.open(LIMITS, refused_if=refused_if, retries=1)
    provider.answer((200, {}, b"Please slow down"))
    sending = asyncio.create_task(client.send())
    await until(lambda: limiter.waiters)
    clock.advance(0.1)
    assert ((await sending).text, await rate(limiter)) == ("hello", 9)


async def test_with_a_plain_limit_such_a_refusal_pauses(client, provider):
    limiter = await client.open("100/minute", refused_if=lambda r: "X-Busy" in r.headers)
    provider.answer((200, {"X-Busy": "1"}))
    assert (await client.send()).text == "hello"
    assert (await done(limiter.peek(HOST))).retry_after == 1


async def test_a_function_that_fails_loses_no_reply(client, caplog):
    limiter = await client.open(LIMITS, refused_if=lambda response: 1 / 0)
    assert ((await client.send()).text, await rate(limiter)) == ("hello", 10)
    assert "refused_if failed" in caplog.text
    with pytest.raises(TypeError, match="refused_if must be a function"):
        await client.open(LIMITS, refused_if=429)
