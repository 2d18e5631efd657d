"""The Redis backend: its settings, and what its counts share."""

from collections.abc import Awaitable, Callable, Sequence

from redis.asyncio import Redis, RedisCluster

from distlimit_async._core.clock import ManualClock, as_clock
from distlimit_async.backends.base import SharedBackend, checked_timeout
from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.counts import Counts
from distlimit_async.backends.probes import Prober
from distlimit_async.backends.redis import layout
from distlimit_async.backends.redis.counts import RedisCounts, RememberingCounts
from distlimit_async.backends.redis.denials import Denials
from distlimit_async.backends.redis.links.link import Links
from distlimit_async.backends.redis.links.links import BlockingLinks, LoopLinks
from distlimit_async.backends.redis.script.codec import RedisRequest
from distlimit_async.backends.redis.transport.blocking_pool import needs_event_loop
from distlimit_async.backends.redis.transport.settings import ScriptClock, Settings
from distlimit_async.backends.redis.transport.target import read_target
from distlimit_async.calls import Limit
from distlimit_async.units import Duration, microseconds


class RedisBackend(SharedBackend):
    """Keeps counts in Redis or Valkey, shared by every process. No call is ever charged twice.

    One that is made from a URL can be pickled; but if that has a password, only by multiprocessing.

    Args:
        url_or_client: A URL, or a `redis.asyncio` client: plain, Sentinel-managed or cluster.
            A client only lends its settings; the backend makes connections of its own.
        prefix: The start of every key.
        timeout: How long a call waits on a server that does not answer.
        clock: A `ManualClock`, or a function like `time.time`, instead of the server's clock.
        remember_denials: For how long, at most, a denial is repeated without asking Redis.
        sharded: Whether a plain URL leads to several shards, as a proxy's may. None finds out on
            each connection. False, where they are several, admits too much.

    Raises:
        TypeError, ValueError: An argument is not valid. Nothing connects until the first call.

    Example:
        async with RedisBackend("redis://localhost") as backend:
            limiter = AsyncLimiter("100/minute", backend, name="api")
    """

    def __init__(
        self,
        url_or_client: str | Redis | RedisCluster,
        *,
        prefix: str = "dl",
        timeout: Duration = 1.0,
        clock: ManualClock | Callable[[], float] | None = None,
        remember_denials: Duration = 0,
        sharded: bool | None = None,
    ) -> None:
        super().__init__(as_clock(clock))
        seconds = checked_timeout(timeout)
        if not isinstance(sharded, bool | None):
            raise TypeError(f"sharded must be True, False or None, not {sharded!r}")
        self.prefix = self.scope = layout.checked_prefix(prefix)
        self._target = read_target(url_or_client)
        self.address = (
            str(self._target),
            self._target.service,
            self._target.options.get("db") or 0,
            prefix,
        )
        self._source = url_or_client if isinstance(url_or_client, str) else None
        self._options = {
            "prefix": prefix,
            "timeout": timeout,
            "clock": clock,
            "remember_denials": remember_denials,
            "sharded": sharded,
        }
        self._twins: dict[str, str] = {}  # by their strategies' codes
        memory = microseconds("remember_denials", remember_denials)
        self._denials = Denials(memory, self.clock) if memory else None
        if self._target.seeds and sharded is not None:
            raise ValueError(f"sharded={sharded} is for a plain URL, not for Sentinel or Cluster")
        breaker = Breaker(self.listeners, seconds, "Redis")
        self._settings = Settings(
            target=self._target,
            prefix=self.prefix,
            sharded=sharded,
            timeout=seconds,
            clock=ScriptClock(self.clock, is_servers=clock is None),
            breaker=breaker,
            prober=Prober(breaker, self._probe),
            claimants=self.claimants,
        )
        self._links = LoopLinks(self._settings)
        can_block = not needs_event_loop(self._target.options)
        self._blocking_links = BlockingLinks(self._links) if can_block else None

    def __repr__(self) -> str:
        return f"<RedisBackend {self._target}>"

    def prepare(self, limits: Sequence[Limit]) -> RedisCounts:
        return self._counts(limits, self._links)

    def prepare_blocking(self, limits: Sequence[Limit]) -> Counts:
        if self._blocking_links is None:
            return super().prepare_blocking(limits)
        return self._counts(limits, self._blocking_links)

    def listen(self) -> None:
        if link := self._links.if_open():
            link.listen()

    def _counts(self, limits: Sequence[Limit], links: Links) -> RedisCounts:
        for limit in limits:
            strategy = limit.strategy
            if self._twins.setdefault(strategy.code, strategy.lua) != strategy.lua:
                raise ValueError(f"{strategy!r} needs a code of its own, not {strategy.code!r}")
        if any(limit.strategy.is_leased for limit in limits):
            # A denial of slots is not remembered, as it says nothing of how long it will stay true.
            return RedisCounts(limits, links, None if links.suspends else self.prepare(limits))
        if self._denials:
            return RememberingCounts(limits, links, self._denials)
        return RedisCounts(limits, links)

    def _probe(self, failed: RedisRequest) -> Awaitable[object]:
        return self._links.current().probe(failed)

    async def _disconnect(self) -> None:
        self._settings.prober.stop()
        await self._links.aclose()

    def _has_blocking_connections(self) -> bool:
        return bool(self._blocking_links and self._blocking_links.if_open())

    def _disconnect_blocking(self) -> None:
        if self._blocking_links:
            self._blocking_links.close()
