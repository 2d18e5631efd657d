"""A fleet of this library's limiters whose tasks keep calling, and what each of them got.

A *node* has a backend and a limiter of its own, so to Redis it is a process. A *host* is a real
process, which runs one node or several.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

from redis import Redis

from .contenders import Rule
from .crowds import run_until
from .worker import Worker

# Seconds that are not measured. They hold the first burst, and put the measurement's two ends
# in the middle of a window.
WARM_UP = 1.5


class Tasks(NamedTuple):
    """Tasks that each call `acquire` again and again. Their turns are noted under `label`."""

    label: Hashable
    count: int
    key: str | Mapping[str, str] = "key"
    cost: int = 1
    priority: int = 0
    tenant: str | None = None
    weight: float = 1
    pause: float = 0  # between one call's return and the next call
    joins: float = -WARM_UP  # seconds, as are all instants here, from the end of the warm-up
    leaves: float = math.inf


class Node(NamedTuple):
    name: str  # of its limiter: nodes of one name share their counts
    limits: Mapping[str, Rule]
    tasks: Sequence[Tasks]


class Turn(NamedTuple):
    label: Hashable
    cost: int
    at: float
    waited: float


class Record(NamedTuple):
    """What the nodes of one name did after the warm-up."""

    turns: list[Turn]

    def costs(self) -> Counter[Hashable]:
        """The cost admitted, by label."""
        costs: Counter[Hashable] = Counter()
        for turn in self.turns:
            costs[turn.label] += turn.cost
        return costs


async def host(nodes: Sequence[Node], url: str) -> AsyncIterator[list[Record] | None]:
    """A job: connect; then, given a start and a length, yield each node's record."""
    from distlimit_async import AsyncLimiter, RedisBackend

    limiters = []
    for node in nodes:
        backend = RedisBackend(url, timeout=10)
        limits = {name: rule.strategy() for name, rule in node.limits.items()}
        limiters.append(AsyncLimiter(limits, backend, name=node.name))
    await asyncio.gather(*(limiter.peek() for limiter in limiters))
    start, seconds = yield None

    def now() -> float:
        return float(time.time() - start)

    async def keep_calling(limiter: Any, tasks: Tasks, turns: list[Turn]) -> None:
        terms = {"priority": tasks.priority, "tenant": tasks.tenant, "weight": tasks.weight}
        await asyncio.sleep(tasks.joins - now())
        while (called := now()) < tasks.leaves:
            await limiter.acquire(tasks.key, cost=tasks.cost, **terms)
            if 0 <= (at := now()) < seconds:
                turns.append(Turn(tasks.label, tasks.cost, at, at - called))
            await asyncio.sleep(tasks.pause)

    turns: list[list[Turn]] = [[] for _ in nodes]
    callers = [
        keep_calling(limiter, tasks, noted)
        for node, limiter, noted in zip(nodes, limiters, turns, strict=True)
        for tasks in node.tasks
        for _ in range(tasks.count)
    ]
    await run_until(start + seconds, callers)
    yield [*map(Record, turns)]


def run(
    hosts: Sequence[Sequence[Node]], url: str, seconds: int, *, kill_at: float | None = None
) -> dict[str, Record]:
    """Run the hosts side by side, and give a record for each name. `kill_at` kills the last."""
    with Redis.from_url(url) as client, ExitStack() as stack:
        client.flushall()
        workers = [stack.enter_context(Worker(host, nodes, url)) for nodes in hosts]
        for worker in workers:
            worker.send()
        for worker in workers:
            worker.receive()
        start = math.ceil(time.time() + 0.1) + WARM_UP
        for worker in workers:
            worker.send((start, seconds))
        if kill_at is not None:
            time.sleep(start + kill_at - time.time())
            workers.pop().kill()
        records: dict[str, Record] = {}
        for nodes, worker in zip(hosts, workers, strict=False):
            for node, record in zip(nodes, worker.receive(), strict=True):
                records.setdefault(node.name, Record([])).turns.extend(record.turns)
        return records


def longest_gap(instants: Sequence[float], start: float, end: float) -> float:
    inside = [start, *sorted(instant for instant in instants if start < instant < end), end]
    return max(later - earlier for earlier, later in pairwise(inside))
