"""The waiting forms against `try_acquire`, when nobody has to wait."""

from collections.abc import Callable, Iterator
from typing import Any

from . import load
from .contenders import Calls, Contender, Rule, blocking_calls, our_limiter
from .race import Options, race, roomy
from .report import micros, table

FORMS = ["try_acquire", "acquire", "throttle", "decorator"]
DENIAL, SLOT = "A denial", "A slot, taken and released"
VERBS = {  # the name of each use, by its title
    **{f"`{form}`": form for form in FORMS[:3]},
    "The decorator": "decorator",
    DENIAL: "try_acquire",
    "`acquire`, then `settle`": "settle",
    SLOT: "throttle",
}


async def handler(rule: Rule, url: str | None, *, form: str) -> Calls:
    """The same empty handler, guarded in one of the four ways."""
    limiter = our_limiter(rule.strategy(), url)

    async def try_acquire(key: str) -> bool:
        return bool(await limiter.try_acquire(key))

    async def acquire(key: str) -> bool:
        await limiter.acquire(key)
        return True

    async def throttle(key: str) -> bool:
        async with limiter.throttle(key):
            return True

    @limiter.throttle(key=lambda key: key)
    async def decorator(key: str) -> bool:
        return True

    return Calls([try_acquire, acquire, throttle, decorator][FORMS.index(form)])


def forms(url: str, options: Options) -> Iterator[str]:
    contenders = [Contender(form, handler, peer=False).using(form=form) for form in FORMS]
    cases = {"Redis, 64 tasks": (url, 64), "In process": (None, 1)}
    rows = []
    for title, (store, tasks) in cases.items():
        base, *others = race(contenders, roomy("token", options), options, url=store, tasks=tasks)
        for other in others:
            share = other.over(base)
            cells = [f"{other.rate:,.0f}", f"{base.rate:,.0f}", f"{share:.0%}"]
            rows.append([title, other.name, *cells])
    yield table(["Case", "Form", "Calls/s", "try_acquire", "Share"], rows)


def blocking_uses(limiter: Any) -> dict[str, Callable[[str], Any]]:
    def throttle(key: str) -> None:
        with limiter.throttle(key):
            pass

    return {
        "try_acquire": limiter.try_acquire,
        "acquire": limiter.acquire,
        "throttle": throttle,
        "decorator": limiter.throttle(key=lambda key: key)(lambda key: None),
        "settle": lambda key: limiter.acquire(key, cost=5).settle(3),
    }


def async_uses(limiter: Any) -> dict[str, Callable[[str], Any]]:
    async def throttle(key: str) -> None:
        async with limiter.throttle(key):
            pass

    @limiter.throttle(key=lambda key: key)
    async def decorator(key: str) -> None:
        pass

    async def settle(key: str) -> None:
        await (await limiter.acquire(key, cost=5)).settle(3)

    uses = limiter.try_acquire, limiter.acquire, throttle, decorator, settle
    return {use.__name__: use for use in uses}


async def lone_use(rule: Rule, url: str, *, title: str, sync: bool) -> Calls:
    from distlimit_async import Concurrency, TokenBucket

    limits = {DENIAL: TokenBucket(1, 86_400), SLOT: Concurrency(10)}.get(title, rule.strategy())
    limiter = our_limiter(limits, url, name=title, sync=sync)
    use = (blocking_uses if sync else async_uses)(limiter)[VERBS[title]]
    return blocking_calls(use, lambda _: False) if sync else Calls(use, lambda _: False)


def verbs(url: str, options: Options) -> Iterator[str]:
    """What each use takes for one caller on Redis."""
    columns = []
    for sync, count in (True, load.count_in_threads), (False, load.count):
        uses = [Contender(each, lone_use, False).using(title=each, sync=sync) for each in VERBS]
        results = race(uses, roomy("token", options), options, url=url, count=count)
        columns.append([micros(1 / each.rate) for each in results])
    yield table(["Use", "µs, one thread", "µs, one task"], zip(VERBS, *columns, strict=True))
