"""The link to a plain address, behind which there may be one server or many.

A proxy sends a script to the shard of its first key and checks no other, so keys of different hash
tags share a script only on a connection that is known to reach one whole server (survey.py).
Elsewhere each tag has a script of its own, and a call with several tags is spread as on a cluster.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from math import inf
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ReadOnlyError, ResponseError

from distlimit_async._core.changes import Changes
from distlimit_async.backends.redis import layout, spread
from distlimit_async.backends.redis.counts import RedisCounts
from distlimit_async.backends.redis.script.codec import ADJUST, PEEK, RedisRequest, adjustment
from distlimit_async.backends.redis.survey import Kind, survey
from distlimit_async.backends.redis.topology.link import Link
from distlimit_async.backends.redis.topology.links import Links
from distlimit_async.backends.redis.transport.command import Command, commands_for, fail
from distlimit_async.backends.redis.transport.failures import code_of, says_not_run, translate
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Target
from distlimit_async.backends.redis.transport.wire import log_in
from distlimit_async.errors import BackendUnavailable, LimiterError

# All in seconds.
_SHORTEST_DOUBT, _LONGEST_DOUBT = 1.0, 600.0  # until a survey that settled nothing is made again
_QUIET = 1.0  # with no error from any shard, after which an answer ends their outage


class EndpointLink(Link):
    """Calls are queued as for one server until a connection shows otherwise, and parted then."""

    def __init__(
        self, target: Target, settings: Settings, prefix: str, sharded: bool | None
    ) -> None:
        super().__init__(target, settings)
        (self._pipe,) = self.pipes.values()
        self._prefix = prefix
        self.is_sharded = bool(sharded)
        # To take it for sharded is always safe, so that is never looked into again.
        self._surveys = sharded is None
        self._doubt, self._survey_again_at = _SHORTEST_DOUBT, inf
        self._spreading: set[asyncio.Task[None]] = set()
        self._shards = f"a shard behind {target}"  # for the breaker, which never opens for it
        self._shard_failed_at = -inf
        # An ACL may allow only one limiter's names, so a survey borrows those of the first call.
        self._head = layout.head(prefix, "survey")
        self.submit = self._submit_first

    async def aclose(self) -> None:
        await self._pipe.drain()
        while self._spreading:
            await asyncio.wait(self._spreading)
            await self._pipe.drain()
        await super().aclose()

    async def log_in(self, pool: Pool, on_progress: Callable[[], None]) -> AbstractConnection:
        connection = await log_in(pool)
        if not self._surveys:
            return connection
        on_progress()
        try:
            kind = await survey(connection, self._head, self._pipe.node, on_progress)
        except BaseException:
            pool.discard(connection)
            raise
        on_progress()
        if kind is Kind.HUNG_UP:
            pool.discard(connection)
            connection = await log_in(pool)
        self._adopt(kind)
        return connection

    def split(self, batch: list[RedisRequest]) -> list[Command]:
        if not self.is_sharded:
            return commands_for(batch)
        if self.loop.time() >= self._survey_again_at:
            self._survey_again_at = inf
            self._doubt = min(2 * self._doubt, _LONGEST_DOUBT)
            self.loop.call_soon(self._pipe.renew)
        if self._shards in self.settings.breaker.down:
            batch[0].future.add_done_callback(self._note_answer)
        by_tag: dict[Hashable, list[RedisRequest]] = {}
        for request in batch:
            keys = request.call.keys
            for part in (request,) if keys.count(keys[0]) == len(keys) else self._part(request):
                by_tag.setdefault((part.codec.head, part.call.keys[0]), []).append(part)
        return [command for requests in by_tag.values() for command in commands_for(requests)]

    def absorbs(self, command: Command, reply: ResponseError, pipe: Pipe) -> bool:
        requests = command.requests
        if code_of(reply) == "CROSSSLOT":  # It has been given shards under this connection.
            if len({(each.codec.head, key) for each in requests for key in each.call.keys}) == 1:
                return False
            self._adopt(Kind.SLOTS)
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
        self._shard_failed_at = self.loop.time()
        if self._shards not in (breaker := self.settings.breaker).down:
            breaker.failed(self._shards, str(error))
        breaker.recovered(pipe.node)  # The endpoint itself has answered.
        return True

    def _submit_first(self, request: RedisRequest) -> None:
        self._head, self.submit = request.codec.head, self._pipe.submit
        self.submit(request)

    def _adopt(self, kind: Kind) -> None:
        if kind is not Kind.WHOLE and not self.is_sharded:
            self._pipe.split_again()
        self.is_sharded = kind is not Kind.WHOLE
        self._surveys = kind not in (Kind.PROXY, Kind.SLOTS)
        if self.is_sharded and self._surveys:
            self._survey_again_at = self.loop.time() + self._doubt
        else:
            self._doubt, self._survey_again_at = _SHORTEST_DOUBT, inf

    def _note_answer(self, future: "asyncio.Future[Any]") -> None:
        is_quiet = self.loop.time() >= self._shard_failed_at + _QUIET
        if is_quiet and not future.cancelled() and not future.exception():
            self.settings.breaker.recovered(self._shards)

    def _part(self, request: RedisRequest) -> list[RedisRequest]:
        """Spread a request that was queued whole. Returns the parts that keep its place."""
        parts: list[RedisRequest] = []
        if request.verb != ADJUST:
            if not request.future.done():
                self._start(self._spread_call(request))
            return parts

        def send(changes: Changes) -> "asyncio.Future[Any]":
            parts.append(adjustment(self.loop.create_future(), request.codec, changes))
            return parts[-1].future

        groups: dict[Hashable, list[int]] = {}
        for index, key in enumerate(request.call.keys):
            groups.setdefault(key, []).append(index)
        results = spread.adjust(send, list(groups.values()), request.changes)
        self._start(self._answer(request, lambda: results))
        return parts

    async def _spread_call(self, request: RedisRequest) -> None:
        counts = RedisCounts(request.codec.limits, self._prefix, _Only(self))
        verb = counts.peek if request.verb == PEEK else counts.take
        await self._answer(request, partial(verb, request.call))

    async def _answer(self, request: RedisRequest, ask: Callable[[], Awaitable[Any]]) -> None:
        try:
            result = await ask()
        except LimiterError as error:
            request.fail(error, isinstance(error, BackendUnavailable) and error._may_have_run)
        except BaseException:
            request.future.cancel()
            raise
        else:
            if undoing := request.succeed(result):
                self.post(request.codec, undoing)

    def _start(self, work: Any) -> None:
        self._spreading.add(task := asyncio.Task(work, context=contextvars.Context()))
        task.add_done_callback(self._spreading.discard)


class _Only(Links):
    """Keeps counts to one link, even while that is closing."""

    def __init__(self, link: Link) -> None:
        self._link, self.settings = link, link.settings

    def current(self) -> Link:
        return self._link

    def if_open(self) -> Link:
        return self._link
