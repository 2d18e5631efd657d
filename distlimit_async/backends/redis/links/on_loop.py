"""A backend's connections on one event loop."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distlimit_async._core.changes import Changes
from distlimit_async.backends.redis import spread
from distlimit_async.backends.redis.counts import RedisCounts
from distlimit_async.backends.redis.links.link import Link
from distlimit_async.backends.redis.script.codec import ADJUST, PEEK, Codec, RedisRequest
from distlimit_async.backends.redis.script.replies import read_wake_up
from distlimit_async.backends.redis.transport.loop_pipe import LoopPipe
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Address
from distlimit_async.backends.request import keys_of
from distlimit_async.calls import UNCHECKED, Call
from distlimit_async.errors import BackendUnavailable, LimiterError


class LoopLink(Link[LoopPipe]):
    """This one is for a plain address. Those in topology/ look their servers up."""

    suspends = True

    def __init__(self, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self._template = Pool(settings.target.options)  # whose SSL context the others share
        super().__init__(settings)
        self.submit: Callable[[RedisRequest], None] = self._submit_first
        self._listens = False
        self._spreading: set[asyncio.Task[None]] = set()

    def send(
        self, codec: Codec, verb: int, call: Call, changes: Changes = ()
    ) -> asyncio.Future[Any]:
        request = RedisRequest(codec, verb, call, changes)
        request.future = asyncio.Future(loop=self.loop)
        self.submit(request)
        return request.future

    def send_all(self, sends: Iterable[Callable[[], Awaitable[Any]]]) -> Awaitable[list[Any]]:
        pending: list[Awaitable[Any]] = []
        for send in sends:
            try:
                pending.append(send())
            except BackendUnavailable as outage:
                pending.append(failed := self.loop.create_future())
                failed.set_exception(outage)
        return asyncio.gather(*pending, return_exceptions=True)

    def post(self, codec: Codec, changes: Changes) -> None:
        with suppress(BackendUnavailable):
            self.send(codec, ADJUST, keys_of(changes), changes).cancel()

    def probe(self, failed: RedisRequest) -> asyncio.Future[Any]:
        """Peek where that request would go, even if the circuit is open."""
        width = len(failed.codec.limits)
        probe = RedisRequest(failed.codec, PEEK, Call(failed.call.keys[:1] * width, (0,) * width))
        probe.future, probe.is_probe = self.loop.create_future(), True
        self.submit(probe)
        return probe.future

    def spread(self, request: RedisRequest) -> list[RedisRequest]:
        parts: list[RedisRequest] = []
        counts, basis = RedisCounts(request.codec.limits, self), request.call.basis
        if request.verb == ADJUST and basis is not UNCHECKED:
            self._start(self._answer(request, lambda: counts.adjust(request.changes, basis)))
            return parts
        if request.verb != ADJUST:
            if not request.future.done():
                verb = counts.peek if request.verb == PEEK else counts.take
                self._start(self._answer(request, partial(verb, request.call)))
            return parts

        def send(changes: Changes) -> asyncio.Future[Any]:
            parts.append(part := RedisRequest(request.codec, ADJUST, keys_of(changes), changes))
            part.future = self.loop.create_future()
            return part.future

        groups: dict[Hashable, list[int]] = {}
        for index, key in enumerate(request.call.keys):
            groups.setdefault(key, []).append(index)
        results = spread.adjust(send, list(groups.values()), request.changes, self.send_all)
        self._start(self._answer(request, lambda: results))
        return parts

    def wake(self, claims: Sequence[int]) -> None:
        # Later, so that waiters act on their answers before others ask.
        self.loop.call_soon(self.settings.claimants.wake, claims)

    def time(self) -> float:
        return self.loop.time()

    def listen(self) -> None:
        """Hear the wake-ups that others publish. In a cluster, any one node has them all."""
        self._listens = True
        if not self.pipes:
            self.suspect()
        elif not any(pipe.subscriber for pipe in self.pipes.values()):
            down = self.settings.breaker.down
            pipe = min(self.pipes.values(), key=lambda pipe: pipe.node in down)
            pipe.subscribe(self.settings.channel, self._heard, self.settings.claimants.wake_all)

    async def primaries(self) -> dict[str, Pool]:
        """A pool for each server that holds keys, by its address."""
        return {name: pipe.pool for name, pipe in self.pipes.items()}

    async def aclose(self) -> None:
        # A call may go from one pipe to another, or be spread, as it is finished.
        while self._spreading or not all(pipe.is_idle for pipe in self.pipes.values()):
            await asyncio.gather(*(pipe.drain() for pipe in self.pipes.values()))
            if self._spreading:
                await asyncio.wait(self._spreading)
        await asyncio.gather(*(pipe.aclose() for pipe in self.pipes.values()))

    def _new_pipe(self, node: str, address: Address | None) -> LoopPipe:
        return LoopPipe(node, self._pool(address), self)

    def _pool(self, address: Address | None) -> Pool:
        return Pool(self.target.options, address, like=self._template)

    def _submit_first(self, request: RedisRequest) -> None:
        """The router chooses once, as there is only one pipe."""
        self.submit = self.pipes[self.router.pipe_for(request).node].submit
        self.submit(request)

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

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._spreading.add(task := asyncio.Task(work, context=contextvars.Context()))
        task.add_done_callback(self._spreading.discard)

    def _heard(self, channel: bytes, message: bytes) -> None:
        sender, claims = read_wake_up(message)
        if sender != self.settings.sender:
            self.settings.claimants.wake(claims)
