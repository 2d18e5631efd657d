"""Batches calls to one node. This is where the speed comes from.

1. There is no timer. The calls made in one iteration of the event loop leave together as it ends.
2. Under load, a batch leaves as soon as it holds half of the callers, so that Redis works on one
   half while Python runs the other. While two are in flight, only a full one leaves.
3. Batches share one connection, so calls run in the order they were made.
4. A call is sent again only when the server says that it did not run it.
5. After any failure the connection is dropped, so no reply can reach the wrong caller. If it was
   the server that refused, the replies that are due are read first: they tell what has run.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from distlimit_async.backends.redis.script.assembly import Script
from distlimit_async.backends.redis.script.codec import Heading, RedisRequest
from distlimit_async.backends.redis.script.replies import Receiver, deliver
from distlimit_async.backends.redis.transport.command import Command, fail
from distlimit_async.backends.redis.transport.failures import (
    REDIRECTS,
    code_of,
    no_answer,
    says_not_run,
    translate,
)
from distlimit_async.backends.redis.transport.overdue import Overdue
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.subscriber import Subscriber
from distlimit_async.backends.redis.transport.watchdog import (
    ITERATIONS_TO_CONNECT,
    ITERATIONS_TO_READ,
    Watchdog,
)
from distlimit_async.backends.redis.transport.wire import Relay, Wire, take_over
from distlimit_async.errors import BackendUnavailable, LimiterError

_SMALLEST_BATCH = 16  # a smaller one is not worth splitting off
_LARGEST_BATCH = 64  # a larger one saves little, and keeps Redis from its other clients
_MOST_IN_FLIGHT = 1024  # calls


class Router(Receiver, Protocol):
    """What a pipe needs of its link."""

    heading: Heading

    def split(self, batch: list[RedisRequest]) -> list[Command]: ...
    def redirect(self, command: Command, reply: ResponseError, pipe: "Pipe") -> None: ...
    def suspect(self) -> None: ...
    def absorbs(self, command: Command, reply: ResponseError, pipe: "Pipe") -> bool: ...
    async def log_in(self, pool: Pool, on_progress: Callable[[], None]) -> AbstractConnection: ...


class Pipe:
    """The calls waiting for one node, and those in flight to it."""

    def __init__(self, node: str, pool: Pool, settings: Settings, router: Router) -> None:
        self.node, self.pool = node, pool
        self._settings, self._router, self._down = settings, router, settings.breaker.down
        self._loop = asyncio.get_running_loop()
        self._watchdog = Watchdog(settings.timeout, self._time_out)

        self._queue: list[RedisRequest] = []
        self._again: list[Command] = []
        self._in_flight: deque[Command] = deque()
        self._calls_in_flight = 0
        self._batch_size = _LARGEST_BATCH
        self._flush_due = False
        self._idle = asyncio.Event()

        self._wire: Wire | Relay | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._overdue = Overdue()
        self._spent = False  # the connection takes no more commands, and goes once all are answered
        self._has_failed = False  # the breaker has been told of this connection
        self._first_after_login: Command | None = None  # the command that found it expired
        self._loaded: set[Script] = set()  # those that this connection has sent
        self.subscriber: Subscriber | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._queue or self._again or self._in_flight or self._connecting)

    def submit(self, request: RedisRequest) -> None:
        if self._down:
            self._settings.breaker.admit(self.node)
        self._queue.append(request)
        if not self._flush_due:
            self._flush_soon()
        elif len(self._queue) >= self._batch_size:
            self._send()

    def resend(self, command: Command) -> None:
        self._again.append(command)
        self._flush_soon()

    def split_again(self) -> None:
        """Queue the calls that wait to be sent again as new ones, as the router has changed."""
        self._queue[:0] = [request for command in self._again for request in command.requests]
        self._again = []

    def renew(self) -> None:
        """Take a new connection, once the commands on this one are answered."""
        self._spent = self._wire is not None

    def subscribe(
        self, channel: str, on_message: Callable[[bytes, bytes], None], on_start: Callable[[], None]
    ) -> None:
        """Listen to this node, on a connection of its own, for as long as the pipe is open."""
        self.subscriber = Subscriber(self.pool, [channel], on_message, on_start)

    async def drain(self) -> None:
        """Wait until every call has its answer or its error."""
        while not self.is_idle:
            self._idle.clear()
            await self._idle.wait()

    async def aclose(self) -> None:
        await self.drain()
        self._reset()
        if self.subscriber:
            await self.subscriber.aclose()
        await self._overdue.aclose()
        self._disconnect()  # in case the overdue attempt has just succeeded
        await self.pool.disconnect()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if len(self._in_flight) < 2 or len(self._queue) >= self._batch_size or self._again:
            self._send()
        if self.is_idle:
            self._watchdog.clear()
            self._idle.set()

    def _send(self) -> None:
        if self.is_idle:
            return
        if self._in_flight:
            if self._spent:
                return  # until the server has said of each command whether it ran
        elif self._wire and (self._spent or self._wire.is_stale()):
            self._disconnect()
        self._watchdog.start(ITERATIONS_TO_READ if self._wire else ITERATIONS_TO_CONNECT)
        if not (wire := self._wire):
            if not self._connecting:
                # Not eager, and in no caller's context: it serves them all.
                self._connecting = asyncio.Task(self._connect(), context=contextvars.Context())
                self._connecting.add_done_callback(self._connected)
            return
        heading = self._router.heading
        while self._again or (self._queue and self._calls_in_flight < _MOST_IN_FLIGHT):
            if not (commands := self._next_batch()):
                continue
            replies = 0
            for command in commands:
                if command.script not in self._loaded:  # or a NOSCRIPT would put calls out of order
                    command.load = True
                    self._loaded.add(command.script)
                command.probe = self.node in self._down
                self._in_flight.append(command)
                self._calls_in_flight += len(command.requests)
                replies += 1 + command.asking
            try:
                wire.send(b"".join([command.pack(heading) for command in commands]), replies)
            except Exception as error:
                return self._lost(error)

    def _next_batch(self) -> list[Command]:
        if self._again:
            commands, self._again = self._again, []
            return commands
        requests = self._queue[:_LARGEST_BATCH]
        del self._queue[:_LARGEST_BATCH]
        wanted = [request for request in requests if request.is_wanted()]
        return self._router.split(wanted) if wanted else []

    def _receive(self, reply: Any) -> None:
        command = self._in_flight[0]
        self._watchdog.restart()
        if reply == b"OK":
            return  # to an ASKING
        if not self._flush_due:
            half = (self._calls_in_flight + len(self._queue) + 1) // 2
            self._batch_size = min(max(half, _SMALLEST_BATCH), _LARGEST_BATCH)
        if isinstance(reply, list):
            deliver(command.requests, reply, self._router)
        else:
            self._refused(command, reply)
        self._in_flight.popleft()
        self._calls_in_flight -= len(command.requests)
        if command.probe and isinstance(reply, list):
            self._settings.breaker.recovered(self.node)
        self._flush_soon()  # which runs after those just answered have made their next calls

    def _refused(self, command: Command, reply: ResponseError) -> None:
        if (code := code_of(reply)) == "NOSCRIPT" and not command.load:
            command.load = True
            self._again.append(command)
        elif code == "NOAUTH" and command is not self._first_after_login:
            if not self._spent:
                self._spent, self._first_after_login = True, command
            self._again.append(command)
        elif code in REDIRECTS:
            self._router.redirect(command, reply, self)
        elif not self._router.absorbs(command, reply, self):
            self._spent = True  # a new connection may reach a new primary
            error = translate(reply, self.node)
            fail(command.requests, error, may_have_run=not says_not_run(reply))
            if not self._has_failed:
                self._has_failed = True
                self._report(error, fail_waiting=self.node in self._down)

    async def _connect(self) -> None:
        self._overdue.raise_misconfiguration()
        connection = await self._router.log_in(self.pool, self._login_progressed)
        if self._wire:  # another attempt was quicker
            return await self.pool.release(connection)
        self._wire = take_over(self.pool, connection, self._receive, self._lost)
        self._loaded.clear()

    def _login_progressed(self) -> None:
        if asyncio.current_task() is self._connecting:
            self._watchdog.restart(ITERATIONS_TO_CONNECT)

    def _connected(self, attempt: "asyncio.Task[None]") -> None:
        error = None if attempt.cancelled() else attempt.exception()
        if self._wire:
            self._overdue.cancel()
            self._overdue.stop(self._connecting)
            self._connecting = None
        elif attempt is self._connecting:
            self._connecting = None
            if error:
                self._abort(translate(error, self.node), everything=True)
        self._flush_soon()

    def _lost(self, error: Exception) -> None:
        if self._in_flight:
            self._abort(translate(error, self.node), everything=self.node in self._down)
        else:
            self._disconnect()  # and the deadline of any calls that wait runs on
            self._flush_soon()

    def _time_out(self) -> None:
        if self._connecting:
            self._overdue.keep(self._connecting)
            self._connecting = None
        self._abort(no_answer(self.node, self._settings.timeout), everything=True)

    def _abort(self, error: LimiterError, everything: bool) -> None:
        """Fail what is in flight, which may have run. What is waiting may try a new connection."""
        for command in self._in_flight:
            fail(command.requests, error, may_have_run=True)
        self._reset()
        self._report(error, fail_waiting=everything)

    def _report(self, error: LimiterError, fail_waiting: bool) -> None:
        if fail_waiting:
            for requests in *(command.requests for command in self._again), self._queue:
                fail(requests, error)
            self._again, self._queue = [], []
        if isinstance(error, BackendUnavailable):
            self._settings.breaker.failed(self.node, str(error))
            self._router.suspect()
        else:
            self._settings.breaker.recovered(self.node)  # or the open circuit would hide it

    def _reset(self) -> None:
        """Disconnect, and forget what was in flight."""
        self._disconnect()
        self._watchdog.close()
        self._in_flight.clear()
        self._calls_in_flight = 0
        self._flush_soon()

    def _disconnect(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire, self._spent, self._has_failed = None, False, False
