"""An exception from a signal handler leaves the queues and the memory store whole.

Python runs a handler as a function begins or a built-in returns. Each test does the same work many
times, and raises at each such point in turn.
"""

import asyncio
import itertools
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import distlimit_async
from distlimit_async import AsyncLimiter, Limiter, MemoryBackend, SlidingWindowLog, TokenBucket
from distlimit_async.testing import ManualClock
from tests.waiting.crowd import idle
from tests.waiting.invariants import check

PACKAGE = str(Path(distlimit_async.__file__).parent)

# As with a real signal, one that lands in a finalizer or before an `await` is only reported.
pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]


class Interrupt(BaseException):
    pass


@contextmanager
def interrupt_at(point, within=PACKAGE, when=lambda: True):
    """Yields a list that is not empty if the code got as far as that point."""
    points, reached = itertools.count(), []

    def profile(frame, event, argument):
        is_a_point = event in ("call", "c_return") and frame.f_code.co_filename.startswith(within)
        if is_a_point and when() and next(points) == point:
            reached.append(frame.f_code.co_name)
            raise Interrupt

    sys.setprofile(profile)
    try:
        yield reached
    except Interrupt:
        pass
    finally:
        sys.setprofile(None)


def timeline(limiter, clock):
    """The usage of each limit, second by second, as it expires."""
    seen = []
    for _ in range(12):
        seen.append(tuple(usage.used for usage in limiter.usage("k").values()))
        clock.advance(1)
    return tuple(seen)


ADJUSTMENTS = {
    "settle an old call": lambda limiter, permits: limiter.settle(permits[5].ticket, 0),
    "settle the last call": lambda limiter, permits: permits[-1].settle(0),
    "refund": lambda limiter, permits: limiter.refund("k", cost=9),
}


@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_an_adjustment_of_two_logs_is_made_whole_or_not_at_all(name):
    outcomes = Counter()
    for point in itertools.count():
        clock = ManualClock()
        limits = [SlidingWindowLog(99, 10), SlidingWindowLog(99, 11)]
        limiter, permits = Limiter(limits, MemoryBackend(clock=clock), name="n"), []
        for _ in range(8):
            clock.advance(1)
            permits.append(limiter.acquire("k", cost=2))
        permits[3].settle(1)
        with interrupt_at(point) as reached:
            ADJUSTMENTS[name](limiter, permits)
        outcomes[timeline(limiter, clock)] += 1
        if not reached:
            break
    assert len(outcomes) == 2 and min(outcomes.values()) > 1


@pytest.mark.parametrize("seconds", [0, 60], ids=["evicting", "sweeping"])
def test_a_full_store_loses_track_of_no_key(seconds):
    for point in itertools.count():
        clock = ManualClock()
        backend = MemoryBackend(max_keys=6, clock=clock)
        limiter = Limiter("2/s", backend, name="n")
        for key in "aabbcdef":
            limiter.try_acquire(key)
        clock.advance(seconds)
        with interrupt_at(point) as reached:
            limiter.try_acquire("g")
        assert [bool(limiter.try_acquire("h")) for _ in range(3)] == [True, True, False], reached
        for _ in range(3):
            clock.advance(60)
            limiter.peek()
        assert len(backend) == 0, reached
        if not reached:
            break
    assert point > 20


async def test_the_other_waiters_are_served_wherever_one_is_interrupted():
    """The interrupt comes as it joins, is refused, asks again, is admitted or leaves."""
    test = asyncio.current_task()

    def in_a_waiter():
        return asyncio.current_task() not in (test, None)

    for point in itertools.count():
        clock = ManualClock()
        limiter = AsyncLimiter(TokenBucket(1, 1), MemoryBackend(clock=clock), name="n")
        await limiter.acquire("k")
        tasks = [asyncio.create_task(limiter.acquire("k")) for _ in range(2)]
        with interrupt_at(point, f"{PACKAGE}/_engine/waiting/", when=in_a_waiter) as reached:
            for _ in range(8):  # long enough for any claim that it leaves behind to lapse
                await idle()
                check(limiter._engine.scheduler._queues)
                clock.advance(0.5)
        assert all(task.done() for task in tasks), reached
        errors = [type(task.exception()) for task in tasks if task.exception()]
        assert errors in ([], [Interrupt]), reached
        assert limiter.waiters == 0, reached
        if not reached:
            break
    assert point > 200
