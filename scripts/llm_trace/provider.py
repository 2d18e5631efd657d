"""A stand-in for OpenAI's chat endpoint. It keeps its own limits, with no code of this library.

A call needs one request and its input tokens to be let in. Its output is charged when it has been
generated, fit or not. Or, as OpenAI does, it charges `max_tokens` with the input and gives none
back. A stream tells no usage, as none is asked for. The headers tell how things stood on its
arrival, so they are always late.
"""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from scripts.llm_trace.trace import CHARACTERS_A_TOKEN, Quota

FIRST_TOKEN, EACH_TOKEN = 0.3, 0.02  # seconds of the trace
TOKENS_AN_EVENT = 50  # A real stream has one, but this one runs many times as fast.
REFUSAL = {"error": {"message": "Rate limit reached", "code": "rate_limit_exceeded"}}


class Arrival(NamedTuple):
    time: float  # on the monotonic clock, which all processes share
    call: int | None  # None for the other client's
    served: bool
    tokens: int
    tokens_left: float


class Bucket:
    def __init__(self, name: str, size: int, seconds: float) -> None:
        self.name, self.size, self.rate = name, size, size / seconds
        self.left, self.counted_at = float(size), time.monotonic()

    def take(self, amount: int) -> None:
        now = time.monotonic()
        self.left = min(self.size, self.left + (now - self.counted_at) * self.rate) - amount
        self.counted_at = now

    def wait_for(self, amount: int) -> float:
        self.take(0)
        return max(0, amount - self.left) / self.rate

    def headers(self) -> dict[str, str]:
        until_full = math.ceil((self.size - self.left) / self.rate * 1000)
        return {
            f"x-ratelimit-limit-{self.name}": str(self.size),
            f"x-ratelimit-remaining-{self.name}": str(max(0, int(self.left))),
            f"x-ratelimit-reset-{self.name}": f"{until_full / 1000:g}s",
        }


def completion(input: int, output: int) -> dict:
    message = {"role": "assistant", "content": "Done."}
    usage = {"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": "stand-in",
        "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
        "usage": usage,
    }


def site() -> Starlette:
    """Enforces $QUOTA, by $COUNTS_MAX_TOKENS. A request's headers give its number and output."""
    quota, log = Quota(*json.loads(os.environ["QUOTA"])), []
    requests = Bucket("requests", quota.requests, quota.minute)
    tokens = Bucket("tokens", quota.tokens, quota.minute)

    counts_max_tokens = json.loads(os.environ["COUNTS_MAX_TOKENS"])

    async def generate(output: int) -> None:
        await asyncio.sleep(EACH_TOKEN * output / quota.speed)
        tokens.take(0 if counts_max_tokens else output)

    async def events(output: int) -> AsyncIterator[str]:
        for sent in range(0, output, TOKENS_AN_EVENT):
            await generate(count := min(TOKENS_AN_EVENT, output - sent))
            choice = {"index": 0, "delta": {"content": "x" * CHARACTERS_A_TOKEN * count}}
            yield f"data: {json.dumps({'choices': [choice]})}\n\n"
        yield "data: [DONE]\n\n"

    async def complete(request: Request) -> Response:
        ask = await request.json()
        input = len(ask["messages"][0]["content"]) // CHARACTERS_A_TOKEN
        output, call = int(request.headers["output"]), request.headers.get("call")
        at_once = input + ask["max_tokens"] if counts_max_tokens else input
        if not (wait := max(requests.wait_for(1), tokens.wait_for(at_once))):
            requests.take(1)
            tokens.take(at_once)
        number = None if call is None else int(call)
        cost = at_once if counts_max_tokens else input + output
        log.append(Arrival(time.monotonic(), number, not wait, cost, tokens.left))
        headers = requests.headers() | tokens.headers()
        if wait:
            headers["retry-after-ms"] = str(math.ceil(wait * 1000))
            return JSONResponse(REFUSAL, 429, headers)
        await asyncio.sleep(FIRST_TOKEN / quota.speed)
        if ask.get("stream"):
            return StreamingResponse(events(output), 200, headers, "text/event-stream")
        await generate(output)
        return JSONResponse(completion(input, output), 200, headers)

    async def read_log(request: Request) -> JSONResponse:
        return JSONResponse(log)

    chat = Route("/v1/chat/completions", complete, methods=["POST"])
    return Starlette(routes=[chat, Route("/log", read_log)])
