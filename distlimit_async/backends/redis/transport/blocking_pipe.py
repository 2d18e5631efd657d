"""The blocking callers' round trips to one node, which they share as line.py describes."""

from _thread import RLock
from dataclasses import replace

import redis

from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.stepping import run_blocking
from distlimit_async._core.threads import beside_greenlets
from distlimit_async.backends.background import forked_away
from distlimit_async.backends.line import BlockingRequest, Line
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.transport.blocking_pool import BlockingPool
from distlimit_async.backends.redis.transport.blocking_wire import BlockingWire, Exchange, Silence
from distlimit_async.backends.redis.transport.command import Command, fail
from distlimit_async.backends.redis.transport.failures import no_answer, translate
from distlimit_async.backends.redis.transport.pipe import LARGEST_BATCH, Owner, Pipe
from distlimit_async.errors import BackendUnavailable, LimiterError


class PipedRequest(RedisRequest, BlockingRequest):
    redirected: Command | None = None  # how it is to be sent again
    pause = 0.0  # and after how many seconds


class BlockingPipe(Line, Pipe):
    _waiting: dict[PipedRequest, None]  # type: ignore[assignment]
    _exchange: Exchange | None

    def __init__(self, node: str, pool: BlockingPool, link: Owner) -> None:
        Line.__init__(self)
        Pipe.__init__(self, node, link)
        self._pool = pool
        self._wire: BlockingWire | None = None
        self._is_inherited = False

    def submit(self, request: PipedRequest) -> None:  # type: ignore[override]
        """Put a request in line. Somebody has to `serve` it."""
        if self._down:
            self._settings.breaker.admit(self.node)
        request.line = self
        self._waiting[request] = None

    def resend(self, command: Command, after: float = 0) -> None:
        if command.load:
            self._loaded.discard(command.script)
        for request in _requests_of(command):
            request.redirected = (
                replace(command, requests=[request]) if command.give_up_at else None
            )
            request.line, request.pause, request.is_sent = self, after, False
            if request.sleeper:
                request.sleeper.wake()
            if not after:
                self._waiting[request] = None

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
            if request.is_sent or request.line is not self or not request.is_wanted():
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
        return run_blocking(self._router.log_in(self._pool))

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

    def _in_flight(self) -> list[PipedRequest]:
        exchange = self._exchange
        commands = exchange.commands[exchange.answered :] if exchange else []
        return [each for command in commands for each in _requests_of(command)]

    def _take_waiting(self) -> list[RedisRequest]:
        """They stay in line until they have their error, in case of an interrupt."""
        return [
            each
            for each in [*self._waiting]
            if each.line is self and not each.is_sent and each.is_wanted()
        ]


def _requests_of(command: Command) -> list[PipedRequest]:
    return command.requests  # type: ignore[return-value]
