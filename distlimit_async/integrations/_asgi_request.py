"""An ASGI request, for the middleware and for FastAPI's dependency."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any
from wsgiref.headers import Headers

from distlimit_async import Decision
from distlimit_async.integrations._http.charge import ReplyHead
from distlimit_async.integrations._http.denial import Denial
from distlimit_async.integrations._http.headers import replacing
from distlimit_async.integrations._http.hold import Hold
from distlimit_async.integrations._http.request import PERMIT_KEY, Request, exchange_in
from distlimit_async.integrations._http.runners import ASYNC
from distlimit_async.integrations._http.server import AppRequest

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_STATUSES = {"websocket.accept": 101, "websocket.close": 403}  # with which a server then replies
_REPLY_STARTS = {"http.response.start", "websocket.http.response.start", *_STATUSES}
_POLICY_VIOLATION = 1008


class ScopeRequest(Request):
    """A request as its ASGI scope describes it."""

    framework = "asgi"
    runner = ASYNC

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, exchange_in(scope))
        self.scope = scope

    def method(self) -> str:
        method: str = self.scope.get("method", "WEBSOCKET")
        return method

    def matched_method(self) -> str:
        return super().matched_method() if "method" in self.scope else "GET"  # as a handshake is

    def path(self) -> str:
        # Servers and routers differ on whether `path` starts with `root_path`.
        path = self.full_path()
        rest = path.removeprefix(self.scope.get("root_path", "").rstrip("/"))
        return rest if not rest or rest.startswith("/") else path

    def full_path(self) -> str:
        path: str = self.scope["path"]
        return path

    def path_values(self) -> Iterable[object]:
        values: Iterable[object] = self.scope.get("path_params", {}).values()
        return values

    def peer(self) -> str | None:
        client = self.scope.get("client")
        return client[0] if client else None

    def header(self, name: str) -> str | None:
        wanted = name.encode()
        values = [value for each, value in self.scope["headers"] if each == wanted]
        return b",".join(values).decode("latin-1") if values else None

    def with_our_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """`headers` with the exchange's in them, once, however often this is applied."""
        ours = {name.encode(): value.encode() for name, value in self.exchange.headers().items()}
        return replacing(headers, ours)


class AsgiRequest(ScopeRequest, AppRequest[None]):
    """A scope with its app and its channels."""

    def __init__(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope)
        self._app = app
        self._receive = receive
        self._send = send

    def keep(self, permit: Decision) -> None:
        self.scope[PERMIT_KEY] = permit

    async def respond(self) -> None:
        receive = self._receive if self.stopwatch is None else self._receive_untimed
        await self._app(self.scope, receive, self._send_with_headers)

    async def release_when_sent(self, response: None, hold: Hold) -> None:
        await hold.release(self.runner)  # An ASGI app returns only when it has sent its reply.

    async def refuse(self, denial: Denial) -> None:
        extensions = self.scope.get("extensions") or ()
        if self.scope["type"] == "websocket" and "websocket.http.response" not in extensions:
            self.deny(denial)
            await self._conclude_first({"type": "websocket.close", "code": _POLICY_VIOLATION})
        else:
            await super().refuse(denial)

    async def respond_with(self, reply: App) -> None:
        self.stopwatch = None
        await reply(self.scope, self._receive, self._send_with_headers)

    async def _receive_untimed(self) -> Message:
        """Leave out the waits for the body, or a slow sender could raise everybody's cost."""
        if (stopwatch := self.stopwatch) is None:
            return await self._receive()
        asked = stopwatch.clock()
        message = await self._receive()
        if message["type"] == "http.request":
            stopwatch.leave_out(stopwatch.clock() - asked)
        return message

    def _send_with_headers(self, message: Message) -> Awaitable[None]:
        if message["type"] not in _REPLY_STARTS or self.replying:
            return self._send(message)
        if self.stopwatch is not None and message["type"] == "http.response.start":
            self.stopwatch.stop(message["status"])
        return self._conclude_first(message) if self.exchange.needs_reply else self._start(message)

    async def _conclude_first(self, start: Message) -> None:
        headers = [*start.get("headers", ())]
        texts = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        await self.conclude(
            ReplyHead(start.get("status") or _STATUSES[start["type"]], Headers(texts))
        )
        await self._start({**start, "headers": headers} if headers else start)

    def _start(self, start: Message) -> Awaitable[None]:
        self.replying = True
        if start["type"] == "websocket.close":
            return self._send(start)
        return self._send({**start, "headers": self.with_our_headers(start.get("headers", ()))})
