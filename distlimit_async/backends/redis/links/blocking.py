"""A backend's connections for blocking callers, who do their own I/O.

The background loop is called on only for what no caller can wait for: to finish a request that
nobody awaits, to hear wake-ups, and to look the servers up beside the calls.
"""

from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, cast

from redis.exceptions import RedisError

from distlimit_async._core.changes import Changes, undoing
from distlimit_async._core.clock import monotonic
from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._core.stepping import run_blocking
from distlimit_async._core.threads import Sleeper, beside_greenlets, lock_for_io, runner_id
from distlimit_async.backends.background import Job, background, in_thread
from distlimit_async.backends.line import TO_HAND_OVER, Caller, Detour, Finisher
from distlimit_async.backends.per_loop import PerLoop
from distlimit_async.backends.redis.counts import RedisCounts
from distlimit_async.backends.redis.links.link import Link
from distlimit_async.backends.redis.links.on_loop import LoopLink
from distlimit_async.backends.redis.routing.cluster import read_slots
from distlimit_async.backends.redis.script.codec import (
    ADJUST,
    CHOOSE,
    PEEK,
    TAKE,
    Codec,
    RedisRequest,
)
from distlimit_async.backends.redis.topology.directory import LOOK_UP_GAP, Directory
from distlimit_async.backends.redis.topology.sources import query
from distlimit_async.backends.redis.transport.blocking_pipe import BlockingPipe, PipedRequest
from distlimit_async.backends.redis.transport.blocking_pool import BlockingPool
from distlimit_async.backends.redis.transport.settings import Settings
from distlimit_async.backends.redis.transport.target import Address
from distlimit_async.backends.request import keys_of
from distlimit_async.calls import Answer, Call
from distlimit_async.errors import BackendUnavailable, LimiterError

_INTERRUPTED = BackendUnavailable("the call was interrupted")
_TO_SPREAD = Detour()  # over several shards


class _Request(PipedRequest):
    """To await it blocks until it has its outcome. It is not submitted before that."""

    def __init__(
        self, link: "BlockingLink", codec: Codec, verb: int, call: Call, changes: Changes
    ) -> None:
        self.link, self.runner = link, runner_id()
        self.codec, self.verb, self.call, self.changes = codec, verb, call, changes

    def __await__(self) -> Generator[None, None, Any]:
        try:
            if self.line is None and self.outcome is None:
                self.link.submit(self)
            outcome = self.finish(self)
            if not isinstance(outcome, Exception):
                if isinstance(outcome, Answer) and outcome.turn and outcome.turn.claim:
                    self.link.listen()
                return outcome
        except BaseException:
            self.is_abandoned = True  # This comes first, as no interrupt can come before it.
            self.abandon(self.link.finisher)
            raise
        raise outcome
        yield

    def finish(self, caller: Caller) -> object:
        while self.outcome is None and (self.is_sent or self.is_wanted()):
            assert self.line is not None
            if self.pause:
                Sleeper().sleep(self.pause)
                self.pause = 0
            self.line.serve(self, caller)
        if self.outcome is _TO_SPREAD or self.outcome is TO_HAND_OVER:
            way = self._spread if self.outcome is _TO_SPREAD else self._hand_over
            self.outcome = _INTERRUPTED
            try:
                self.outcome = way()
            except LimiterError as error:
                self.outcome = error
        return self.outcome

    def take_back(self) -> None:
        if isinstance(self.outcome, Answer) and (changes := undoing(self.call, self.outcome)):
            undo = _Request(self.link, self.codec, ADJUST, keys_of(changes), changes)
            self.link.dispatch(vars(self).setdefault("_undo", undo))

    def _spread(self) -> object:
        counts = RedisCounts(self.codec.limits, self.link)
        if self.verb == ADJUST:
            return run_blocking(counts.adjust(self.changes, self.call.basis))
        return run_blocking(counts.peek(self.call) if self.verb == PEEK else counts.take(self.call))

    def _hand_over(self) -> object:
        def send() -> Awaitable[object]:
            link = self.link.on_background_loop()
            verb = TAKE if self.verb == CHOOSE else self.verb  # `undo` knows only the first choice.
            return link.send(self.codec, verb, self.call, self.changes)

        def undo(result: object) -> None:
            if isinstance(result, Answer) and (changes := undoing(self.call, result)):
                self.link.on_background_loop().post(self.codec, changes)

        return background.run(Job(send), if_interrupted=undo)


class BlockingLink(Link[BlockingPipe]):
    suspends = False

    def __init__(self, settings: Settings, on_loops: PerLoop[LoopLink]) -> None:
        super().__init__(settings)
        self._on_loops = on_loops
        self.is_used = False
        self._is_routed = not self.target.seeds  # False too while the calls are to be held
        self._has_asked_a_seed = not self.target.seeds or bool(self.target.service)
        self._asking = lock_for_io()
        self._suspected_at = -LOOK_UP_GAP
        self.finisher = Finisher()

    def send(self, codec: Codec, verb: int, call: Call, changes: Changes = ()) -> _Request:
        return _Request(self, codec, verb, call, changes)

    async def send_all(self, sends: Iterable[Callable[[], Awaitable[Any]]]) -> list[Any]:
        requests, results = [cast(_Request, send()) for send in sends], []
        try:
            for request in requests:
                self.submit(request)
            for line, request in ((each.line, each) for each in requests if each.line):
                line.serve(request, request, only_send=True)
            for request in requests:
                results.append(request.finish(request))
        except BaseException:
            for request in requests:
                request.abandon(self.finisher)
            raise
        return results

    def submit(self, request: _Request) -> None:
        self.is_used = True
        if not self._is_routed:
            self._ask_a_seed()
        if not self._is_routed:  # The background loop's link holds it until it knows the way.
            request.outcome = TO_HAND_OVER
            return
        try:
            if self.settings.breaker.down:
                self.suspect()
            self.router.pipe_for(request).submit(request)
        except BackendUnavailable as outage:
            request.outcome = outage

    def post(self, codec: Codec, changes: Changes) -> None:
        self.dispatch(_Request(self, codec, ADJUST, keys_of(changes), changes))

    def dispatch(self, request: _Request) -> None:
        """It leaves with the next call, or before if the background gets to it first."""
        request.is_posted = True
        if request.line is None and request.outcome is None:
            self.submit(request)
        self.finisher.finish_later(request)

    def spread(self, request: RedisRequest) -> list[RedisRequest]:
        request.succeed(_TO_SPREAD)
        return []

    def wake(self, claims: Sequence[int]) -> None:
        self.settings.claimants.wake(claims)

    def time(self) -> float:
        return monotonic()

    def listen(self) -> None:
        background.call(lambda: self.on_background_loop().listen())

    def suspect(self) -> None:
        if self.target.seeds and (now := monotonic()) >= self._suspected_at + LOOK_UP_GAP:
            self._suspected_at = now
            background.call(lambda: self.on_background_loop().suspect())

    def on_background_loop(self) -> LoopLink:
        """Call this on that loop. From then on, this link goes by that one's look-ups."""
        link = self._on_loops.current()
        if isinstance(link, Directory):
            link.lead(self._follow)
        return link

    def close(self) -> None:
        for pipe in [*self.pipes.values()]:
            pipe.close()

    def close_when_idle(self) -> None:
        """This takes no lock."""
        for pipe in [*self.pipes.values()]:
            if pipe.is_idle:
                pipe.disconnect()

    def _new_pipe(self, node: str, address: Address | None) -> BlockingPipe:
        return BlockingPipe(node, BlockingPool(self.target, address, self.settings.timeout), self)

    def _follow(self, view: Any) -> None:
        """Route by this view; or, with None, hold the calls."""
        if view is not None and view is not self.view:
            for retired in self._route_by(view):
                background.post(partial(in_thread, retired.close))
        self._is_routed = view is not None

    def _ask_a_seed(self) -> None:
        """Spare a healthy cluster the background loop. Any trouble is left for that to report."""
        with self._asking:
            if self._has_asked_a_seed or self.settings.breaker.down:
                return
            seed = self.target.seeds[0]
            pool = BlockingPool(self.target, seed, self.settings.timeout / 4)
            try:
                slots = beside_greenlets(lambda: run_blocking(query(pool, "CLUSTER", "SLOTS")))
                self._follow(read_slots(slots, seed, self.target))
            except (RedisError, OSError, LimiterError) as error:
                raise_if_interrupt(error)
            self._has_asked_a_seed = True
