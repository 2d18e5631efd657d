"""Contenders take turns at one load, each in its own process, and get their medians."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from redis import Redis

from . import load
from .contenders import ALGORITHMS, Contender, Rule
from .worker import Worker


class Options(NamedTuple):
    rounds: int = 5
    seconds: float = 0.25
    algorithms: Sequence[str] = tuple(ALGORITHMS)
    cases: Sequence[str] = ()
    alone: bool = False  # leave the peers out
    pictures: Path | None = None  # where to draw them

    def entrants(self, contenders: Sequence[Contender]) -> list[Contender]:
        return [each for each in contenders if not (self.alone and each.peer)]

    def chosen(self, cases: Collection[str]) -> list[str]:
        """Those of the cases that were asked for, or all of them if none was."""
        return [case for case in cases if case in self.cases] or list(cases)


class Turn(NamedTuple):
    rate: float  # decisions a second
    cpu: float  # seconds of Redis CPU for each decision
    admitted: float  # as a share of the calls


class Result(NamedTuple):
    name: str
    turns: Sequence[Turn]

    @property
    def median(self) -> Turn:
        return Turn(*map(median, zip(*self.turns, strict=True)))

    @property
    def rate(self) -> float:
        return self.median.rate

    def over(self, other: "Result") -> float:
        """The median of each round's ratio, which a machine that changes speed disturbs least."""
        rounds = zip(self.turns, other.turns, strict=True)
        return float(median(a.rate / b.rate for a, b in rounds))


def roomy(algorithm: str, options: Options) -> Rule:
    """A limit that admits every call of a race, and keeps each key's usage until its next call."""
    room = 1_000_000 * math.ceil((options.rounds + 2) * options.seconds / 2)
    if algorithm == "token":
        return Rule(algorithm, 1_000, 3_600, burst=room)
    if algorithm == "leaky":  # it admits only when the last call has left nothing behind
        return Rule(algorithm, 10_000, 1)
    return Rule(algorithm, room, 3_600)


def race(
    contenders: Sequence[Contender],
    rule: Any,
    options: Options,
    *,
    url: str | None = None,
    servers: Sequence[str] = (),
    tasks: int = 1,
    keys: int = 1_000,
    count: Callable[..., Any] = load.count,
) -> list[Result]:
    """Race through `url`, or in process. `servers` are the URLs behind it, if it isn't one.

    `rule` is what each contender is built from: usually a `Rule`.

    A contender that denies over 1% of the calls stops the benchmark.
    """
    contenders = options.entrants(contenders)
    with ExitStack() as stack:
        nodes = [stack.enter_context(Redis.from_url(u)) for u in servers or filter(None, [url])]
        for node in nodes:
            node.flushall()
        workers = [
            stack.enter_context(Worker(load.turns, each, rule, url, keys, tasks, peer=each.peer))
            for each in contenders
        ]
        for worker in workers:
            worker.step()
        rounds = [
            [turn(worker, nodes, options.seconds, count) for worker in workers]
            for _ in range(options.rounds)
        ]
        results = [
            Result(contender.name, turns)
            for contender, *turns in zip(contenders, *rounds, strict=True)
        ]
        for result in results:
            if (share := result.median.admitted) < 0.99:
                raise RuntimeError(f"{result.name} admitted {share:.0%} under {rule}")
        return results


def turn(worker: Worker, nodes: Sequence[Redis], seconds: float, count: Callable[..., Any]) -> Turn:
    before = cpu_seconds(nodes)
    calls, denied, elapsed = worker.step((count, seconds))
    return Turn(calls / elapsed, (cpu_seconds(nodes) - before) / calls, 1 - denied / calls)


def cpu_seconds(nodes: Sequence[Redis]) -> float:
    cpus = [node.info("cpu") for node in nodes]
    return sum(cpu["used_cpu_sys"] + cpu["used_cpu_user"] for cpu in cpus)


def rival(results: Sequence[Result]) -> Result:
    """The fastest after the first, who is its own rival if it ran alone."""
    return min(results[1:] or results, key=results[0].over)
