"""What Sentinel and Cluster share: the servers have to be looked up, and may change."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from distlimit_async.backends.redis.links.on_loop import LoopLink
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.topology.sources import Question, Source
from distlimit_async.backends.redis.transport.command import fail
from distlimit_async.backends.redis.transport.loop_pipe import LoopPipe
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Address
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

LOOK_UP_GAP = 0.1  # the least time between look-ups


class Directory(LoopLink, ABC):
    """Holds calls until the first look-up. Later ones happen beside the calls, not before them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.submit = self._hold
        self._held: list[RedisRequest] = []
        self._look_up: asyncio.Task[None] | None = None
        self._looked_up_at = -LOOK_UP_GAP
        self._retired: list[LoopPipe] = []  # their calls in flight still get their answers
        self._error: LimiterError | None = None  # of the last look-up
        self._paused = False
        self._sources: dict[Address, Source] = {}
        self._follower: Callable[[Any], None] = lambda view: None

    @abstractmethod
    async def _find_view(self) -> Any:
        """Look the topology up, or raise a `LimiterError`."""

    def lead(self, follower: Callable[[Any], None]) -> None:
        """Give `follower` each view to route by, and None whenever calls are to be held."""
        self._follower = follower
        if self.view is not None and not self._paused:
            follower(self.view)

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
        if self.loop.time() >= self._looked_up_at + LOOK_UP_GAP:
            self._start_look_up()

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
        self._follower(None)

    def _resume(self) -> None:
        self._paused = False
        self._follower(self.view)
        self._release_held()

    def _route(self, request: RedisRequest) -> None:
        if self.settings.breaker.down:
            self.suspect()
        self.router.pipe_for(request).submit(request)

    def _hold(self, request: RedisRequest) -> None:
        if not request.is_probe:
            self.settings.breaker.admit(self.directory)
        self._held.append(request)
        self._start_look_up()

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
                breaker.recovered(self.directory)
            elif not self.pipes:
                breaker.failed(self.directory, str(error))
                for request in self._held[:1]:
                    self.settings.prober.watch(self.directory, request)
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
        self._retired += self._route_by(view)
        if not self._paused:
            self._follower(view)
        breaker = self.settings.breaker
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
