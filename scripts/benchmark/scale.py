"""A million keys against 100,000: the rate, and the longest pause."""

import time
from collections.abc import AsyncIterator, Iterator

from redis import Redis

from . import load
from .contenders import Calls, Rule, our_limiter
from .race import Options
from .report import table
from .worker import Worker

SIZES = 100_000, 1_000_000
SAMPLE = 100_000
STRIDE = 7_919  # a prime, so that neighbours in time are far apart in memory


async def phases(url: str | None, keys: int) -> AsyncIterator[dict[str, tuple[float, float]]]:
    """A job: yield the calls a second and the longest call of each phase."""
    skipped = 0
    clock = {} if url else {"clock": lambda: time.time() + skipped}
    calls = Calls(our_limiter(Rule("token", 100, 86_400).strategy(), url, **clock).try_acquire)

    async def timed(numbers: range | Iterator[int]) -> tuple[float, float]:
        start = time.perf_counter()
        seconds = await load.durations(calls, load.user_keys(numbers), 64 if url else 1)
        return len(seconds) / (time.perf_counter() - start), max(seconds)

    await timed(range(100))
    results = {
        "adding the keys": await timed(range(keys)),
        "calling live keys": await timed(n * STRIDE % keys for n in range(SAMPLE)),
    }
    if not url:
        skipped = 86_400
        results["new keys, once all have expired"] = await timed(range(keys, 2 * keys))
    yield results


def scale(url: str, options: Options) -> Iterator[str]:
    def measure(store: str | None, keys: int) -> dict[str, tuple[float, float]]:
        with Redis.from_url(url, socket_timeout=60) as client, Worker(phases, store, keys) as job:
            client.flushall()
            results: dict[str, tuple[float, float]] = job.step()
            client.flushall()
        return results

    rows = []
    for where, store in ("In process", None), ("Redis, 64 tasks", url):
        small, large = (measure(store, keys) for keys in SIZES)
        for phase in small:
            (rate, pause), (large_rate, large_pause) = small[phase], large[phase]
            rates = [f"{rate:,.0f}", f"{large_rate:,.0f}", f"{large_rate / rate:.0%}"]
            rows.append([where, phase, *rates, f"{pause * 1e3:.1f} / {large_pause * 1e3:.1f}"])
    sizes = [f"Calls/s, {keys:,} keys" for keys in SIZES]
    yield table(["Where", "Phase", *sizes, "Share", "Longest call in ms, small / large"], rows)
