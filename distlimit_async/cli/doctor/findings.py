"""What a check finds, and the checks that every store gets."""

import statistics
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Literal, NamedTuple

from distlimit_async import LimiterError
from distlimit_async.backends.base import Backend
from distlimit_async.cli.doctor.trial import try_calls

_SLOW = 0.010  # seconds for a round trip
_PINGS = 9


class Result(NamedTuple):
    """One check of one server. `mend` says how to fix it. The names are the keys of `--json`."""

    check: str
    status: Literal["ok", "unknown", "warning", "failed"]
    found: str
    mend: str = ""


Findings = dict[str, list[Result]]  # by server


async def round_trip(ping: Callable[[], Awaitable[object]]) -> Result:
    times = []
    for _ in range(_PINGS):
        started = perf_counter()
        await ping()
        times.append(perf_counter() - started)
    median = statistics.median(times)
    found = f"{median * 1000:.2f} ms, the median of {_PINGS}"
    if median > _SLOW:
        mend = "every decision waits this long; move the server nearer, or look at its load"
        return Result("round trip", "warning", found, mend)
    return Result("round trip", "ok", found)


async def decision(backend: Backend, namespace: str, mend: str) -> Result:
    """Make real calls, and count them."""
    try:
        is_exact, found = await try_calls(backend, namespace)
    except LimiterError as error:
        is_exact, found = False, str(error)
    return (
        Result("decision", "ok", found) if is_exact else Result("decision", "failed", found, mend)
    )
