from contextlib import AsyncExitStack

import pytest

from distlimit_async import AsyncLimiter, CalendarWindow
from tests.support.stores import backend_on
from tests.waiting.conftest import crowd, invariants  # noqa: F401

PLAN = {"burst": "10/minute", "quota": CalendarWindow(100, "month")}


@pytest.fixture
async def elsewhere(store, backend, clock):
    """Builds a limiter as a new process would: on the same store, with nothing known of it."""
    async with AsyncExitStack() as stack:

        def build(limits, name="test", **options):
            own = backend if store is None else backend_on(store, clock=clock)
            stack.push_async_callback(own.aclose)
            return AsyncLimiter(limits, own, name=name, **options)

        yield build


async def capacities(limiter, key="k"):
    """Those that a decision shows, which `usage` must agree with."""
    decided = {name: each.capacity for name, each in (await limiter.peek(key)).limits.items()}
    used = {name: each.capacity for name, each in (await limiter.usage(key)).items()}
    assert {name: 10**12 if n is None else n for name, n in used.items()} == decided
    return tuple(used.values())


async def scanned(limiter):
    found = [(key, usage) async for key, usage in limiter.scan()]
    assert len(dict(found)) == len(found)
    return {key: tuple(each.used for each in usage.values()) for key, usage in found}
