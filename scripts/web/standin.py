"""A stand-in for OpenAI's chat endpoint. It keeps its own limit, with no code of this library."""

import asyncio
import math
import os
import time

from fastapi import FastAPI, Header
from fastapi.responses import JSONResponse

RATE, BURST = 50, 10
LATENCY = 0.05
PAUSE = 2

COMPLETION = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 0,
    "model": "stand-in",
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
    ],
}


def site() -> FastAPI:
    """Request number $PAUSE_AT is told to pause. No other is, so the rest must hear it from us."""
    app, log, pause_at = FastAPI(), [], int(os.environ["PAUSE_AT"])
    tokens, refilled = float(BURST), time.monotonic()

    def wait_for_next(now: float) -> float:
        nonlocal tokens, refilled
        tokens, refilled = min(BURST, tokens + (now - refilled) * RATE), now
        if len(log) == pause_at:
            return PAUSE
        if tokens < 1:
            return (1 - tokens) / RATE
        tokens -= 1
        return 0

    @app.post("/v1/chat/completions")
    async def complete(process: int = Header()) -> JSONResponse:
        wait = wait_for_next(now := time.monotonic())
        log.append((now, process, 429 if wait else 200))
        if wait:
            error = {"error": {"message": "Rate limit reached", "code": "rate_limit_exceeded"}}
            return JSONResponse(error, 429, {"retry-after-ms": str(math.ceil(wait * 1000))})
        await asyncio.sleep(LATENCY)
        return JSONResponse(COMPLETION)

    @app.get("/log")
    async def read_log() -> list[tuple[float, int, int]]:
        return log

    return app
