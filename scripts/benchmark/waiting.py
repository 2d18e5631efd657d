"""Waiting across processes: pacing, fairness, a killed process, and the cost in backend calls."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from . import crowds
from .contenders import GCRA, OURS, PYRATE, Rule
from .crowds import Callers, Users
from .race import Options
from .report import table, verdict

CAN_WAIT = [OURS, GCRA, PYRATE]
PACED = Rule("leaky", 1_000, 1)
SECONDS = 5


def waiting(url: str, options: Options) -> Iterator[str]:
    yield "Four processes with 200 waiters each, paced at 1,000 a second:"
    yield pacing(url, options)
    yield "One waiter needs a whole bucket, while three processes keep sending calls of cost 1:"
    yield heavy(url, options)
    yield "One of four processes gets `kill -9` while it waits:"
    yield killed(url, options)
    yield "200 users, each with a limit of their own, wait on one shared limit of 200 a second:"
    yield shared(url)


def pacing(url: str, options: Options) -> str:
    columns = []
    for contender in options.entrants(CAN_WAIT):
        each, calls = crowds.run([Callers(contender, PACED, 200)] * 4, url, SECONDS)
        instants = merged(each)
        share = len(instants) / (PACED.limit * SECONDS)
        ahead = max(n - instant * PACED.limit for n, instant in enumerate(instants))
        parts = sorted(len(process) / len(instants) for process in each)
        columns.append([
            contender.name,
            verdict(f"{share:.1%}", share >= 0.98),
            verdict(f"{max(ahead, 0):.1f}", ahead <= 0),
            verdict(f"{parts[0]:.0%} to {parts[-1]:.0%}", parts[0] >= 0.2 and parts[-1] <= 0.3),
            verdict(f"{calls / len(instants):.2f}", calls <= 3 * len(instants)),
            f"{busiest_second(instants):,}",
        ])  # fmt: skip
    labels = [
        "Measure (goal)",
        "Share of the rate (98%)",
        "Most admissions ahead of the rate (0)",
        "Each process's part (20% to 30%)",
        "Backend calls an admission (3)",
        "Busiest second as the callers saw it, blur included",
    ]
    head, *rows = zip(labels, *columns, strict=True)
    return table(head, rows)


def heavy(url: str, options: Options) -> str:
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
            text = f"{wait:.2f} s" if wait else f"not in {patience} s"
            rows[-1].append(verdict(text, wait is not None and wait <= 2 * bucket.period))
    return table(["Light calls (goal: 2 s, two refills)", *(c.name for c in contenders)], rows)


def killed(url: str, options: Options) -> str:
    slow, kill_at, seconds = Rule("token", 20, 1, burst=100), 2, 4.5
    rows = []
    for contender in options.entrants(CAN_WAIT):
        whole = Callers(contender, slow, 1, cost=slow.capacity, joins=0.3)
        victims = {"a whole bucket": [Callers(contender, slow, 10)] * 3 + [whole]}
        if not contender.peer:  # the peers book nothing ahead
            victims["paced calls"] = [Callers(contender, PACED, 200)] * 4
        for title, processes in victims.items():
            instants = merged(crowds.run(processes, url, seconds, kill_at=kill_at).admissions)
            before = longest_gap(instants, 0, kill_at)
            after = longest_gap(instants, kill_at, seconds)
            cells = [f"{before:.2f} s", f"{after:.2f} s", verdict("2 s", after <= 2)]
            rows.append([contender.name, title, *cells])
    head = ["Library", "It waited for", "Others' longest pause before", "And after", "Goal"]
    return table(head, rows)


def shared(url: str) -> str:
    rule = Rule("token", 200, 1, burst=10)
    rows = []
    for processes, greedy in (1, False), (4, False), (4, True):
        groups = [Users(rule, range(n, 200, processes), greedy) for n in range(processes)]
        each, calls = crowds.run(groups, url, SECONDS)
        instants = merged(each)
        share = len(instants) / (rule.capacity + rule.limit * SECONDS)
        rows.append([
            str(processes),
            str(processes * greedy),
            verdict(f"{calls / len(instants):.2f}", calls <= 3 * len(instants)),
            verdict(f"{share:.1%}", share >= 0.98),
            f"{longest_gap(instants, 0, SECONDS):.2f} s",
        ])  # fmt: skip
    head = ["Processes", "More users, held up by their own limit", "Backend calls an admission (3)"]
    return table([*head, "Share of the rate (98%)", "Longest pause"], rows)


def merged(processes: Sequence[Sequence[float]]) -> list[float]:
    return sorted(chain.from_iterable(processes))


def longest_gap(instants: Sequence[float], start: float, end: float) -> float:
    inside = [start, *(instant for instant in instants if start < instant < end), end]
    return max(later - earlier for earlier, later in pairwise(inside))


def busiest_second(instants: Sequence[float]) -> int:
    return max(bisect_left(instants, instant + 1) - n for n, instant in enumerate(instants))
