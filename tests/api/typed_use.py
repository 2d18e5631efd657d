"""The API as users write it, for mypy alone. An ignore marks a mistake that it must catch."""

import math
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import assert_type

from distlimit_async import (
    AdaptiveCost,
    AsyncLimiter,
    BlockingPermit,
    CalendarWindow,
    Concurrency,
    Decision,
    Limiter,
    LocalFallback,
    Permit,
    PostgresBackend,
    RateLimitExceeded,
    RedisBackend,
    SlidingWindowLog,
    SQLiteBackend,
    TokenBucket,
    Usage,
    backend_from_url,
)
from distlimit_async.events import Denied, Event, LeaseLost, ThresholdCrossed
from distlimit_async.testing import ManualClock, isolated


def watch(event: Event) -> None:
    if isinstance(event, Denied):
        assert_type(event.decision, Decision)
    elif isinstance(event, LeaseLost):
        assert_type(event.slots, int)
    elif isinstance(event, ThresholdCrossed):
        assert_type((event.key, event.used), tuple[str, int])


limiter = AsyncLimiter("100/minute", strategy=partial(TokenBucket, burst=5), observers=[watch])
llm = AsyncLimiter(
    {"requests": SlidingWindowLog(500, timedelta(minutes=1)), "tokens": "9/s"},
    RedisBackend("redis://localhost", clock=ManualClock()),
    name="llm",
    strategy=TokenBucket,
    on_outage=LocalFallback(0.25),
)
AsyncLimiter([CalendarWindow(5, "day"), "1/s"], on_outage="allow")
AsyncLimiter("1/s", on_outage="ignore")  # type: ignore[arg-type]


@limiter.throttle(key=lambda phone, **_: phone, cost=AdaptiveCost(), max_wait=0)
async def send_code(phone: str, *, digits: int = 6) -> bytes:
    return phone.encode()[:digits]


@limiter
async def fetch(page: int) -> list[str]:
    return [str(page)]


class Client:
    @limiter.throttle("client", cost=2)
    async def get(self, path: str) -> int:
        return len(path)


@limiter  # type: ignore[type-var]
def blocking() -> None: ...


async def use() -> None:
    assert_type(await send_code("1", digits=4), bytes)
    assert_type(await fetch(1), list[str])
    assert_type(await Client().get("/"), int)
    await send_code(1)  # type: ignore[arg-type]
    await fetch()  # type: ignore[call-arg]
    await limiter.acquire(4000)  # type: ignore[arg-type]

    decision = await limiter.try_acquire("key")
    assert_type(decision.limits["1m"].remaining, int)
    decision.remaining = 5  # type: ignore[misc]
    async with llm.throttle({"requests": "a", "tokens": "b"}, cost={"tokens": 5}) as permit:
        assert_type(permit, Permit)
        await permit.settle({"tokens": 3})
    try:
        async with limiter.with_limits("5/s") as permit:
            assert_type(permit.waited, float)
    except RateLimitExceeded as error:
        assert_type(error.retry_after, float)
    async with RedisBackend("redis://localhost") as backend:
        assert_type(backend, RedisBackend)
    with isolated(limiter) as clock:
        clock.advance(timedelta(hours=1))


threaded = Limiter("100/minute", max_wait=5)


@threaded.throttle(key=lambda phone: phone, cost=AdaptiveCost())
def dial(phone: str) -> bool:
    return bool(phone)


def use_without_asyncio() -> None:
    assert_type(dial("1"), bool)
    dial(1)  # type: ignore[arg-type]
    assert_type(threaded.peek("key", cost=2), Decision)
    threaded.block("key", seconds="long")  # type: ignore[arg-type]
    with threaded.with_limits("5/s").throttle("key") as permit:
        assert_type(permit, BlockingPermit)
        assert_type(permit.settle(3), bool)
        assert_type(threaded.with_amounts(5).settle(permit.ticket, 3), bool)
    assert_type(threaded.usage("key")["1s"].remaining, int | None)
    with RedisBackend("redis://localhost") as backend, isolated(threaded, limiter):
        assert_type(backend, RedisBackend)


async def the_two_limiters_do_not_mix() -> None:
    assert_type(threaded.try_acquire("key", priority=1), Decision)
    assert_type(threaded.acquire("key", tenant="acme", weight=2), BlockingPermit)
    assert_type(threaded.with_limits("5/s"), Limiter)
    await threaded.acquire("key")  # type: ignore[misc]
    await threaded.acquire("key").release()  # type: ignore[func-returns-value,misc]
    limiter.acquire("key")  # type: ignore[unused-coroutine]
    with limiter.throttle("key"):  # type: ignore[attr-defined]
        pass


async def use_slots() -> None:
    slots = Concurrency(3, lease=timedelta(seconds=10))
    assert_type(slots.lease, float)
    Concurrency(3, 10)  # type: ignore[call-arg]
    permit = await AsyncLimiter({"running": slots, "rate": "5/s"}).acquire("org", cost=2)
    assert_type(permit.lost, bool)
    await permit.release()
    permit.release()  # type: ignore[unused-coroutine]
    with Limiter(slots) as blocking_permit:
        assert_type(blocking_permit, BlockingPermit)
        assert_type(blocking_permit.lost, bool)
        blocking_permit.release()


async def use_billing(signed_up: datetime) -> None:
    month = CalendarWindow(1000, "month", tz="Europe/Paris", anchor=signed_up)
    CalendarWindow(1000, "quarter")  # type: ignore[arg-type]
    billed = AsyncLimiter({"month": month}, warn_at=0.8)
    plan = billed.with_amounts({"month": math.inf})
    assert_type(plan, AsyncLimiter)
    billed.with_amounts("5/s")  # type: ignore[arg-type]

    permit = await plan.acquire("acme")
    assert_type(permit.ticket, str)
    assert_type(await billed.settle(permit.ticket, {"month": 3}), bool)
    await billed.settle(permit, 3)  # type: ignore[arg-type]
    usage = (await billed.usage("acme"))["month"]
    assert_type(usage, Usage)
    assert_type(usage.resets_at, datetime | None)
    print(usage.capacity - usage.used)  # type: ignore[operator]


async def use_other_backends(url: str) -> None:
    with SQLiteBackend(Path("limits.db"), timeout=timedelta(seconds=2)) as sqlite:
        assert_type(sqlite, SQLiteBackend)
        Limiter("5/s", sqlite, name="api")
    async with PostgresBackend(url, table="limits", clock=ManualClock()) as postgres:
        assert_type(postgres, PostgresBackend)
        AsyncLimiter("5/s", postgres, name="api")
    SQLiteBackend("limits.db", table="limits")  # type: ignore[call-arg]
    PostgresBackend(Path("limits.db"))  # type: ignore[arg-type]

    async with backend_from_url(url, timeout=2) as backend:
        AsyncLimiter("5/s", backend, name="api")
        Limiter("5/s", backend, name="api")
    backend_from_url(url).close()
    backend_from_url(None)  # type: ignore[arg-type]
    Limiter("5/s", url, name="api")  # type: ignore[arg-type]
