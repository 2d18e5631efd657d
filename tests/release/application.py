"""An application that runs on each release and on today's code alike.

It uses only public names, and nothing from the tests. Those that 1.0.0 lacks are looked up when
they are needed. Its arguments and results are JSON values, so that as a script it can serve one
call for each line of its input.
"""

import asyncio
import functools
import inspect
import json
import math
import pickle
import sys
import time
import traceback
from datetime import datetime
from pathlib import Path

import distlimit_async
from distlimit_async import AsyncLimiter, CostTooLarge, Decision, RateLimitExceeded
from distlimit_async.testing import ManualClock

GIVE_UP_AFTER = 60  # seconds, for what takes two at most

# Every kind of rate, in the form that `build` reads.
STRATEGIES = {
    "bucket": "TokenBucket(limit, period)",
    "burst": "TokenBucket(limit, period, burst=2 * limit)",
    "stepwise": "TokenBucket(limit, period, stepwise=True)",
    "leaky": "LeakyBucket(limit, period)",
    "fixed": "FixedWindow(limit, period)",
    "first_call": "FixedWindow(limit, period, start='first_call')",
    "log": "SlidingWindowLog(limit, period)",
    "segments": "SlidingWindowLog(limit, period, segments=5)",
    "counter": "SlidingWindowCounter(limit, period)",
    "day": "CalendarWindow(limit, 'day')",
    "week": "CalendarWindow(limit, 'week', tz='Asia/Kathmandu')",
    "month": "CalendarWindow(limit, 'month', tz='America/New_York')",
    "anchored": "CalendarWindow(limit, 'month', anchor=datetime(2026, 1, 31, 9, 30))",
}
FIGURES = ["remaining", "capacity", "retry_after", "reset_after"]
VERDICT = ["allowed", "limit_name", "blocked", "degraded", "shadowed"]


def build(source, limit=10, period=60):
    """The limits that a Python expression describes, made with this process's classes."""
    names = {"limit": limit, "period": period, "datetime": datetime}
    return eval(source, vars(distlimit_async) | names)


def by_name(sources):
    """The expression for a mapping of these limits."""
    return "{" + ", ".join(f"{name!r}: {source}" for name, source in sources.items()) + "}"


def fields(decision):
    """All the figures of a decision."""
    limits = {
        name: {figure: getattr(status, figure) for figure in FIGURES}
        for name, status in decision.limits.items()
    }
    return {field: getattr(decision, field) for field in VERDICT + FIGURES} | {"limits": limits}


def description(result):
    """What a caller can see of a decision or of a `RateLimitExceeded`."""
    is_error = isinstance(result, RateLimitExceeded)
    decision = result.decision if is_error else result
    assert isinstance(decision, Decision)
    as_dict = decision.as_dict()
    strategies = {name: each.pop("strategy") for name, each in as_dict["limits"].items()}
    error = {"text": str(result), "retry_after": result.retry_after} if is_error else None
    said = fields(decision) | {"truth": bool(decision), "as_dict": as_dict, "error": error}
    return {"says": said, "strategies": strategies}


async def outcome(method, *arguments, **keywords):
    """What a method of either kind of limiter or permit returns, or the denial that it raises."""
    try:
        result = method(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result
    except RateLimitExceeded as error:
        return error


class Application:
    """Has one limiter at a time, on a manual clock unless it is opened in real time."""

    def __init__(self):
        self._clock = ManualClock()
        self._limiter = None
        self._onlooker = None  # shares only the store with the limiter, as another process would
        self._permits = {}
        self._waiters = []
        self._admissions = []
        self._stopping = False

    async def imported_from(self):
        return str(Path(distlimit_async.__file__).resolve().parents[1])

    async def open(self, url, source, limit=10, period=60, name="a {pi}", real_time=False):
        def limiter():
            is_redis = url.startswith("redis")
            make = distlimit_async.RedisBackend if is_redis else distlimit_async.backend_from_url
            backend = make(url, clock=None if real_time else self._clock, timeout=GIVE_UP_AFTER)
            return AsyncLimiter(build(source, limit, period), backend, name=name)

        self._limiter, self._onlooker = limiter(), limiter()

    async def start_afresh(self):
        waiters, permits = self._waiters, self._permits.values()
        limiters = [self._limiter, self._onlooker] if self._limiter else []
        self.__init__()
        for waiter in waiters:
            waiter.cancel()
        await asyncio.gather(*waiters, return_exceptions=True)
        for permit in permits:
            if hasattr(permit, "release"):
                await permit.release()
        for limiter in limiters:
            await limiter.backend.aclose()

    async def advance(self, seconds):
        self._clock.advance(seconds)

    # Taking turns

    async def play(self, verb, with_limits=None, with_amounts=None, **arguments):
        """Use a verb, on the limiter or on a tier of it, and return all that a caller could see."""
        limiter = self._limiter
        if with_limits is not None:
            limiter = limiter.with_limits(build(*with_limits))
        if with_amounts is not None:
            limiter = limiter.with_amounts(with_amounts)
        try:
            return await self._play(limiter, verb, **arguments)
        except RateLimitExceeded as error:
            return fields(error.decision)
        except CostTooLarge as error:
            return {"too_large": [error.cost, error.capacity, error.limit_name]}

    async def _play(self, limiter, verb, call=None, **arguments):
        """`call` is the test's own name for an `acquire`, and so for its permit."""
        match verb:
            case "try_acquire" | "peek":
                return fields(await getattr(limiter, verb)(**arguments))
            case "together":
                cost = arguments["cost"]
                calls = (limiter.try_acquire(key, cost=cost) for key in arguments["keys"])
                return [fields(decision) for decision in await asyncio.gather(*calls)]
            case "acquire":
                self._permits[call] = await limiter.acquire(**arguments, max_wait=0)
                return fields(self._permits[call])
            case "permit.settle":
                return await self._permits[call].settle(**arguments)
            case "permit.release":
                return await self._permits[call].release()
            case "permit.ticket":
                return self._permits[call].ticket
            case "usage":
                usage = await limiter.usage(**arguments)
                return {name: each.as_dict() for name, each in usage.items()}
            case "charge" | "refund" | "settle" | "reset" | "block" | "unblock":
                return await getattr(limiter, verb)(**arguments)
            case "update":
                return limiter.update(build(*arguments["limits"]))
            case _:
                raise ValueError(f"there is no verb {verb!r}")

    # Waiting

    async def start_waiter(self, key, cost):
        """Start one `acquire` on the manual clock, and return once its claim is in the store."""
        before = await self.look_on(key)
        self._waiters.append(asyncio.create_task(self._acquire(key, cost)))
        while await self.look_on(key) == before:
            await asyncio.sleep(0.005)

    async def start_callers(self, key, cost, tasks, hold=0):
        """Start tasks that `acquire` again and again, and `hold` each permit for some seconds."""

        async def keep_acquiring():
            while not self._stopping:
                await self._acquire(key, cost, hold)

        self._waiters += [asyncio.create_task(keep_acquiring()) for _ in range(tasks)]

    async def _acquire(self, key, cost, hold=0):
        asked_at = time.time()
        async with self._limiter.throttle(key, cost=cost):
            served_at = time.time()
            await asyncio.sleep(hold)
            times = {"asked_at": asked_at, "served_at": served_at, "done_at": time.time()}
            self._admissions.append(times)

    async def look_on(self, key):
        """What another process of this version would be told of a call that costs 1."""
        return fields(await self._onlooker.peek(key))

    async def served(self):
        """How many calls have been admitted. It raises the error of any that failed."""
        for waiter in self._waiters:
            if waiter.done():
                waiter.result()
        return len(self._admissions)

    async def until_served(self, calls):
        """A side that is shut out never gets there, and `serve` gives up on it."""
        while await self.served() < calls:
            await asyncio.sleep(0.02)

    async def stop_callers(self):
        """Let the calls that are waiting finish, and return every admission."""
        self._stopping = True
        await asyncio.gather(*self._waiters)
        return self._admissions

    # Pickles

    async def pickles(self, limiter_class, source, absent_url):
        """Results of every kind under these limits, each described and pickled."""
        make = functools.partial(getattr(distlimit_async, limiter_class), name="pickled")
        limits, backend = build(source), distlimit_async.MemoryBackend(clock=self._clock)
        limiter = make(limits, backend)
        unlimited = limiter.with_amounts(dict.fromkeys(limiter.limits, math.inf))
        suspended = limiter.with_amounts(dict.fromkeys(limiter.limits, 0))
        shadow = make(limits, backend, shadow=True, name="on trial")
        await outcome(limiter.block, "blocked", 90)
        results = {}

        async def ask(kind, limiter, key):
            results[f"{kind} decision"] = await outcome(limiter.peek, key)
            results[kind] = await outcome(limiter.acquire, key, max_wait=0)

        whole = {name: strategy.capacity for name, strategy in limiter.limits.items()}
        results["full"] = await outcome(limiter.acquire, "full", cost=whole)
        await outcome(shadow.acquire, "full", cost=whole)
        await ask("allowed", limiter, "fresh")
        await ask("denied", limiter, "full")
        await ask("blocked", limiter, "blocked")
        await ask("shadowed", shadow, "full")
        await ask("unlimited", unlimited, "full")
        await ask("unlimited but blocked", unlimited, "blocked")
        await ask("suspended", suspended, "fresh")
        async with distlimit_async.RedisBackend(absent_url) as absent:
            await ask("degraded", make(limits, absent, on_outage="allow"), "fresh")
            denying = make(limits, absent, on_outage="deny")
            results["degraded denial"] = await outcome(denying.peek, "fresh")

        pickled = {
            kind: description(result)
            | {"pickles": [pickle.dumps(result, protocol).hex() for protocol in (2, 4, 5)]}
            for kind, result in results.items()
        }
        for result in results.values():
            if isinstance(result, distlimit_async.Permit):
                await outcome(result.release)
        return pickled

    async def unpickle(self, data):
        """Describe a pickled result, which can also be pickled again, as a task queue may do."""
        loaded = pickle.loads(bytes.fromhex(data))
        assert description(pickle.loads(pickle.dumps(loaded))) == description(loaded)
        return description(loaded)


async def serve():
    if tickets := sys.modules.get("distlimit_async._engine.tickets"):
        tickets._DEPLOY = math.inf  # A history may last for months, which stand for one deploy.
    application = Application()
    requests = asyncio.StreamReader(limit=2**24)
    protocol = asyncio.StreamReaderProtocol(requests)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in requests:
        method, arguments, keywords = json.loads(line)
        try:
            async with asyncio.timeout(GIVE_UP_AFTER):
                reply = await getattr(application, method)(*arguments, **keywords), None
        except Exception:
            reply = None, traceback.format_exc()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    asyncio.run(serve())
