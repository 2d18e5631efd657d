"""Lets blocking callers make their own round trips to one node, and share them.

1. One caller at a time *leads*: it sends its own request with all that are waiting, and hands out
   the answers. The others sleep. The leader then wakes one that still waits, to lead next.
2. A caller may be interrupted at any step. The round trip is then carried on by the next leader,
   so each step here can be repeated, and a request's `is_sent` keeps it from leaving twice.
"""

from _thread import RLock
from dataclasses import replace

import redis

from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.stepping import run_blocking
from distlimit_async._core.threads import Sleeper, beside_greenlets
from distlimit_async.backends.background import forked_away
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.transport.blocking_pool import BlockingPool
from distlimit_async.backends.redis.transport.blocking_request import (
    TO_HAND_OVER,
    BlockingRequest,
    Caller,
)
from distlimit_async.backends.redis.transport.blocking_wire import BlockingWire, Exchange, Silence
from distlimit_async.backends.redis.transport.command import Command, fail
from distlimit_async.backends.redis.transport.failures import no_answer, translate
from distlimit_async.backends.redis.transport.pipe import LARGEST_BATCH, Owner, Pipe
from distlimit_async.errors import BackendUnavailable, LimiterError

_LOOK_AGAIN = 0.1  # seconds, in case an interrupt has kept the leader from waking anybody


class BlockingPipe(Pipe):
    def __init__(self, node: str, pool: BlockingPool, link: Owner) -> None:
        super().__init__(node, link)
        self._pool = pool
        self._waiting: dict[BlockingRequest, None] = {}  # Any thread adds to it.
        self._election = RLock()
        self._leader: Caller | None = None
        # Only the leader touches these.
        self._wire: BlockingWire | None = None
        self._exchange: Exchange | None = None
        self._is_inherited = self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._exchange)

    def submit(self, request: BlockingRequest) -> None:  # type: ignore[override]
        """Put a request in line. Somebody has to `serve` it."""
        if self._down:
            self._settings.breaker.admit(self.node)
        request.pipe = self
        self._waiting[request] = None

    def resend(self, command: Command, after: float = 0) -> None:
        if command.load:
            self._loaded.discard(command.script)
        for request in _requests_of(command):
            request.redirected = (
                replace(command, requests=[request]) if command.give_up_at else None
            )
            request.pipe, request.pause, request.is_sent = self, after, False
            if request.sleeper:
                request.sleeper.wake()
            if not after:
                self._waiting[request] = None

    def serve(self, request: BlockingRequest, caller: Caller, only_send: bool = False) -> None:
        """Lead for one round trip; or sleep until there may be news, if another caller leads."""
        if not request.is_sent:
            self._waiting[request] = None
        if (leader := self._elect(caller)) is caller:
            if request.outcome is None:
                self._lead(only_send)
            if self._is_closed and self.is_idle:
                self.disconnect()
            self.step_down(caller)
        elif leader.runner == caller.runner:
            # The leader itself is calling, from an observer, a finalizer or a signal handler.
            request.succeed(TO_HAND_OVER)
        elif not only_send:
            sleeper = request.sleeper = Sleeper()
            if request.outcome is None and request.pipe is self and self._leader:
                sleeper.sleep(_LOOK_AGAIN)

    def step_down(self, caller: Caller) -> None:
        with self._election:
            if self._leader is caller:
                self._leader = None
        if self._waiting or self._exchange:
            for request in (*self._in_flight(), *self._waiting):
                if request.sleeper and request.outcome is None and not request.is_abandoned:
                    return request.sleeper.wake()

    def close(self) -> None:
        """Finish the calls that have been made, and disconnect."""
        caller, self._is_closed = Caller(), True
        try:
            self._finish_as_leader(caller)
        finally:
            self.step_down(caller)

    def _finish_as_leader(self, caller: Caller) -> None:
        while (leader := self._elect(caller)) is not caller:
            if leader.runner == caller.runner:
                return  # This has interrupted the leader, which disconnects when it is done.
            Sleeper().sleep(_LOOK_AGAIN / 100)
        while not self.is_idle:
            self._lead()
        self.disconnect()

    def disconnect(self) -> None:
        wire, self._wire = self._wire, None
        if wire:
            wire.close()

    def disown(self) -> None:
        """In a forked child, leave the calls that are under way to the parent."""
        self._is_inherited, self._election = True, RLock()
        fail([*self._in_flight(), *self._waiting], forked_away(), may_have_run=True)
        if self._leader is None:  # Otherwise a greenlet may be waiting on the socket.
            self.disconnect()

    def _elect(self, caller: Caller) -> Caller:
        """Return the leader, who is this caller unless there is one already."""
        with self._election:
            if self._leader is None or self._leader.is_abandoned:
                self._leader = caller
            return self._leader

    def _lead(self, only_send: bool = False) -> None:
        if (exchange := self._exchange) is None and (exchange := self._begin()) is None:
            return
        if exchange.replies is None:
            if not exchange.is_begun:
                for command in exchange.commands:
                    for request in _requests_of(command):
                        request.is_sent = True
                        self._waiting.pop(request, None)
            try:
                if (wire := self._wire) is None:
                    raise ConnectionResetError("the connection was closed")
                if not exchange.is_begun:
                    wire.write(exchange)
                if only_send:
                    return
                exchange.replies = wire.read(exchange)
            except (Silence, OSError, redis.RedisError, BackendUnavailable) as error:
                raise_if_interrupt(error)
                return self._lose(exchange, error)
        while exchange.answered < len(exchange.commands):
            command, reply = (
                exchange.commands[exchange.answered],
                exchange.replies[exchange.answered],
            )
            if type(reply) is list or not exchange.is_answering:
                exchange.is_answering = True
                self._answer(command, reply)
            else:  # To act on a refusal twice could send its calls twice.
                self._spent = True
                fail(command.requests, translate(reply, self.node), may_have_run=True)
            exchange.answered, exchange.is_answering = exchange.answered + 1, False
        self._spent |= exchange.is_cut_short
        self._exchange = None

    def _begin(self) -> Exchange | None:
        """Make the next exchange from the requests that wait, on a connection that is open."""
        if self._spent or (self._wire and self._wire.is_stale()):
            self.disconnect()
        if self._wire is None and self._take_waiting():
            self._connect()
        commands: list[Command] = []
        batch: list[RedisRequest] = []
        for request in [*self._waiting][:LARGEST_BATCH]:
            if request.is_sent or request.pipe is not self or not request.is_wanted():
                self._waiting.pop(request, None)
            elif self._wire is None:
                continue  # It has come since the others failed.
            elif request.redirected:
                commands.append(request.redirected)
            elif request.is_posted:  # It may make room for the others.
                batch.insert(0, request)
            else:
                batch.append(request)
        if batch:
            commands += self._router.split(batch)
        if commands:
            self._exchange = Exchange(commands, self._pack(commands))
        return self._exchange

    def _connect(self) -> None:
        """If this fails, so does every request that waits."""
        try:
            connection = beside_greenlets(self._log_in)
            wire = BlockingWire(self._pool.take_socket(connection), self._settings.timeout)
        except Exception as error:
            raise_if_interrupt(error)
            self._abort([], self._translated(error), everything=True)
        else:
            self._start_connection()
            self._wire = wire

    def _log_in(self) -> object:
        return run_blocking(self._router.log_in(self._pool, lambda: None))

    def _lose(self, exchange: Exchange, error: Exception) -> None:
        self.disconnect()
        if self._is_inherited or (exchange.is_cut_short and not isinstance(error, Silence)):
            fail(self._in_flight(), self._translated(error), may_have_run=True)  # Redis is well.
        else:
            everything = isinstance(error, Silence) or self.node in self._down
            self._abort(exchange.commands, self._translated(error), everything)
        self._exchange = None

    def _translated(self, error: Exception) -> LimiterError:
        if isinstance(error, Silence | redis.TimeoutError):
            return no_answer(self.node, self._settings.timeout)
        return translate(error, self.node)

    def _in_flight(self) -> list[BlockingRequest]:
        exchange = self._exchange
        commands = exchange.commands[exchange.answered :] if exchange else []
        return [each for command in commands for each in _requests_of(command)]

    def _take_waiting(self) -> list[RedisRequest]:
        """They stay in line until they have their error, in case of an interrupt."""
        return [
            each
            for each in [*self._waiting]
            if each.pipe is self and not each.is_sent and each.is_wanted()
        ]


def _requests_of(command: Command) -> list[BlockingRequest]:
    return command.requests  # type: ignore[return-value]
