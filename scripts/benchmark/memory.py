"""Bytes for each key and for each log entry, in Redis and in process."""

import gc
import time
import tracemalloc
from collections.abc import AsyncIterator, Iterator

from redis import Redis

from . import load
from .contenders import ALGORITHMS, OURS, PEERS, Contender, Rule
from .race import Options
from .report import table
from .worker import Worker

CALLS = 10_000


async def fill(contender: Contender, rule: Rule, url: str | None, keys: int) -> AsyncIterator[int]:
    """A job: make the calls, and in process yield the bytes that they left behind."""
    calls = await contender.build(rule, url)
    if not url:
        await calls.decide("warm-up")
        tracemalloc.start()
    names = load.user_keys(10_000 + n % keys for n in range(CALLS))
    # With one task for a key, no two entries of its log share an instant.
    if denied := (await load.count(calls, names, min(keys, 16) if url else 1)).denied:
        raise RuntimeError(f"{contender.name} denied {denied} calls under {rule}")
    gc.collect()
    yield tracemalloc.get_traced_memory()[0]


def bytes_a_call(contender: Contender, rule: Rule, url: str | None, keys: int) -> float:
    with Worker(fill, contender, rule, url, keys, peer=contender.peer) as worker:
        in_process = worker.step()
    return (flush(url) if url else in_process) / CALLS


def flush(url: str) -> int:
    """Empty the server, and say how many bytes that freed."""
    time.sleep(0.25)  # for it to finish rehashing and drop closed connections
    with Redis.from_url(url) as client, client.pipeline() as steps:
        before, _, after = steps.info("memory").flushall().info("memory").execute()
    return int(before["used_memory"] - after["used_memory"])


def memory(url: str, options: Options) -> Iterator[str]:
    def row(what: str, rule: Rule, keys: int) -> list[str]:
        contenders, cells = options.entrants([OURS, *PEERS[rule.algorithm]]), [what]
        for store in url, None:
            ours, *peers = (bytes_a_call(each, rule, store, keys) for each in contenders)
            cells.append(f"{ours:,.0f}" + (f" ({min(peers):,.0f})" if peers else ""))
        return cells

    flush(url)
    rows = [row(f"{ALGORITHMS[a]} key", Rule(a, 100, 3_600), CALLS) for a in options.algorithms]
    if "log" in options.algorithms:
        rows.append(row("Log entry", Rule("log", CALLS, 3_600), 10))
    yield table(["Bytes", "In Redis", "In process"], rows)
