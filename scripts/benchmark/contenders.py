"""Each library behind one small interface, at its best settings.

Libraries are imported where they are used, because no environment has them all.
"""

import functools
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from operator import attrgetter, not_
from typing import Any, NamedTuple

ALGORITHMS = {
    "token": "TokenBucket",
    "leaky": "LeakyBucket",
    "fixed": "FixedWindow",
    "counter": "SlidingWindowCounter",
    "log": "SlidingWindowLog",
}
CONNECTIONS = 1_000  # more than any case has tasks, so that no peer waits for its pool


class Rule(NamedTuple):
    algorithm: str
    limit: int
    period: int
    burst: int | None = None

    @property
    def capacity(self) -> int:
        """A peer paces like a leaky bucket when its token bucket holds one token."""
        return 1 if self.algorithm == "leaky" else self.burst or self.limit

    def strategy(self) -> Any:
        import distlimit_async

        kind = getattr(distlimit_async, ALGORITHMS[self.algorithm])
        return kind(self.limit, self.period, **({"burst": self.burst} if self.burst else {}))


class Calls(NamedTuple):
    """`denied(await decide(key))` asks without waiting; `await wait(key, cost)` waits.

    `blocking` is `decide` without the `await`, for a contender that was built with `sync=True`.
    """

    decide: Callable[[str], Awaitable[Any]]
    denied: Callable[[Any], bool] = not_
    wait: Callable[[str, int], Awaitable[Any]] | None = None
    blocking: Callable[[str], Any] | None = None


class Contender(NamedTuple):
    """`await build(rule, url)` gives its calls, which are in process if there is no URL."""

    name: str
    build: Callable[..., Awaitable[Calls]]
    peer: bool = True

    def using(self, **options: Any) -> "Contender":
        return self._replace(build=partial(self.build, **options))


def our_limiter(
    limits: Any,
    url: str | None,
    *,
    name: str = "api",
    observers: Any = (),
    sync: bool = False,
) -> Any:
    import distlimit_async as lib

    backend = lib.backend_from_url(url or "memory://")
    return (lib.Limiter if sync else lib.AsyncLimiter)(
        limits, backend, name=name, observers=observers
    )


async def ours(rule: Rule, url: str | None, *, sync: bool = False) -> Calls:
    limiter = our_limiter(rule.strategy(), url, sync=sync)
    if sync:
        return blocking_calls(limiter.try_acquire)
    return Calls(limiter.try_acquire, not_, lambda key, cost: limiter.acquire(key, cost=cost))


def blocking_calls(function: Callable[[str], Any], denied: Callable[[Any], bool] = not_) -> Calls:
    async def decide(key: str) -> Any:
        return function(key)

    return Calls(decide, denied, blocking=function)


def calls_of(
    function: Callable[[str], Any], sync: bool, denied: Callable[[Any], bool] = not_
) -> Calls:
    return blocking_calls(function, denied) if sync else Calls(function, denied)


def limits_calls(rules: Sequence[Rule], url: str | None, sync: bool) -> list[Callable[..., Any]]:
    """For each rule, limits' own `call(key, cost=1)`. They share one store."""
    from limits import RateLimitItemPerSecond, aio, storage, strategies

    options: dict[str, Any] = {"max_connections": CONNECTIONS} if url else {}
    if url and not sync:
        options["implementation"] = "redispy"
    scheme = "" if sync else "async+"
    store = storage.storage_from_string(scheme + (url or "memory://"), **options)
    names = {"fixed": "fixed-window", "counter": "sliding-window-counter", "log": "moving-window"}
    kinds = (strategies if sync else aio.strategies).STRATEGIES
    return [
        partial(
            kinds[names[rule.algorithm]](store).hit, RateLimitItemPerSecond(rule.limit, rule.period)
        )
        for rule in rules
    ]


async def limits(rule: Rule, url: str | None, *, sync: bool = False) -> Calls:
    [hit] = limits_calls([rule], url, sync)
    return calls_of(hit, sync)


def throttled_calls(
    rules: Sequence[tuple[Rule, str]], url: str | None, sync: bool
) -> list[Callable[..., Any]]:
    """For each rule and throttled-py's name for an algorithm, its own `call(key, cost=1)`."""
    import throttled.asyncio

    api = throttled if sync else throttled.asyncio
    if url:
        store = api.RedisStore(url, {"CONNECTION_POOL_KWARGS": {"max_connections": CONNECTIONS}})
    else:
        store = api.MemoryStore(options={"MAX_SIZE": 10_000_000})
    calls = []
    for rule, using in rules:
        quota = api.per_duration(timedelta(seconds=rule.period), rule.limit, rule.capacity)
        calls.append(api.Throttled(using=using, quota=quota, store=store).limit)
    return calls


async def throttled(
    rule: Rule, url: str | None, *, using: str, sync: bool = False, fields: bool = False
) -> Calls:
    [limit] = throttled_calls([(rule, using)], url, sync)

    def read(result: Any) -> bool:
        state = result.state
        _ = state.remaining, state.reset_after
        return result.limited

    async def wait(key: str, cost: int) -> None:
        while (await limit(key, cost, timeout=3600)).limited:
            pass

    denied = read if fields else attrgetter("limited")
    return blocking_calls(limit, denied) if sync else Calls(limit, denied, wait)


async def pyrate(rule: Rule, url: str | None, *, sync: bool = False) -> Calls:
    import pyrate_limiter as lib
    import redis.asyncio
    from pyrate_limiter.buckets.redis_bucket import LuaScript

    rates = [lib.Rate(rule.limit, rule.period * 1000, rule.capacity)]
    kinds = {"fixed": lib.FixedWindow, "log": lib.SlidingWindowLog}
    algorithm = kinds.get(rule.algorithm, lib.TokenBucket)()
    clock = lib.WallClock() if url else lib.MonotonicClock()
    if url:
        client = (redis if sync else redis.asyncio).Redis.from_url(url, max_connections=CONNECTIONS)
        loading = client.script_load(LuaScript.PUT_ITEM)
        script = loading if sync else await loading

    @functools.cache
    def bucket(key: str) -> Any:
        if rule.algorithm not in kinds:
            return lib.StateBucket(rates, algorithm, url and lib.RedisStateStore(client, key))
        if url:
            return lib.RedisBucket(rates, client, key, script, algorithm)
        return lib.InMemoryBucket(rates, algorithm)

    class BucketForEachKey(lib.BucketFactory):
        def wrap_item(self, name: str, weight: int = 1) -> Any:
            return lib.RateItem(name, clock.now(), weight)

        def get(self, item: Any) -> Any:
            return bucket(item.name)

    limiter = lib.Limiter(BucketForEachKey(), buffer_ms=0)
    if url and sync:
        limiter.lock = ()  # It would deny a thread while another's call is on its way.
    # On Redis, try_acquire gives an awaitable and skips the one lock of try_acquire_async.
    decide = partial(
        limiter.try_acquire if url or sync else limiter.try_acquire_async, blocking=False
    )
    return blocking_calls(decide) if sync else Calls(decide, not_, limiter.try_acquire_async)


async def behind_twemproxy(
    rule: Rule, url: str, *, peer: Contender, servers: Sequence[str]
) -> Calls:
    """A peer, spared the commands on which twemproxy hangs up: CLIENT SETINFO and SCRIPT LOAD."""
    from redis.asyncio import Redis
    from redis.asyncio.connection import AbstractConnection

    def init_unnamed(connection: AbstractConnection, *args: Any, **options: Any) -> None:
        init(connection, *args, **options | {"protocol": 2})
        for name in "lib_name", "lib_version", "driver_info":
            setattr(connection, name, None)

    async def load_on_each_server(_: Redis, script: str) -> Any:
        for server in servers:
            async with Redis.from_url(server) as client:
                sha = await client.execute_command("SCRIPT LOAD", script)
        return sha

    init = AbstractConnection.__init__
    AbstractConnection.__init__, Redis.script_load = init_unnamed, load_on_each_server
    return await peer.build(rule, url)


def with_sync_forms(peers: Sequence[Contender]) -> list[Contender]:
    """The peers, and then each through its synchronous calls."""
    return [*peers, *(peer.using(sync=True)._replace(name=f"{peer.name} (sync)") for peer in peers)]


OURS = Contender("distlimit_async", ours, peer=False)
LIMITS = Contender("limits", limits)
PYRATE = Contender("pyrate-limiter", pyrate)
THROTTLED = Contender("throttled-py", throttled)
GCRA = Contender("throttled-py GCRA", throttled).using(using="gcra")
PEERS = {
    "token": [THROTTLED.using(using="token_bucket"), GCRA, PYRATE],
    "leaky": [GCRA, PYRATE],
    "fixed": [LIMITS, THROTTLED.using(using="fixed_window"), PYRATE],
    "counter": [LIMITS, THROTTLED.using(using="sliding_window")],
    "log": [LIMITS, PYRATE],
}
