"""A backend's connections on one event loop, to a single server."""

import asyncio
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from distlimit_async._core.changes import Changes
from distlimit_async.backends.redis.script.codec import (
    Codec,
    Heading,
    RedisRequest,
    adjustment,
)
from distlimit_async.backends.redis.script.replies import read_wake_up
from distlimit_async.backends.redis.transport.command import Command, commands_for, fail
from distlimit_async.backends.redis.transport.failures import translate
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Target
from distlimit_async.backends.redis.transport.wire import log_in
from distlimit_async.errors import BackendUnavailable


class Link:
    """Routes requests to pipes. Here there is one; subclasses find theirs."""

    submit: Callable[[RedisRequest], None]
    # If so, only keys with the same `shard_of` may share a run of the script.
    is_sharded = False

    def __init__(self, target: Target, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self.target, self.settings = target, settings
        self.pipes: dict[str, Pipe] = {}
        random_bits = random.Random().getrandbits  # which leaves the user's seed alone
        self._sender, clock = b"%x" % random_bits(48), settings.clock
        sender = f"{settings.channel} {self._sender.decode()}"
        self.heading = Heading(random_bits, clock.is_servers, clock.estimate, sender)
        self._listens = False
        self._connect()

    def _connect(self) -> None:
        name = str(self.target)
        pipe = self.pipes[name] = Pipe(name, Pool(self.target.options), self.settings, self)
        self.submit = pipe.submit

    async def primaries(self) -> dict[str, Pool]:
        """A pool for each server that holds keys, by its address."""
        return {name: pipe.pool for name, pipe in self.pipes.items()}

    async def aclose(self) -> None:
        await asyncio.gather(*(pipe.aclose() for pipe in self.pipes.values()))

    async def log_in(self, pool: Pool, on_progress: Callable[[], None]) -> AbstractConnection:
        """A connection for a pipe. `on_progress` gives the next step a new deadline."""
        return await log_in(pool)

    def shard_of(self, hash_tag: str) -> Hashable:
        return hash_tag

    def is_down(self, request: RedisRequest) -> bool:
        """Whether the breaker is open for the node that this request would go to."""
        return any(map(self.settings.breaker.is_open, self.pipes))

    def post(self, codec: Codec, changes: Changes) -> None:
        """Submit changes in one shard, whose result nobody waits for, even if this is closing."""
        future = self.loop.create_future()
        future.cancel()
        with suppress(BackendUnavailable):
            self.submit(adjustment(future, codec, changes))

    def listen(self) -> None:
        """Hear the wake-ups that others publish. In a cluster, any one node has them all."""
        self._listens = True
        if self.pipes and not any(pipe.subscriber for pipe in self.pipes.values()):
            pipe = min(
                self.pipes.values(), key=lambda pipe: pipe.node in self.settings.breaker.down
            )
            pipe.subscribe(self.settings.channel, self._heard, self._wake_all)

    def split(self, batch: list[RedisRequest]) -> list[Command]:
        """The runs of the script that a batch needs."""
        if not self.is_sharded:
            return commands_for(batch)
        by_shard: dict[int, list[RedisRequest]] = {}
        for request in batch:
            by_shard.setdefault(request.shard, []).append(request)
        return [command for requests in by_shard.values() for command in commands_for(requests)]

    def out_of_date(self, request: RedisRequest, server_time: int) -> None:
        """The call did not run, because a calendar was given the wrong dates."""
        self.settings.clock.correct(server_time)
        try:
            if request.was_out_of_date:
                raise BackendUnavailable(
                    "the server's clock keeps jumping, so its calendar is unknown"
                )
            request.was_out_of_date = True
            self.submit(request)
        except BackendUnavailable as outage:
            fail([request], outage)

    def wake(self, claims: Sequence[int]) -> None:
        # Later, so that a waiter whose claim came in this very reply is watching it by then.
        self.loop.call_soon(self._wake_now, claims)

    def redirect(self, command: Command, reply: ResponseError, pipe: Pipe) -> None:
        """A cluster node did not run the command."""
        fail(command.requests, translate(reply, pipe.node))

    def absorbs(self, command: Command, reply: ResponseError, pipe: Pipe) -> bool:
        """Deal with an error reply, if it says nothing against the node as a whole."""
        return False

    def suspect(self) -> None:
        """A node has failed, so the topology may have changed."""

    def _heard(self, channel: bytes, message: bytes) -> None:
        sender, claims = read_wake_up(message)
        if sender != self._sender:
            self._wake_now(claims)

    def _wake_all(self) -> None:
        """Wake-ups may have been missed."""
        self._wake_now(list(self.settings.claimants))

    def _wake_now(self, claims: Iterable[int]) -> None:
        for claim in claims:
            if wake := self.settings.claimants.get(claim):
                wake()
