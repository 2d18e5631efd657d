"""Batches an event loop's calls to one node.

1. While calls come one at a time, each leaves at once.
2. Otherwise those of one iteration of the loop leave together as it ends. There is no timer.
3. Under load, a batch leaves as soon as it holds half of the callers, so that Redis works on one
   half while Python runs the other. While two are in flight, only a full one leaves.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any

from distlimit_async._core.clock import monotonic
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.transport.command import Command
from distlimit_async.backends.redis.transport.failures import no_answer, translate
from distlimit_async.backends.redis.transport.overdue import Overdue
from distlimit_async.backends.redis.transport.pipe import LARGEST_BATCH, Owner, Pipe
from distlimit_async.backends.redis.transport.pool import Pool, on_progress
from distlimit_async.backends.redis.transport.subscriber import Subscriber
from distlimit_async.backends.redis.transport.vigil import Vigil
from distlimit_async.backends.redis.transport.watchdog import (
    ITERATIONS_TO_CONNECT,
    ITERATIONS_TO_READ,
    Watchdog,
)
from distlimit_async.backends.redis.transport.wire import Relay, Wire, take_over
from distlimit_async.errors import LimiterError

_SMALLEST_BATCH = 16  # a smaller one is not worth splitting off
_MOST_IN_FLIGHT = 1024  # calls


class LoopPipe(Pipe):
    """The calls waiting for one node, and those in flight to it."""

    def __init__(self, node: str, pool: Pool, link: Owner) -> None:
        super().__init__(node, link)
        self.pool, self._loop = pool, asyncio.get_running_loop()
        self._watchdog = Watchdog(self._settings.timeout, self._time_out)
        self._vigil = Vigil()

        self._queue: list[RedisRequest] = []
        self._again: list[Command] = []
        self._pausing = 0  # commands that will be sent again later
        self._in_flight: deque[Command] = deque()
        self._calls_in_flight = 0
        self._batch_size = LARGEST_BATCH
        self._flush_due = False
        self._is_quiet = False  # It is idle, and its last call had no company.
        self._idle = asyncio.Event()

        self._wire: Wire | Relay | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._overdue = Overdue()
        self.subscriber: Subscriber | None = None

    @property
    def is_idle(self) -> bool:
        is_busy = self._queue or self._in_flight or self._again or self._pausing
        return not (is_busy or self._connecting)

    def submit(self, request: RedisRequest) -> None:
        if self._down and not request.is_probe:
            self._settings.breaker.admit(self.node)
        self._queue.append(request)
        if self._is_quiet:
            self._send()
            if until := self._vigil.begin():
                self._loop.call_soon(self._stay_awake, request, until)
        elif not self._flush_due:
            self._flush_soon()
        elif len(self._queue) >= self._batch_size:
            self._send()

    def resend(self, command: Command, after: float = 0) -> None:
        def resume() -> None:
            self._pausing -= 1
            self.resend(command)

        self._is_quiet = False
        if after:
            self._pausing += 1
            self._loop.call_later(after, resume)
        else:
            self._again.append(command)
            self._flush_soon()

    def split_again(self) -> None:
        self._queue = self._take_waiting()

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

    def _stay_awake(self, request: RedisRequest, until: float) -> None:
        """A loop with a callback to run looks at its sockets without sleeping."""
        if request.future.done():
            self._vigil.paid_off()
        elif monotonic() < until:
            self._loop.call_soon(self._stay_awake, request, until)
        else:
            self._vigil.was_in_vain()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if len(self._in_flight) < 2 or len(self._queue) >= self._batch_size or self._again:
            self._send()
        if self.is_idle:
            self._rest()

    def _rest(self) -> None:
        self._watchdog.clear()
        self._idle.set()

    def _send(self) -> None:
        self._is_quiet = False
        if not (self._queue or self._again):
            return
        if self._in_flight:
            if self._spent:
                return  # until the server has said of each command whether it ran
        elif self._wire and (self._spent or self._wire.is_stale()):
            self._disconnect()
        if not (wire := self._wire):
            return self._connect_soon()
        while self._again or (self._queue and self._calls_in_flight < _MOST_IN_FLIGHT):
            if not (commands := self._next_batch()):
                self._flush_soon()
                continue
            self._in_flight += commands
            replies = 0
            for command in commands:
                self._calls_in_flight += len(command.requests)
                replies += 1 + command.asking
            try:
                wire.send(self._pack(commands), replies)
            except Exception as error:
                return self._lost(error)
        self._watchdog.start(ITERATIONS_TO_READ)

    def _next_batch(self) -> list[Command]:
        if self._again:
            commands, self._again = self._again, []
            return commands
        requests = self._queue[:LARGEST_BATCH]
        del self._queue[:LARGEST_BATCH]
        wanted = [request for request in requests if request.is_wanted()]
        return self._router.split(wanted) if wanted else []

    def _receive(self, reply: Any) -> None:
        command = self._in_flight[0]
        if reply == b"OK":  # to an ASKING
            return self._watchdog.restart()
        calls = self._calls_in_flight + len(self._queue)
        self._answer(command, reply)
        self._in_flight.popleft()
        self._calls_in_flight -= len(command.requests)
        if calls == 1 and not self._flush_due and self.is_idle:
            self._is_quiet = True
            return self._rest()
        self._watchdog.restart()
        if not self._flush_due:
            self._batch_size = min(max((calls + 1) // 2, _SMALLEST_BATCH), LARGEST_BATCH)
            self._flush_soon()  # which runs after those just answered have made their next calls

    def _take_waiting(self) -> list[RedisRequest]:
        waiting = [request for command in self._again for request in command.requests] + self._queue
        self._again, self._queue = [], []
        return waiting

    def _connect_soon(self) -> None:
        self._watchdog.start(ITERATIONS_TO_CONNECT)
        if not self._connecting:
            # Not eager, and in no caller's context: it serves them all.
            self._connecting = asyncio.Task(self._connect(), context=contextvars.Context())
            self._connecting.add_done_callback(self._connected)

    async def _connect(self) -> None:
        self._overdue.raise_misconfiguration()
        on_progress.set(self._login_progressed)
        connection = await self._router.log_in(self.pool)
        if self._wire:  # another attempt was quicker
            return await self.pool.release(connection)
        self._wire = take_over(self.pool, connection, self._receive, self._lost)
        self._start_connection()

    def _login_progressed(self) -> None:
        if asyncio.current_task() is self._connecting:
            self._watchdog.postpone()

    def _connected(self, attempt: "asyncio.Task[None]") -> None:
        error = None if attempt.cancelled() else attempt.exception()
        if self._wire:
            self._overdue.cancel()
            self._overdue.stop(self._connecting)
            self._connecting = None
        elif attempt is self._connecting:
            self._connecting = None
            if error:
                self._give_up(translate(error, self.node), everything=True)
        self._flush_soon()

    def _lost(self, error: Exception) -> None:
        if self._in_flight:
            self._give_up(translate(error, self.node), everything=self.node in self._down)
        else:
            self._disconnect()  # and the deadline of any calls that wait runs on
            self._flush_soon()

    def _time_out(self) -> None:
        if self._connecting:
            self._overdue.keep(self._connecting)
            self._connecting = None
        self._give_up(no_answer(self.node, self._settings.timeout), everything=True)

    def _give_up(self, error: LimiterError, everything: bool) -> None:
        in_flight = list(self._in_flight)
        self._disconnect()
        self._abort(in_flight, error, everything)
        self._reset()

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
        self._wire = None
