"""Who gets what when many wait, under each algorithm. Each case gives rows of one table."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from urllib.parse import urlsplit

from tests.support.proxy import Proxy

from . import fleet, pictures
from .contenders import ALGORITHMS, Rule
from .fleet import Node, Record, Tasks, longest_gap
from .race import Options
from .report import table

Rows = Iterator[list[str]]

# Each tenant's tasks in one process, and in how many processes it has them.
TENANTS = [
    (Tasks("A", 50, tenant="A", cost=1, weight=1), 3),
    (Tasks("B", 4, tenant="B", cost=5, weight=1), 1),
    (Tasks("C", 10, tenant="C", cost=2, weight=2), 2),
]


def fairness(url: str, options: Options) -> Iterator[str]:
    yield "This library alone"
    cases = crowded, tenants, urgent, distant, killed
    rows = [row for case in cases for row in case(url, options)]
    yield table(["", *map(ALGORITHMS.get, options.algorithms)], rows)
    if options.pictures:
        pictures.tenants(comings_and_goings(url, 200), options.pictures / "tenants.png")


def crowded(url: str, options: Options) -> Rows:
    processes, rate, seconds, records = 100, 500, scaled(60, options), []
    for algorithm in options.algorithms:
        nodes = [node(algorithm, rate, [Tasks(n, 3)]) for n in range(processes)]
        records.append(fleet.run([nodes[first::4] for first in range(4)], url, seconds)[algorithm])
    yield ["100 processes at 500 a second: used", *(used(each, rate * seconds) for each in records)]
    yield [
        f"Turns of each in {seconds} s, where {rate * seconds // processes} is fair",
        *(span(each.costs()[n] for n in range(processes)) for each in records),
    ]


def tenants(url: str, options: Options) -> Rows:
    processes = [[tasks] for tasks, count in TENANTS for _ in range(count)]
    costs = [each.costs() for each in side_by_side(processes, 200, url, options, 8)]
    yield [
        "Tenants of weights 1, 1 and 2: % of the cost",
        *(", ".join(f"{100 * c[name] / c.total():.0f}" for name in "ABC") for c in costs),
    ]


def urgent(url: str, options: Options) -> Rows:
    def median_wait(record: Record) -> str:
        waits = [turn.waited for turn in record.turns if turn.label == "urgent"]
        return f"{1_000 * median(waits):.0f} ms" if waits else "not served"

    processes = [[Tasks("batch", 200)], [Tasks("urgent", 1, priority=1, pause=0.23)]]
    records = side_by_side(processes, 100, url, options, 8)
    yield ["An urgent call behind 200 others: median wait", *map(median_wait, records)]


def distant(url: str, options: Options) -> Rows:
    with Proxy(urlsplit(url).port, delay=0.12) as proxy:
        records = side_by_side([[Tasks("all", 100)]], 100, proxy.url, options, 5)
    yield ["120 ms from Redis: used", *(used(each, 100 * scaled(5, options)) for each in records)]


def killed(url: str, options: Options) -> Rows:
    # An urgent call for a whole limit is the most that one process can hold the others up by.
    kill_at, seconds = 0.25, scaled(4, options)
    victim = Tasks("victim", 1, cost=100, priority=1, joins=kill_at - 0.2)
    records = side_by_side([[Tasks("others", 50)]] * 3 + [[victim]], 100, url, options, 4, kill_at)
    gaps = (longest_gap([turn.at for turn in each.turns], kill_at, seconds) for each in records)
    yield ["A waiter for a whole limit is killed: longest pause", *(f"{gap:.1f} s" for gap in gaps)]


def comings_and_goings(url: str, rate: int) -> dict[str, list[float]]:
    """The cost of each tenant in each second, as B and C join and then A leaves."""
    seconds, changes = 16, {"A": {"leaves": 10}, "B": {"joins": 3}, "C": {"joins": 6}}
    hosts = [
        [node("token", rate, [tasks._replace(**changes[tasks.tenant])])]
        for tasks, count in TENANTS
        for _ in range(count)
    ]
    costs = {tasks.label: [0.0] * seconds for tasks, _ in TENANTS}
    for turn in fleet.run(hosts, url, seconds)["token"].turns:
        costs[turn.label][int(turn.at)] += turn.cost
    return {describe(tasks, count): costs[tasks.label] for tasks, count in TENANTS}


def describe(tasks: Tasks, processes: int) -> str:
    where = "one process" if processes == 1 else f"{processes} processes"
    return (
        f"{tasks.label}: weight {tasks.weight}, cost {tasks.cost}, "
        f"{tasks.count * processes} tasks in {where}"
    )


def node(algorithm: str, rate: int, tasks: Sequence[Tasks]) -> Node:
    return Node(algorithm, {"rate": Rule(algorithm, rate, 1)}, tasks)


def side_by_side(
    processes: Sequence[Sequence[Tasks]],
    rate: int,
    url: str,
    options: Options,
    seconds: int,
    kill_at: float | None = None,
) -> list[Record]:
    """Run all algorithms at once, for a light case: each process has a node for each of them."""
    hosts = [[node(each, rate, tasks) for each in options.algorithms] for tasks in processes]
    return [*fleet.run(hosts, url, scaled(seconds, options), kill_at=kill_at).values()]


def scaled(seconds: int, options: Options) -> int:
    """A case's length grows with `--seconds`, and stays a whole number of windows."""
    return max(1, round(seconds * options.seconds / Options().seconds))


def used(record: Record, allowed: int) -> str:
    return f"{record.costs().total() / allowed:.1%}"


def span(values: Iterable[int]) -> str:
    ordered = sorted(values)
    return f"{ordered[0]} to {ordered[-1]}"
