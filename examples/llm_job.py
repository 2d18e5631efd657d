"""An LLM job under requests and tokens a minute. One line limits the SDK's client.

python examples/llm_job.py [REDIS_URL]      It needs the packages openai and httpx2.
"""

import asyncio
import json
import sys
import uuid

import httpx2
import openai

from distlimit_async import AsyncLimiter, MemoryBackend, RedisBackend, SlidingWindowLog, TokenBucket
from distlimit_async.integrations import llm
from distlimit_async.testing import ManualClock

LIMITS = {"requests": SlidingWindowLog(20, 60), "tokens": TokenBucket(10_000, 60)}


async def provider(request):
    """Stands in for the network."""
    await asyncio.sleep(0)
    [message] = json.loads(request.content)["messages"]
    usage = {"prompt_tokens": len(message["content"].split()), "completion_tokens": 200}
    return httpx2.Response(200, json={"choices": [], "usage": usage})


async def ask(gpt, prompt):
    reply = await gpt.chat.completions.create(
        model="gpt", messages=[{"role": "user", "content": prompt}], max_tokens=2000
    )
    return reply.usage.prompt_tokens + reply.usage.completion_tokens


async def show(backend, clock):
    network = httpx2.AsyncClient(transport=httpx2.MockTransport(provider))
    limiter = AsyncLimiter(LIMITS, backend, name="llm")

    gpt = llm.limit(openai.AsyncOpenAI(api_key="your key", http_client=network), limiter)

    print("20 calls start at once, under 20 requests and 10,000 tokens a minute.")
    prompts = [f"Summarise chapter {n}: " + "and so on " * 2 * n for n in range(1, 21)]

    # Only four estimates fit in the bucket, so the other calls wait. The clock stands still:
    # what lets them in is the tokens that each settlement gives back.
    async with asyncio.timeout(30):
        used = sum(await asyncio.gather(*(ask(gpt, prompt) for prompt in prompts)))
    decision = await limiter.peek("gpt")
    assert decision.limits["tokens"].remaining == 10_000 - used

    print(
        f"{len(prompts)} calls were charged {used:,} tokens. "
        f"The next must wait {decision.retry_after:g} s for {decision.limit_name}."
    )
    assert (decision.limit_name, decision.retry_after) == ("requests", 60)
    clock.advance(60)
    assert await limiter.try_acquire("gpt", cost={"tokens": 10_000})


async def main(url=None):
    clock = ManualClock()
    prefix = f"example-{uuid.uuid4().hex[:8]}"  # Each run starts with fresh counts.
    backend = RedisBackend(url, prefix=prefix, clock=clock) if url else MemoryBackend(clock=clock)
    async with backend:
        await show(backend, clock)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
