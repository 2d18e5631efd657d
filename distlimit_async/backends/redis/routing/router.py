"""Routes requests to pipes. Here there is one server, and subclasses find theirs."""

from collections.abc import Hashable
from typing import Any, Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.transport.command import Command, commands_for, fail
from distlimit_async.backends.redis.transport.failures import translate
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.pool import Lender
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Address
from distlimit_async.backends.redis.transport.wire import log_in

_RECHECK = 1.0  # seconds between look-ups of a Sentinel service while there are calls


class Carrier(Protocol):
    """What a router needs of its link."""

    settings: Settings

    def time(self) -> float: ...
    def pipe_to(self, address: Address | None) -> Pipe: ...
    def suspect(self) -> None: ...
    def spread(self, request: RedisRequest) -> list[RedisRequest]: ...


class Router:
    # If so, only keys with the same `shard_of` may share a run of the script.
    is_sharded = False
    _pipe: Pipe  # from when it has a view

    def __init__(self, link: Carrier) -> None:
        self._link, self._settings = link, link.settings

    def adopt(self, view: Any) -> set[Pipe]:
        """Route by this view, which here is the server's address. Return the pipes in use."""
        self._pipe = self._link.pipe_to(view)
        return {self._pipe}

    def pipe_for(self, request: RedisRequest) -> Pipe:
        return self._pipe

    def shard_of(self, hash_tag: str) -> Hashable:
        return hash_tag

    def split(self, batch: list[RedisRequest]) -> list[Command]:
        """The runs of the script that a batch needs."""
        return commands_for(batch)

    async def log_in(self, pool: Lender) -> AbstractConnection:
        """A connection for a pipe."""
        return await log_in(pool)

    def redirect(self, command: Command, reply: ResponseError, pipe: Pipe) -> None:
        """A cluster node did not run the command."""
        fail(command.requests, translate(reply, pipe.node))

    def absorbs(self, command: Command, reply: ResponseError, pipe: Pipe) -> bool:
        """Deal with an error reply, if it says nothing against the node as a whole."""
        return False

    def answered_in_an_outage(self) -> None:
        pass


class SentinelRouter(Router):
    """Has the primary looked up now and then, as an announcement may be missed."""

    _checked_at = 0.0

    def adopt(self, view: Any) -> set[Pipe]:
        self._checked_at = self._link.time()
        return super().adopt(view)

    def split(self, batch: list[RedisRequest]) -> list[Command]:
        if (now := self._link.time()) >= self._checked_at + _RECHECK:
            self._checked_at = now
            self._link.suspect()
        return commands_for(batch)
