"""Routes calls to a plain address, behind which there may be one server or many.

A proxy sends a script to the shard of its first key and checks no other, so keys of different hash
tags share a script only on a connection that is known to reach one whole server (survey.py).
Elsewhere each tag has a script of its own, and a call with several tags is spread as on a cluster.
"""

from collections.abc import Hashable
from math import inf

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ReadOnlyError, ResponseError

from distlimit_async.backends.redis import layout
from distlimit_async.backends.redis.routing.router import Carrier, Router
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.survey import Kind, survey
from distlimit_async.backends.redis.transport.command import Command, commands_for, fail
from distlimit_async.backends.redis.transport.failures import code_of, says_not_run, translate
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.pool import Lender
from distlimit_async.backends.redis.transport.wire import log_in
from distlimit_async.errors import BackendUnavailable

# All in seconds.
_SHORTEST_DOUBT, _LONGEST_DOUBT = 1.0, 600.0  # until a survey that settled nothing is made again
_QUIET = 1.0  # with no error from any shard, after which an answer ends their outage


class EndpointRouter(Router):
    """Calls are queued as for one server until a connection shows otherwise, and parted then."""

    def __init__(self, link: Carrier) -> None:
        super().__init__(link)
        self.is_sharded = bool(self._settings.sharded)
        # To take it for sharded is always safe, so that is never looked into again.
        self._surveys = self._settings.sharded is None
        self._doubt, self._survey_again_at = _SHORTEST_DOUBT, inf
        # This is for the breaker, which never opens for it.
        self._shards = f"a shard behind {self._settings.target}"
        self._shard_failed_at = -inf
        self._head = layout.head(self._settings.prefix, "survey")

    def pipe_for(self, request: RedisRequest) -> Pipe:
        # An ACL may allow only one limiter's names, so a survey borrows those of a call.
        self._head = request.codec.head
        return self._pipe

    async def log_in(self, pool: Lender) -> AbstractConnection:
        connection = await log_in(pool)
        if not self._surveys:
            return connection
        try:
            kind = await survey(connection, self._head, self._pipe.node)
        except BaseException:
            pool.discard(connection)
            raise
        if kind is Kind.HUNG_UP:
            pool.discard(connection)
            connection = await log_in(pool)
        self._learn(kind)
        return connection

    def split(self, batch: list[RedisRequest]) -> list[Command]:
        if not self.is_sharded:
            return commands_for(batch)
        if self._link.time() >= self._survey_again_at:
            self._survey_again_at = inf
            self._doubt = min(2 * self._doubt, _LONGEST_DOUBT)
            self._pipe.renew()
        by_tag: dict[Hashable, list[RedisRequest]] = {}
        for request in batch:
            keys = request.keys
            is_whole = keys.count(keys[0]) == len(keys)
            for part in (request,) if is_whole else self._link.spread(request):
                by_tag.setdefault((part.codec.head, part.call.keys[0]), []).append(part)
        return [command for requests in by_tag.values() for command in commands_for(requests)]

    def absorbs(self, command: Command, reply: ResponseError, pipe: Pipe) -> bool:
        requests = command.requests
        if code_of(reply) == "CROSSSLOT":  # It has been given shards under this connection.
            if len({(each.codec.head, key) for each in requests for key in each.keys}) == 1:
                return False
            self._learn(Kind.SLOTS)
            for each in self.split(requests):
                pipe.resend(each)
            return True

        # One shard's trouble must not stop the limiting of the keys on the others. A replica is
        # another matter, as a new connection may reach the primary.
        if self._surveys or not self.is_sharded:
            return False
        is_replica = isinstance(reply, ReadOnlyError) or "READONLY" in str(reply)
        if is_replica or not isinstance(error := translate(reply, pipe.node), BackendUnavailable):
            return False
        fail(requests, error, may_have_run=not says_not_run(reply))
        self._shard_failed_at = self._link.time()
        if self._shards not in (breaker := self._settings.breaker).down:
            breaker.failed(self._shards, str(error))
        breaker.recovered(pipe.node)  # The endpoint itself has answered.
        return True

    def answered_in_an_outage(self) -> None:
        if self._link.time() >= self._shard_failed_at + _QUIET:
            self._settings.breaker.recovered(self._shards)

    def _learn(self, kind: Kind) -> None:
        if kind is not Kind.WHOLE and not self.is_sharded:
            self._pipe.split_again()
        self.is_sharded = kind is not Kind.WHOLE
        self._surveys = kind not in (Kind.PROXY, Kind.SLOTS)
        if self.is_sharded and self._surveys:
            self._survey_again_at = self._link.time() + self._doubt
        else:
            self._doubt, self._survey_again_at = _SHORTEST_DOUBT, inf
