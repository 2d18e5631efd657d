"""Rules of several limits, with metrics or a settlement, and how each library applies them.

The peers' processes import this module, so this library is imported only where it is used.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from operator import attrgetter, not_
from time import perf_counter
from typing import Any, NamedTuple

from .contenders import (
    Calls,
    Contender,
    Rule,
    calls_of,
    limits_calls,
    our_limiter,
    throttled_calls,
)
from .load import user_keys

USERS = list(user_keys(range(1_000)))
ORG_OF = {user: f"org:{n % 100}" for n, user in enumerate(USERS)}
ACCOUNT_OF = {user: f"account:{n % 100}" for n, user in enumerate(USERS)}
ITSELF = {user: user for user in USERS}
MINUTE, MONTH = 60, 30 * 86_400
EXPECTED_REPLY = 500  # tokens


class PeerLimit(NamedTuple):
    name: str
    rule: Rule
    key_of: dict[str, str] = ITSELF  # each user's key under this limit


class Workload(NamedTuple):
    """One rule, in our form as `ours(amount, url, sync)` and in a peer's as `limits`."""

    ours: Callable[..., Calls]
    amount: int
    limits: Sequence[PeerLimit]
    metrics: bool = False
    settles: bool = False  # if so, the limits are requests and tokens

    def __str__(self) -> str:
        return ", ".join(f"{limit.name} {limit.rule}" for limit in self.limits)


class LlmCall(NamedTuple):
    """The tokens of one call."""

    prompt: int
    estimate: int
    total: int


def llm_calls() -> list[LlmCall]:
    """A prime number of calls, so that a key's cost differs each time round the keys."""
    rng = random.Random(0)
    longest_reply = EXPECTED_REPLY * 10 // 9  # one reply in ten is longer than expected
    prompts = [rng.randint(50, 4_000) for _ in range(10_007)]
    return [LlmCall(n, n + EXPECTED_REPLY, n + rng.randint(1, longest_reply)) for n in prompts]


def observed(amount: int) -> Workload:
    limits = [PeerLimit("minute", Rule("log", amount, MINUTE))]
    return Workload(our_observed, amount, limits, metrics=True)


def our_observed(amount: int, url: str | None, sync: bool) -> Calls:
    limiter = our_limiter(f"{amount}/minute", url, observers=[prometheus()], sync=sync)
    return calls_of(limiter.try_acquire, sync)


def two(amount: int) -> Workload:
    limits = [
        PeerLimit("second", Rule("log", amount, 1)),
        PeerLimit("minute", Rule("log", 10 * amount, MINUTE)),
    ]
    return Workload(our_two, amount, limits)


def our_two(amount: int, url: str | None, sync: bool) -> Calls:
    limiter = our_limiter(f"{amount}/second; {10 * amount}/minute", url, sync=sync)
    return calls_of(limiter.try_acquire, sync)


def tenant(amount: int) -> Workload:
    limits = [
        PeerLimit("user", Rule("log", amount, MINUTE)),
        PeerLimit("org", Rule("log", 10 * amount, MINUTE), ORG_OF),
        PeerLimit("month", Rule("fixed", 100 * amount, MONTH), ACCOUNT_OF),
    ]
    return Workload(our_tenant, amount, limits, metrics=True)


def our_tenant(amount: int, url: str | None, sync: bool) -> Calls:
    from distlimit_async import CalendarWindow

    limits = {
        "user": f"{amount}/minute",
        "org": f"{10 * amount}/minute",
        "month": CalendarWindow(100 * amount, "month"),
    }
    limiter = our_limiter(limits, url, observers=[prometheus()], sync=sync)

    def decide(user: str) -> Any:
        return limiter.try_acquire({"user": user, "org": ORG_OF[user], "month": ACCOUNT_OF[user]})

    return calls_of(decide, sync)


def llm(amount: int) -> Workload:
    limits = [
        PeerLimit("requests", Rule("log", amount, MINUTE)),
        # limits' log would store an entry for every token, so its counter serves it far better.
        PeerLimit("tokens", Rule("counter", 100 * amount, MINUTE)),
    ]
    return Workload(our_llm, amount, limits, settles=True)


def our_llm(amount: int, url: str | None, sync: bool) -> Calls:
    limits = {"requests": f"{amount}/minute", "tokens": f"{100 * amount}/minute"}
    limiter = our_limiter(limits, url, sync=sync)
    calls = itertools.cycle(llm_calls())

    async def decide(user: str) -> bool:
        call = next(calls)
        permit = await limiter.acquire(user, cost={"tokens": call.estimate})
        await permit.settle({"tokens": call.total})
        return not permit.waited  # a call that had to wait counts as denied

    def decide_blocking(user: str) -> bool:
        call = next(calls)
        permit = limiter.acquire(user, cost={"tokens": call.estimate})
        permit.settle({"tokens": call.total})
        return not permit.waited

    return calls_of(decide_blocking if sync else decide, sync)


def prometheus() -> Any:
    from distlimit_async.integrations.prometheus import PrometheusObserver

    return PrometheusObserver()


async def ours(workload: Workload, url: str | None, *, sync: bool = False) -> Calls:
    return workload.ours(workload.amount, url, sync)


class PeerCalls(NamedTuple):
    """A `call(key, cost=1)` for each limit, and how to tell a denial from what they return."""

    calls: Sequence[Callable[..., Any]]
    denied: Callable[[Any], bool]


def limits_library(rules: Sequence[Rule], url: str | None, sync: bool) -> PeerCalls:
    return PeerCalls(limits_calls(rules, url, sync), not_)


def throttled_library(rules: Sequence[Rule], url: str | None, sync: bool) -> PeerCalls:
    nearest = {"log": "sliding_window", "counter": "sliding_window", "fixed": "fixed_window"}
    calls = throttled_calls([(rule, nearest[rule.algorithm]) for rule in rules], url, sync)
    return PeerCalls(calls, attrgetter("limited"))


async def peer(
    workload: Workload, url: str | None, *, library: Callable[..., PeerCalls], sync: bool = False
) -> Calls:
    """One call for each limit. Each form is one coroutine, so that no wrapper slows the peer."""
    calls, denied = library([limit.rule for limit in workload.limits], url, sync)
    steps = [
        (call, {user: f"{limit.name}:{key}" for user, key in limit.key_of.items()})
        for call, limit in zip(calls, workload.limits, strict=True)
    ]
    if workload.settles:
        return Calls(peer_llm(steps, denied, sync))
    if metrics := workload.metrics:
        outcomes, seconds = peer_metrics()

    async def decide(user: str) -> bool:
        admitted, start = True, metrics and perf_counter()
        for call, key_of in steps:
            answer = call(key_of[user])
            if denied(answer if sync else await answer):
                admitted = False
                break
        if metrics:
            seconds.observe(perf_counter() - start)
            outcomes[admitted].inc()
        return admitted

    return Calls(decide)


def peer_llm(steps: Sequence[Any], denied: Callable[[Any], bool], sync: bool) -> Any:
    """A peer cannot give tokens back, so it charges the prompt first and the reply afterwards."""
    (requests, request_key_of), (tokens, token_key_of) = steps
    calls = itertools.cycle(llm_calls())

    async def decide(user: str) -> bool:
        call = next(calls)
        answer = requests(request_key_of[user])
        if denied(answer if sync else await answer):
            return False
        answer = tokens(token_key_of[user], cost=call.prompt)
        if denied(answer if sync else await answer):
            return False
        answer = tokens(token_key_of[user], cost=call.total - call.prompt)
        return not denied(answer if sync else await answer)

    return decide


def peer_metrics() -> tuple[dict[bool, Any], Any]:
    """A counter's children by whether the call was admitted, and a histogram's child."""
    from prometheus_client import Counter, Histogram

    decisions = Counter("decisions", "Decisions made.", ["limiter", "outcome"])
    seconds = Histogram("decision_seconds", "Time taken to decide.", ["limiter"])
    outcomes = {True: decisions.labels("api", "allowed"), False: decisions.labels("api", "denied")}
    return outcomes, seconds.labels("api")


OURS = Contender("distlimit_async", ours, peer=False)
PEERS = [
    Contender("limits", peer).using(library=limits_library),
    Contender("throttled-py", peer).using(library=throttled_library),
]
