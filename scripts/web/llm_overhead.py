"""The time that `llm.limit` adds to a call that need not wait. The network is left out."""

import asyncio
import inspect
import json
import statistics
import time
from importlib.metadata import version
from typing import Any

import httpx2

from distlimit_async import AsyncLimiter, Limiter, RedisBackend, TokenBucket
from distlimit_async.integrations import llm
from scripts.benchmark.report import table

ROUNDS, EVENTS, SIZE = 150, 500, 10**8
USAGE = {"prompt_tokens": 1000, "completion_tokens": 200, "total_tokens": 1200}
PROMPTS = {"A prompt of 4 kB": 4_000, "A prompt of 400 kB": 400_000}
HEADERS = {
    f"x-ratelimit-{field}-{name}": value
    for name in ("requests", "tokens")
    for field, value in {"limit": str(SIZE), "remaining": str(SIZE - 9), "reset": "6ms"}.items()
}
CHUNK = {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": "word"}}]}


class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = chunks

    def __iter__(self) -> Any:
        return iter(self.chunks)

    async def __aiter__(self) -> Any:
        for chunk in self.chunks:
            yield chunk


def provider(request: httpx2.Request) -> httpx2.Response:
    kind, chunks = "application/json", [json.dumps({"choices": [], "usage": USAGE}).encode()]
    if events := int(request.headers["events"]):
        kind, chunks = "text/event-stream", [f"data: {json.dumps(CHUNK)}\n\n".encode()] * events
    return httpx2.Response(200, headers={"content-type": kind, **HEADERS}, stream=Body(chunks))


async def seconds_for(client: Any, size: int, events: int) -> float:
    ask = {"model": "gpt", "messages": [{"role": "user", "content": "x" * size}]}
    began = time.perf_counter()
    reply = client.chat.completions.create(
        **ask, stream=events > 0, extra_headers={"events": str(events)}
    )
    if inspect.isawaitable(reply):
        reply = await reply
        if events:
            _ = [each async for each in reply]
    elif events:
        _ = [*reply]
    return time.perf_counter() - began


async def added(plain: Any, limited: Any, size: int, events: int = 0) -> float:
    """Microseconds: the median difference of calls that take turns."""
    differences = [
        await seconds_for(limited, size, events) - await seconds_for(plain, size, events)
        for _ in range(ROUNDS)
    ]
    return 1e6 * statistics.median(differences)


async def rows(redis_url: str) -> list[list[str]]:
    import openai

    limits = {name: TokenBucket(SIZE, 60) for name in ("requests", "tokens")}
    kinds = {
        "Async": (openai.AsyncOpenAI, httpx2.AsyncClient, AsyncLimiter),
        "Blocking": (openai.OpenAI, httpx2.Client, Limiter),
    }
    rows = []
    async with RedisBackend(redis_url, timeout=10) as backend:
        for name, (sdk, http, limiter) in kinds.items():
            plain = sdk(
                api_key="unused", http_client=http(transport=httpx2.MockTransport(provider))
            )
            limited = llm.limit(plain, limiter(limits, backend, name=name))
            calls = [await added(plain, limited, size) for size in PROMPTS.values()]
            short, long = [await added(plain, limited, 4000, count) for count in (1, 1 + EVENTS)]
            figures = (f"{each:,.0f} µs" for each in (*calls, short))
            rows.append([name, *figures, f"{(long - short) / EVENTS:.1f} µs"])
    return rows


def measure(redis_url: str) -> list[str]:
    head = ["", *PROMPTS, "A stream of one event", "Each further event"]
    return [table(head, asyncio.run(rows(redis_url))), f"*openai {version('openai')}.*"]
