"""What Sentinel and Cluster share: the servers have to be looked up, and may change."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.topology.link import Link
from distlimit_async.backends.redis.topology.sources import Question, Source
from distlimit_async.backends.redis.transport.command import fail
from distlimit_async.backends.redis.transport.pipe import Pipe
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.target import Address, node_name
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

_LOOK_UP_GAP = 0.1  # the least time between look-ups


class Directory(Link, ABC):
    """Holds calls until the first look-up. Later ones happen beside the calls, not before them."""

    def _connect(self) -> None:
        self.submit = self._hold
        self._held: list[RedisRequest] = []
        self._look_up: asyncio.Task[None] | None = None
        self._looked_up_at = -_LOOK_UP_GAP
        self._retired: list[Pipe] = []  # their calls in flight still get their answers
        self._error: LimiterError | None = None  # of the last look-up
        self._paused = False
        self._sources: dict[Address, Source] = {}
        self._template = Pool(self.target.options)  # whose SSL context the others share

    @abstractmethod
    async def _find_view(self) -> Any:
        """Look the topology up, or raise a `LimiterError`."""

    @abstractmethod
    def _adopt(self, view: Any) -> set[Pipe]:
        """Route by this view. Return the pipes in use."""

    @abstractmethod
    def _pipe_for(self, request: RedisRequest) -> Pipe:
        """Where a request goes, once there is a view."""

    def is_down(self, request: RedisRequest) -> bool:
        node = self._pipe_for(request).node if self.pipes else self._name
        return self.settings.breaker.is_open(node)

    async def primaries(self) -> dict[str, Pool]:
        if not self.pipes:
            await asyncio.shield(self._start_look_up())
            if self._error:
                raise self._error
        return await super().primaries()

    async def aclose(self) -> None:
        if self._look_up and self._held:
            await asyncio.wait([self._look_up])
        await super().aclose()
        self._looked_up_at = float("inf")
        if self._look_up:
            self._look_up.cancel()
            await asyncio.wait([self._look_up])
        await asyncio.gather(*(pipe.aclose() for pipe in (*self._retired, *self.pipes.values())))
        await asyncio.gather(*(source.aclose() for source in self._sources.values()))

    def suspect(self) -> None:
        if self.loop.time() >= self._looked_up_at + _LOOK_UP_GAP:
            self._start_look_up()

    def _address(self, host: str, port: int) -> Address:
        """Where to reach a server that the directory names so."""
        return self.target.remap((host, port)) if self.target.remap else (host, port)

    def _pool(self, address: Address) -> Pool:
        return Pool(self.target.options, address, like=self._template)

    def _pipe(self, address: Address) -> Pipe:
        if (name := node_name(address)) not in self.pipes:
            self.pipes[name] = Pipe(name, self._pool(address), self.settings, self)
        return self.pipes[name]

    async def _keep_sources(
        self, addresses: Collection[Address], question: Question[Any]
    ) -> list[Source]:
        """A source for each of these servers. Those for any others are closed."""
        for address in self._sources.keys() - addresses:
            await self._sources[address].aclose()
            del self._sources[address]
        for address in addresses - self._sources.keys():
            self._sources[address] = Source(address, self._pool(address), question)
        return list(self._sources.values())

    def _pause(self) -> None:
        """Hold new calls until `_resume`."""
        self._paused, self.submit = True, self._held.append

    def _resume(self) -> None:
        self._paused = False
        self._release_held()

    def _route(self, request: RedisRequest) -> None:
        if self.settings.breaker.down:
            self.suspect()
        self._pipe_for(request).submit(request)

    def _hold(self, request: RedisRequest) -> None:
        self.settings.breaker.admit(self._name)
        self._held.append(request)
        self._start_look_up()

    @property
    def _name(self) -> str:
        """For the breaker, which must not confuse the directory with a node of the same address."""
        return f"the directory at {self.target}"

    def _start_look_up(self) -> "asyncio.Task[None]":
        if self._look_up is None or self._look_up.done():
            self._look_up = asyncio.Task(self._refresh())
        return self._look_up

    async def _refresh(self) -> None:
        breaker = self.settings.breaker
        try:
            view = await self._find_view()
        except LimiterError as error:
            self._error = error
            if isinstance(error, BackendMisconfigured):
                breaker.recovered(self._name)
            elif not self.pipes:
                breaker.failed(self._name, str(error))
        else:
            self._error = None
            self._use(view)
        finally:
            self._looked_up_at = self.loop.time()
            self._release_held()
        for pipe in [pipe for pipe in self._retired if pipe.is_idle]:
            await pipe.aclose()
            self._retired.remove(pipe)

    def _use(self, view: Any) -> None:
        in_use, breaker = self._adopt(view), self.settings.breaker
        self._retired += [pipe for pipe in self.pipes.values() if pipe not in in_use]
        self.pipes = {pipe.node: pipe for pipe in in_use}
        for node in breaker.down.keys() - self.pipes.keys():
            breaker.recovered(node)
        if self._listens:
            self.listen()

    def _release_held(self) -> None:
        if self._paused:
            return
        if self.pipes:
            self.submit = self._route
        held, self._held = self._held, []
        for request in held:
            try:
                if not self.pipes:
                    raise self._error or BackendUnavailable("the call was interrupted")
                self._route(request)
            except LimiterError as error:
                fail([request], error.with_traceback(None))
