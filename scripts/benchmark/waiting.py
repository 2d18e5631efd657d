"""Waiting across processes: the cases of the section, and those that run beside the peers."""

from collections.abc import Iterator, Sequence
from itertools import chain

from . import crowds, fairness
from .contenders import GCRA, OURS, PYRATE, Rule
from .crowds import Callers
from .race import Options
from .report import table

CAN_WAIT = [OURS, GCRA, PYRATE]
PACED = Rule("leaky", 1_000, 1)
SECONDS = 4


def waiting(url: str, options: Options) -> Iterator[str]:
    for case in options.chosen(CASES):
        title, *parts = CASES[case](url, options)
        yield f"{title}:"
        yield from parts


def peers(url: str, options: Options) -> Iterator[str]:
    yield "Four processes with 200 waiters each, paced at 1,000 a second, beside the peers"
    columns = []
    for contender in options.entrants(CAN_WAIT):
        each, calls = crowds.run([Callers(contender, PACED, 200)] * 4, url, SECONDS)
        instants = merged(each)
        share = len(instants) / (PACED.limit * SECONDS)
        ahead = max(n - instant * PACED.limit for n, instant in enumerate(instants))
        parts = sorted(len(process) / len(instants) for process in each)
        columns.append([
            contender.name,
            f"{share:.1%}",
            f"{max(ahead, 0):.1f}",
            f"{parts[0]:.0%} to {parts[-1]:.0%}",
            f"{calls / len(instants):.2f}",
        ])  # fmt: skip
    labels = [
        "Measure",
        "Share of the rate",
        "Most admissions ahead of the rate",
        "Each process's part",
        "Backend calls an admission",
    ]
    head, *rows = zip(labels, *columns, strict=True)
    yield table(head, rows)


def heavy(url: str, options: Options) -> Iterator[str]:
    yield "One waiter needs a whole bucket, while three processes keep sending calls of cost 1"
    bucket, joins, patience = Rule("token", 100, 1), 0.5, 3
    contenders = options.entrants(CAN_WAIT)
    rows = []
    for title, polls in ("wait", False), ("ask every millisecond", True):
        rows.append([title])
        for contender in contenders:
            light = Callers(contender, bucket, 1 if polls else 10, polls=polls)
            whole = Callers(contender, bucket, 1, cost=bucket.capacity, joins=joins)
            served = crowds.run([light] * 3 + [whole], url, joins + patience).admissions[-1]
            wait = served[0] - joins if served else None
            rows[-1].append(f"{wait:.2f} s" if wait else f"not in {patience} s")
    yield table(["Light calls", *(c.name for c in contenders)], rows)


def merged(processes: Sequence[Sequence[float]]) -> list[float]:
    return sorted(chain.from_iterable(processes))


CASES = {"peers": peers, "heavy": heavy, "fairness": fairness.fairness}
