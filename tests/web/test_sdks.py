"""The real anthropic SDK on top of the transport, and clients with proxies and mounts."""

import importlib
import json

import httpx
import httpx2
import pytest

from distlimit_async import RateLimitExceeded
from distlimit_async.integrations.httpx import RateLimitedTransport
from tests.web.clients import HOST, NO_CERTIFICATES

ASK = {"model": "any", "max_tokens": 2000, "messages": [{"role": "user", "content": "Hi"}]}
MESSAGE = {"type": "message", "content": [], "usage": {"input_tokens": 12, "output_tokens": 30}}
JSON = {"Content-Type": "application/json"}


def real_cost(response):
    if response.status_code == 429:
        return {"input": 0, "output": 0}
    usage = response.json()["usage"]
    return {"input": usage["input_tokens"], "output": usage["output_tokens"]}


@pytest.fixture
def anthropic():
    """It takes a second to import, which only the process that runs these tests should pay."""
    return importlib.import_module("anthropic")


@pytest.fixture
def limiter(limited):
    return limited({"input": "80000/minute", "output": "16000/minute"}, max_wait=0)


@pytest.fixture
async def claude(anthropic, limiter, provider):
    transport = RateLimitedTransport(
        limiter,
        httpx2.AsyncHTTPTransport(verify=NO_CERTIFICATES),
        cost={"input": 500, "output": 2000},
        follow={"input": "input-tokens", "output": "output-tokens"},
        settle=real_cost,
    )
    async with anthropic.AsyncAnthropic(
        api_key="unused",
        base_url=provider.url,
        max_retries=0,
        http_client=httpx2.AsyncClient(transport=transport),
    ) as client:
        yield client


async def remaining(limiter):
    return [status.remaining for status in (await limiter.peek(HOST)).limits.values()]


async def test_anthropic_is_followed_and_settled(claude, limiter, provider):
    left = {
        "anthropic-ratelimit-input-tokens-remaining": "50000",
        "anthropic-ratelimit-output-tokens-remaining": "16000",
    }
    provider.answer((200, JSON | left, json.dumps(MESSAGE).encode()))
    assert (await claude.messages.create(**ASK)).usage.output_tokens == 30
    assert await remaining(limiter) == [50_000, 15_970]


async def test_an_anthropic_stream_is_settled_when_it_ends(claude, limiter, provider):
    events = [
        {"type": "message_start", "message": MESSAGE},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 700}},
        {"type": "message_stop"},
    ]
    body = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    provider.answer((200, {"Content-Type": "text/event-stream"}, body.encode()))
    async with claude.messages.stream(**ASK) as stream:
        usage = (await stream.get_final_message()).usage
        assert await remaining(limiter) == [79_500, 14_000]
        permit = stream.response.extensions["permit"]
        await permit.settle({"input": usage.input_tokens, "output": usage.output_tokens})
    assert await remaining(limiter) == [79_988, 15_300]


async def test_an_overloaded_anthropic_pauses_and_our_error_is_the_cause(
    anthropic, claude, provider
):
    provider.answer((529, JSON | {"retry-after": "30"}, b"{}"))
    with pytest.raises(anthropic.APIStatusError):
        await claude.messages.create(**ASK)
    with pytest.raises(anthropic.APIConnectionError) as caught:
        await claude.messages.create(**ASK)
    assert isinstance(caught.value.__cause__, RateLimitExceeded)
    assert caught.value.__cause__.retry_after == 30


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_requests_through_a_proxy_or_a_mount_are_limited(library, limited, provider):
    limiter = limited("2/minute", max_wait=0)

    def limiting(**options):
        inner = library.AsyncHTTPTransport(verify=NO_CERTIFICATES, **options)
        return RateLimitedTransport(limiter, inner, key="all")

    proxied = provider.url.replace(HOST, "localhost")
    mounts = {"all://localhost": limiting(proxy=provider.url)}
    async with library.AsyncClient(transport=limiting(), mounts=mounts) as client:
        for url in provider.url, proxied:
            await client.get(url)
        for url in provider.url, proxied:
            with pytest.raises(RateLimitExceeded):
                await client.get(url)
    assert provider.targets == ["/", f"{proxied}/"]
