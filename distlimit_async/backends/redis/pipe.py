"""Batches calls to one node. This is where the speed comes from.

1. There is no timer. A call is sent at once when nothing is in flight; otherwise it is collected
   until the next reply. What is there is split so that Python and Redis both have work.
2. Batches share one connection, so calls run in the order they were made.
3. A call is sent again only when the server says that it did not run it.
4. A connection is reused only if every reply on it was read whole.
5. One task runs while there is work, and callers' deadlines do not depend on it: a watchdog
   fails them, and only then cancels it.
"""

import asyncio
import contextvars
import random
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import hiredis
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from distlimit_async.backends.redis.breaker import Breaker
from distlimit_async.backends.redis.failures import REDIRECTS, code_of, no_answer, translate
from distlimit_async.backends.redis.script import Request, Script
from distlimit_async.backends.redis.watchdog import Watchdog
from distlimit_async.calls import Answer
from distlimit_async.clock import Clock
from distlimit_async.errors import BackendUnavailable, LimiterError

_SMALLEST_BATCH = 16  # a smaller one is not worth splitting off
_LARGEST_BATCH = 128
_MOST_KEYS = 4000  # in a batch; Lua's unpack fails at 8,000
_MOST_IN_FLIGHT = 8  # batches
_pack_command: Callable[[Any], bytes] = hiredis.pack_command  # whose stub allows one word only
_ASKING = _pack_command(("ASKING",))


@dataclass(frozen=True)
class Settings:
    """What all of a backend's pipes share."""

    script: Script
    breaker: Breaker
    timeout: float
    clock: Clock | None  # None for the server's


@dataclass(slots=True)
class Command:
    """One run of the script."""

    requests: list[Request]
    load: bool = False  # send the script's text
    asking: bool = False  # follow a cluster's ASK
    probe: bool = False
    give_up_at: float | None = None  # on redirects


class Router(Protocol):
    """What a pipe needs of the topology."""

    def split(self, batch: list[Request]) -> list[Command]: ...
    def redirect(self, command: Command, reply: ResponseError, pipe: "Pipe") -> None: ...
    def orphaned(self, request: Request, answer: Answer) -> None: ...
    def suspect(self) -> None: ...


def fail(requests: Iterable[Request], error: LimiterError) -> None:
    for future, _, _ in requests:
        if not future.done():
            own = type(error)(*error.args)  # a shared one would collect every caller's traceback
            own.__cause__ = error.__cause__
            future.set_exception(own)


class Pipe:
    """The calls waiting for one node, and those in flight to it."""

    def __init__(self, node: str, pool: ConnectionPool, settings: Settings, router: Router) -> None:
        self.node, self.pool = node, pool
        self._settings, self._router, self._down = settings, router, settings.breaker.down
        self._queue: list[Request] = []
        self._again: list[Command] = []
        self._flying: deque[list[Command]] = deque()
        self._task: asyncio.Task[None] | None = None  # the one in charge
        self._tasks: set[asyncio.Task[None]] = set()  # with those that are winding up

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    def submit(self, request: Request) -> None:
        if self._down:
            self._settings.breaker.admit(self.node)
        self._queue.append(request)
        if self._task is None:
            self._start()

    def resend(self, command: Command) -> None:
        self._again.append(command)
        if self._task is None:
            self._start()

    async def aclose(self) -> None:
        """Finish what is under way, and disconnect."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self.pool.disconnect()

    def _start(self) -> None:
        self._flying = deque()
        self._watchdog = Watchdog(self._settings.timeout, self._time_out)
        # Not eager, and in no caller's context: the task serves them all.
        self._task = asyncio.Task(self._pump(), context=contextvars.Context())
        self._tasks.add(self._task)
        self._task.add_done_callback(self._ended)

    async def _pump(self) -> None:
        task, connection, clean = asyncio.current_task(), None, False
        try:
            connection = await self.pool.get_connection()  # type: ignore[no-untyped-call]
            while self._task is task and await self._step(connection, self._flying):
                await asyncio.sleep(0)  # in which those just answered make their next calls
            if clean := self._task is task:
                self._stop()
        except Exception as error:
            if self._task is task:
                # Calls not yet sent may try a new connection, unless connecting is what failed.
                self._abort(translate(error, self.node), everything=connection is None)
        finally:
            if connection is not None:
                if not clean:
                    await connection.disconnect(nowait=True)
                await self.pool.release(connection)

    async def _step(self, connection: AbstractConnection, flying: deque[list[Command]]) -> bool:
        """Send what there is room for, and read one batch's replies. False if there is no work."""
        while (self._queue or self._again) and len(flying) < _MOST_IN_FLIGHT:
            if batch := self._next_batch():
                flying.append(batch)
                packed = b"".join([self._pack(command) for command in batch])
                await connection.send_packed_command(packed, check_health=False)
                if flying is not self._flying or self._task is None:
                    return False  # timed out, and the cancellation was swallowed
        if not flying:
            return False
        batch = flying[0]
        batch.reverse()
        while batch:
            if batch[-1].asking:
                await self._read(connection)
            reply = await self._read(connection)
            self._watchdog.feed()
            self._receive(batch[-1], reply)
            batch.pop()
        flying.popleft()
        return True

    @staticmethod
    async def _read(connection: AbstractConnection) -> Any:
        try:
            return await connection.read_response(disable_decoding=True)
        except ResponseError as error:
            return error

    def _next_batch(self) -> list[Command]:
        if self._again:
            batch, self._again = self._again, []
            return batch
        flying = sum([len(command.requests) for batch in self._flying for command in batch])
        size = min(max((len(self._queue) + flying + 1) // 2, _SMALLEST_BATCH), _LARGEST_BATCH)
        requests = self._queue[:size]
        while sum([len(request[1].tails) for request in requests]) > _MOST_KEYS:
            del requests[len(requests) // 2 :]
        del self._queue[: len(requests)]
        wanted = [r for r in requests if not r[0].done() or r[1].call.verb not in ("take", "peek")]
        return self._router.split(wanted) if wanted else []

    def _pack(self, command: Command) -> bytes:
        script, clock = self._settings.script, self._settings.clock
        keys = [head + tail for _, order, head in command.requests for tail in order.tails]
        command.probe = self.node in self._down
        if command.probe:
            keys.append(keys[0] + ":probe")
        packed = _pack_command(
            (
                *(("EVAL", script.text) if command.load else ("EVALSHA", script.sha)),
                len(keys),
                *keys,
                # TTLs run on the server's time, which another clock may lag.
                *((clock.now(), 60_000) if clock else ("", 1_000)),
                random.getrandbits(19),
                "probe" if command.probe else "",
                *[request[1].text for request in command.requests],
            )
        )
        return _ASKING + packed if command.asking else packed

    def _receive(self, command: Command, reply: Any) -> None:
        if not isinstance(reply, ResponseError):
            self._deliver(command.requests, tuple(reply))
        elif (code := code_of(reply)) == "NOSCRIPT" and not command.load:
            command.load = True
            self._again.append(command)
            return
        elif code in REDIRECTS:
            self._router.redirect(command, reply, self)
        elif isinstance(error := translate(reply, self.node), BackendUnavailable):
            raise error  # a new connection may reach a new primary
        else:
            fail(command.requests, error)
        if command.probe:
            self._settings.breaker.recovered(self.node)

    def _deliver(self, requests: list[Request], reply: Answer) -> None:
        end = 0
        for request in requests:
            start, end = end, end + request[1].width
            try:
                request[0].set_result(reply[start:end])
            except asyncio.InvalidStateError:
                self._router.orphaned(request, reply[start:end])

    def _time_out(self) -> None:
        if task := self._task:
            self._abort(no_answer(self.node, self._settings.timeout), everything=True)
            task.cancel()

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task is self._task:  # cancelled from outside, as when its loop shuts down
            self._drop(BackendUnavailable("the call was interrupted"), everything=False)

    def _abort(self, error: LimiterError, everything: bool) -> None:
        breaker = self._settings.breaker
        self._drop(error, everything or self.node in self._down)
        if isinstance(error, BackendUnavailable):
            breaker.failed(self.node, str(error))
            self._router.suspect()
        else:
            breaker.recovered(self.node)  # or the open circuit would hide it as an outage

    def _drop(self, error: LimiterError, everything: bool) -> None:
        """Fail what is in flight, which may have run, and perhaps what is waiting too."""
        commands = [command for batch in self._flying for command in batch]
        if everything:
            commands += [*self._again, Command(self._queue)]
            self._again, self._queue = [], []
        fail([request for command in commands for request in command.requests], error)
        self._stop()
        if self._queue or self._again:
            self._start()

    def _stop(self) -> None:
        self._watchdog.stop()
        self._task = None
