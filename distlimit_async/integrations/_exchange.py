"""One request's dealings with its limiters, and the reply when they turn it away."""

from __future__ import annotations

import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from distlimit_async import (
    AsyncLimiter,
    BackendUnavailable,
    CostTooLarge,
    Decision,
    Permit,
    RateLimitExceeded,
)
from distlimit_async.integrations._address import Proxies, peer_key
from distlimit_async.integrations._headers import Headers, quota_headers, replacing
from distlimit_async.integrations._options import App, Message, Receive, Scope, Send, call

REFUSALS = (RateLimitExceeded, BackendUnavailable, CostTooLarge)
QUOTA_EXCEEDED = "https://iana.org/assignments/http-problem-types#quota-exceeded"
REPLY_STARTS = {"http.response.start", "websocket.accept", "websocket.http.response.start"}

_SCOPE_KEY = "distlimit.exchange"
_POLICY_VIOLATION = 1008


@dataclass(frozen=True)
class Denial:
    """Why a request is turned away. As an ASGI app, it is the default reply.

    Attributes:
        status: 429 over the limit, 503 in an outage, 413 for a cost that can never fit.
        problem: The body, a problem document of RFC 9457.
        retry_after: Whole seconds, rounded up. None where waiting will not help.
        decision: The limiter's decision, for a 429.
    """

    status: int
    problem: dict[str, Any]
    retry_after: int | None = None
    decision: Decision | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = json.dumps(self.problem).encode()
        headers = [
            (b"content-type", b"application/problem+json"),
            (b"content-length", b"%d" % len(body)),
        ]
        kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
        await send({"type": f"{kind}.start", "status": self.status, "headers": headers})
        await send({"type": f"{kind}.body", "body": body})


OnDenied = Callable[[Scope, Denial], App | Awaitable[App]]


def denial_for(error: Exception) -> Denial:
    if isinstance(error, RateLimitExceeded):
        decision, seconds = error.decision, max(1, math.ceil(error.retry_after))
        violated = [name for name, status in decision.limits.items() if status.retry_after]
        problem = {
            "type": QUOTA_EXCEEDED,
            "title": "Too Many Requests",
            "status": 429,
            "detail": f"Try again in {seconds} s.",
            "violated-policies": violated or [decision.limit_name],
        }
        return Denial(429, problem, seconds, decision)
    if isinstance(error, CostTooLarge):
        detail = "This request costs more than the rate limit ever allows at once."
        return Denial(413, {"title": "Content Too Large", "status": 413, "detail": detail})
    # The error's own text names the server, which is not the client's business.
    detail = "The rate limit cannot be checked just now."
    return Denial(503, {"title": "Service Unavailable", "status": 503, "detail": detail}, 1)


class Exchange:
    """Lives in the ASGI scope, so that middlewares and dependencies write one set of headers.

    The options that a middleware sets here also hold for everything inside it.
    """

    proxies: Proxies | None = None
    legacy_headers = False
    on_denied: OnDenied | None = None

    def __init__(self) -> None:
        self._decisions: list[Decision] = []

    @staticmethod
    def of(scope: Scope) -> Exchange:
        exchange: Exchange | None = scope.get(_SCOPE_KEY)
        if exchange is None:
            exchange = scope[_SCOPE_KEY] = Exchange()
        return exchange

    def client(self, scope: Scope) -> str:
        return peer_key(scope) if self.proxies is None else self.proxies.client(scope)

    def admitted(self, limiter: AsyncLimiter, permit: Permit) -> None:
        # Clients would obey the numbers of a trial, and those of an outage are not the real ones.
        if not (limiter.shadow or permit.degraded):
            self._decisions.append(permit)

    def stamp(self, headers: Headers) -> Headers:
        """`headers` with the quota's in them, once, however often this is applied."""
        return replacing(headers, quota_headers(self._decisions, self.legacy_headers))

    async def refuse(self, denial: Denial, scope: Scope, receive: Receive, send: Send) -> None:
        extensions = scope.get("extensions") or ()
        if scope["type"] == "websocket" and "websocket.http.response" not in extensions:
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            return
        if denial.decision is not None:
            self._decisions.append(denial.decision)
        retry = [(b"retry-after", b"%d" % denial.retry_after)] if denial.retry_after else []

        async def send_with_headers(message: Message) -> None:
            if message["type"] in REPLY_STARTS:
                headers = replacing(message.get("headers", ()), retry)
                message = {**message, "headers": self.stamp(headers)}
            await send(message)

        reply = denial if self.on_denied is None else await call(self.on_denied, scope, denial)
        await reply(scope, receive, send_with_headers)
