"""What each way of calling takes for one caller, on each backend, when nobody has to wait."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from . import load
from .contenders import Calls, Contender, Rule, calls_of, our_limiter
from .race import Options, race, roomy
from .report import micros, table
from .sql import stores

USES = {
    "try_acquire": "`try_acquire`",
    "denial": "A denial",
    "acquire": "`acquire`",
    "throttle": "`throttle`",
    "decorator": "The decorator",
    "tier": "Through `with_amounts`",
    "learned": "`LearnedRate`",
    "first": "`AnyOf`, first choice",
    "third": "`AnyOf`, third choice",
    "settle": "`acquire` and `settle`",
    "ticket": "The same by ticket",
    "slot": "A slot, and its release",
}


def common_uses(limiter: Any) -> dict[str, Callable[[str], Any]]:
    from distlimit_async import AnyOf

    return {
        **dict.fromkeys(["try_acquire", "denial", "learned"], limiter.try_acquire),
        "acquire": limiter.acquire,
        "tier": lambda key: limiter.with_amounts(5_000).try_acquire(key),
        "first": lambda key: limiter.try_acquire(AnyOf(key, "east", "west")),
        "third": lambda key: limiter.try_acquire(AnyOf("east", "west", key)),
    }


def blocking_uses(limiter: Any) -> dict[str, Callable[[str], Any]]:
    def throttle(key: str) -> bool:
        with limiter.throttle(key):
            return True

    return {
        **dict.fromkeys(["throttle", "slot"], throttle),
        "decorator": limiter.throttle(key=lambda key: key)(lambda key: True),
        "settle": lambda key: limiter.acquire(key, cost=5).settle(3),
        "ticket": lambda key: limiter.settle(limiter.acquire(key, cost=5).ticket, 3),
    }


def async_uses(limiter: Any) -> dict[str, Callable[[str], Any]]:
    async def throttle(key: str) -> bool:
        async with limiter.throttle(key):
            return True

    @limiter.throttle(key=lambda key: key)
    async def decorator(key: str) -> bool:
        return True

    async def settle(key: str) -> Any:
        return await (await limiter.acquire(key, cost=5)).settle(3)

    async def ticket(key: str) -> Any:
        return await limiter.settle((await limiter.acquire(key, cost=5)).ticket, 3)

    return {use.__name__: use for use in (throttle, decorator, settle, ticket)} | {"slot": throttle}


async def lone_use(rule: Rule, url: str | None, *, use: str, sync: bool) -> Calls:
    from distlimit_async import Concurrency, LearnedRate, TokenBucket

    special = {
        "denial": TokenBucket(1, 86_400),
        "learned": LearnedRate(10_000, 1),
        "slot": Concurrency(10),
    }
    limiter = our_limiter(special.get(use, rule.strategy()), url, name=use, sync=sync)
    for key in ("east", "west") if use == "third" else ():  # These choices have no room.
        if inspect.isawaitable(charged := limiter.charge(key, cost=2 * rule.capacity)):
            await charged
    call = (common_uses(limiter) | (blocking_uses if sync else async_uses)(limiter))[use]
    went_wrong = bool if use == "denial" else lambda result: not result
    return calls_of(call, sync, went_wrong)


def verbs(url: str, options: Options) -> Iterator[str]:
    uses, columns = options.chosen(USES), {}
    with stores() as (databases, _):
        for title, new_url in {
            "In process": lambda: None,
            "Redis": lambda: url,
            **databases,
        }.items():
            both = [
                race(
                    [Contender(use, lone_use, False).using(use=use, sync=sync) for use in uses],
                    roomy("token", options),
                    options,
                    url=new_url(),
                    servers=[url],
                    keys=100,
                    count=count,
                )
                for sync, count in ((False, load.count), (True, load.count_in_threads))
            ]
            columns[title] = [
                " / ".join(micros(1 / each.rate) for each in pair)
                for pair in zip(*both, strict=True)
            ]
    yield table(["Use", *columns], zip(map(USES.get, uses), *columns.values(), strict=True))
