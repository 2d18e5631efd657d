"""The processes that call the provider. Each is a job for a `Worker`.

Limiters are imported where they are used, because the peer has an environment of its own.
"""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2

from scripts.llm_trace.trace import CHARACTERS_A_TOKEN, MAX_TOKENS, Call, Quota

SETUPS = {
    "llm": "`llm.limit`",
    "headers": "`llm.limit` with no numbers",
    "sdk": "The SDK's own retries",
    "peer": "throttled-py's GCRA",
}
PROCESSES = 4
OUTPUT_GUESS = 256  # for the peer, which cannot settle


def messages(tokens: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": "x" * CHARACTERS_A_TOKEN * tokens}]


def limited(client: Any, quota: Quota, redis_url: str, name: str) -> Any:
    from distlimit_async import AsyncLimiter, RedisBackend, TokenBucket
    from distlimit_async.integrations import llm

    limits = {
        "requests": TokenBucket(quota.requests, quota.minute),
        "tokens": TokenBucket(quota.tokens, quota.minute),
    }
    return llm.limit(client, AsyncLimiter(limits, RedisBackend(redis_url, timeout=10), name=name))


def from_headers(client: Any, quota: Quota, redis_url: str, name: str) -> Any:
    from distlimit_async import RedisBackend
    from distlimit_async.integrations import llm
    from distlimit_async.integrations._llm import amounts

    amounts.PERIOD = quota.minute  # as the replay's minutes are short
    return llm.limit(client, RedisBackend(redis_url, timeout=10, prefix=name))


def with_peer(quota: Quota, redis_url: str) -> dict[str, Any]:
    from scripts.benchmark.contenders import Rule, throttled_calls

    rules = [(Rule("token", size, quota.minute), "gcra") for size in (quota.requests, quota.tokens)]
    requests, tokens = throttled_calls(rules, redis_url, sync=False)
    in_order = asyncio.Lock()  # Otherwise every waiter polls, and large calls starve.

    async def wait(request: httpx2.Request) -> None:
        async with in_order:
            await requests("requests", 1, timeout=3600)
            [message] = json.loads(request.content)["messages"]
            estimate = len(message["content"]) // CHARACTERS_A_TOKEN + OUTPUT_GUESS
            await tokens("tokens", estimate, timeout=3600)

    return {"event_hooks": {"request": [wait]}}


async def caller(
    setup: str, quota: Quota, calls: list[Call], url: str, redis_url: str
) -> AsyncIterator[None]:
    """Once it is sent the time to start, makes each call at its own time, and streams half."""
    import openai

    options = with_peer(quota, redis_url) if setup == "peer" else {}
    http_client = httpx2.AsyncClient(trust_env=False, **options)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http_client)
    if limit := {"llm": limited, "headers": from_headers}.get(setup):
        client = limit(client, quota, redis_url, name=url.rpartition(":")[2])
    create = client.chat.completions.create  # The SDK imports much on first use.

    async def make(call: Call) -> None:
        headers = {"call": str(call.number), "output": str(call.output)}
        ask = {"model": "stand-in", "messages": messages(call.input), "max_tokens": MAX_TOKENS}
        with suppress(openai.RateLimitError):
            if call.number // PROCESSES % 2:
                async for _ in await create(**ask, stream=True, extra_headers=headers):
                    pass
            else:
                await create(**ask, extra_headers=headers)

    start = yield
    async with asyncio.TaskGroup() as tasks:
        for call in calls:
            await asyncio.sleep(start + call.time / quota.speed - time.monotonic())
            tasks.create_task(make(call))
    yield


async def other_client(gap: float, typical: Call, url: str) -> AsyncIterator[None]:
    """Sends typical calls at a steady pace until it is killed, with no limiter and no retries."""
    body = {"messages": messages(typical.input), "max_tokens": MAX_TOKENS}
    headers = {"output": str(typical.output)}
    client = httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60)
    start = yield
    async with asyncio.TaskGroup() as tasks:
        for number in itertools.count():
            await asyncio.sleep(start + number * gap - time.monotonic())
            tasks.create_task(client.post("/v1/chat/completions", json=body))
