"""Decisions a second under one plain limit, beside the fastest peer that has the algorithm."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import mean
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.hosts import Twemproxy
from tests.support.proxy import Proxy
from tests.support.servers import Cluster

from . import load
from .contenders import (
    ALGORITHMS,
    LIMITS,
    OURS,
    PEERS,
    Contender,
    behind_twemproxy,
    with_sync_forms,
)
from .race import Options, Result, race, rival, roomy
from .report import micros, table, times


class Case(NamedTuple):
    title: str
    store: str = "redis"
    callers: int = 1
    blocks: bool = False  # The callers are threads, not tasks.


CASES = {
    "task": Case("Redis, 1 task"),
    "thread": Case("Redis, 1 thread", blocks=True),
    "tasks": Case("Redis, 64 tasks", callers=64),
    "threads": Case("Redis, 32 threads", callers=32, blocks=True),
    "delay": Case("1 ms away, 1 task", "delay"),
    "delay-tasks": Case("1 ms away, 64 tasks", "delay", 64),
    "cluster": Case("Cluster, 64 tasks", "cluster", 64),
    "proxy": Case("twemproxy, 64 tasks", "proxy", 64),
    "process": Case("In process, async", "process"),
    "process-thread": Case("In process, blocking", "process", blocks=True),
}


@contextmanager
def started(store: str, url: str) -> Iterator[tuple[str | None, list[str]]]:
    """The URL to call, and those of the servers behind it."""
    if store == "delay":
        with Proxy(urlsplit(url).port, delay=0.001) as proxy:
            yield proxy.url, [url]
    elif store in ("cluster", "proxy"):
        with Cluster(nodes=3) if store == "cluster" else Twemproxy() as host:
            yield host.url, [server.url for server in host.servers]
    else:
        yield (None, []) if store == "process" else (url, [url])


def lineup(
    case: Case, ours: Contender, peers: Sequence[Contender], servers: Sequence[str] = ()
) -> list[Contender]:
    if case.blocks:
        return [each.using(sync=True) for each in (ours, *peers)]
    if case.store == "process":
        peers = with_sync_forms(peers)
    elif case.store == "cluster":
        peers = [peer for peer in peers if peer is LIMITS]
    elif case.store == "proxy":
        peers = [Contender(p.name, behind_twemproxy).using(peer=p, servers=servers) for p in peers]
    return [ours, *peers]


def rate_and_ratio(results: Sequence[Result]) -> str:
    us, peer = results[0], rival(results)
    return f"{us.rate:,.0f}" + ("" if peer is us else f" ({times(us.over(peer))})")


def speed(url: str, options: Options) -> Iterator[str]:
    rows = []
    for case in map(CASES.get, options.chosen(CASES)):
        with started(case.store, url) as (address, servers):
            races = [
                race(
                    lineup(case, OURS, PEERS[algorithm], servers),
                    roomy(algorithm, options),
                    options,
                    url=address,
                    servers=servers,
                    tasks=case.callers,
                    keys=100 if (case.store, case.callers) == ("delay", 1) else 1_000,
                    count=load.count_in_threads if case.blocks else load.count,
                )
                for algorithm in options.algorithms
            ]
        pairs = [(each[0].median.cpu, rival(each).median.cpu) for each in races if len(each) > 1]
        cpu = " / ".join(micros(mean(side)) for side in zip(*pairs, strict=True)) if servers else ""
        rows.append([case.title, *map(rate_and_ratio, races), cpu])
    yield table(["Case", *map(ALGORITHMS.get, options.algorithms), "Redis's µs"], rows)
