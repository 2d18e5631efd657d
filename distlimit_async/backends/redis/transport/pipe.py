"""What is sent to one node, and what its replies mean. There is no I/O here.

loop_pipe.py carries this out for an event loop, and blocking_pipe.py for blocking callers.

1. Calls share one connection, so they run in the order that they were made.
2. A call is sent again only when the server says that it did not run it.
3. After any failure the connection is dropped, so no reply can reach the wrong caller. If it was
   the server that refused, the replies that are due are read first: they tell what has run.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from distlimit_async.backends.redis.script.assembly import Script
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.script.replies import Receiver, deliver
from distlimit_async.backends.redis.transport.command import Command, fail
from distlimit_async.backends.redis.transport.failures import (
    REDIRECTS,
    code_of,
    says_not_run,
    translate,
)
from distlimit_async.backends.redis.transport.pool import Lender
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.errors import BackendUnavailable, LimiterError

LARGEST_BATCH = 64  # A larger one saves little, and keeps Redis from its other clients.


class Routing(Protocol):
    """What a pipe needs of its link's router."""

    def split(self, batch: list[RedisRequest]) -> list[Command]: ...
    def redirect(self, command: Command, reply: ResponseError, pipe: "Pipe") -> None: ...
    def absorbs(self, command: Command, reply: ResponseError, pipe: "Pipe") -> bool: ...
    def answered_in_an_outage(self) -> None: ...
    async def log_in(self, pool: Lender) -> AbstractConnection: ...


class Owner(Receiver, Protocol):
    """What a pipe needs of its link."""

    settings: Settings

    @property
    def router(self) -> Routing: ...
    def suspect(self) -> None: ...


class Pipe(ABC):
    def __init__(self, node: str, link: Owner) -> None:
        self.node, self._link, self._router = node, link, link.router
        self._settings, self._down = link.settings, link.settings.breaker.down
        # These are about the connection that is open.
        self._loaded: set[Script] = set()  # the scripts that it has sent
        self._spent = False  # It takes no more commands, and goes once all are answered.
        self._has_failed = False  # The breaker has been told of it.
        # These requests found the last login expired. If they do again, that is no expiry.
        self._first_after_login: list[RedisRequest] = []

    @abstractmethod
    def submit(self, request: RedisRequest) -> None:
        """Put a request in line, or raise if the circuit is open."""

    @abstractmethod
    def resend(self, command: Command, after: float = 0) -> None:
        """Send a command that is known not to have run, once these seconds have passed."""

    def split_again(self) -> None:  # noqa: B027
        """Treat the calls that wait to be sent again as new ones, as the router has changed."""

    def renew(self) -> None:
        """Take a new connection, once the commands on this one are answered."""
        self._spent = True

    @abstractmethod
    def _take_waiting(self) -> list[RedisRequest]:
        """Remove the requests that have yet to be sent, and return them."""

    def _start_connection(self) -> None:
        self._loaded, self._spent, self._has_failed = set(), False, False

    def _pack(self, commands: Iterable[Command]) -> bytes:
        packed = b""
        for command in commands:
            if command.script not in self._loaded:  # or a NOSCRIPT would put calls out of order
                command.load = True
                self._loaded.add(command.script)
            command.probe = self.node in self._down
            packed += command.pack(self._settings.heading)
        return packed

    def _answer(self, command: Command, reply: Any) -> None:
        if type(reply) is not list:
            return self._refused(command, reply)
        deliver(command.requests, reply, self._link, self._out_of_date)
        if self._down and not all(request.is_probe for request in command.requests):
            if command.probe:
                self._settings.breaker.recovered(self.node)
            self._router.answered_in_an_outage()

    def _out_of_date(self, request: RedisRequest, server_time: int) -> None:
        """The call did not run, because a calendar was given the wrong dates."""
        self._settings.clock.correct(server_time)
        if request.was_out_of_date:
            jumps = "the server's clock keeps jumping, so its calendar is unknown"
            return request.fail(BackendUnavailable(jumps))
        request.was_out_of_date = True
        self.resend(Command([request], request.codec.script))

    def _refused(self, command: Command, reply: ResponseError) -> None:
        if (code := code_of(reply)) == "NOSCRIPT" and not command.load:
            command.load = True
            self.resend(command)
        elif code == "NOAUTH" and command.requests[0] not in self._first_after_login:
            if not self._spent:
                self._spent, self._first_after_login = True, command.requests
            self.resend(command)
        elif code in REDIRECTS:
            self._router.redirect(command, reply, self)
        elif not self._router.absorbs(command, reply, self):
            self._spent = True  # A new connection may reach a new primary.
            error = translate(reply, self.node)
            fail(command.requests, error, may_have_run=not says_not_run(reply))
            if not self._has_failed:
                self._has_failed = True
                self._report(error, command.requests, fail_waiting=self.node in self._down)

    def _abort(self, in_flight: Iterable[Command], error: LimiterError, everything: bool) -> None:
        """The connection is gone. Fail what was in flight on it, which may have run.

        Unless `everything` fails, what is waiting may try a new connection.
        """
        requests = [request for command in in_flight for request in command.requests]
        fail(requests, error, may_have_run=True)
        self._report(error, requests, fail_waiting=everything)

    def _report(self, error: LimiterError, failed: list[RedisRequest], fail_waiting: bool) -> None:
        waiting = self._take_waiting() if fail_waiting else []
        fail(waiting, error)
        if isinstance(error, BackendUnavailable):
            self._settings.breaker.failed(self.node, str(error))
            for request in (failed + waiting)[:1]:
                self._settings.prober.watch(self.node, request)
            self._link.suspect()
        else:
            self._settings.breaker.recovered(self.node)  # or the open circuit would hide it
