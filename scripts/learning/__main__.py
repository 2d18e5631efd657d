"""Measure `LearnedRate` against hidden limits. docs/benchmarks.md gives the method."""

import argparse
import itertools
from multiprocessing import Pool

from scripts.benchmark import pictures, report
from scripts.learning import nginx, simulation
from scripts.learning.hidden import KINDS, Changing, MinuteWindow
from scripts.learning.simulation import SECONDS, Case

RATES, SLOW_RATES = (20, 100, 1000), (2, 5)
TRIPS, PROCESSES, GUESSES = (0.02, 0.1, 0.5), (1, 8, 50), (0.1, 10)
WAYS = simulation.learned, simulation.adaptive, simulation.backing_off


def cases(kind, rates):
    """Every rate with every round trip and guess. The numbers of processes take turns."""
    grid = itertools.product(enumerate(rates), enumerate(TRIPS), enumerate(GUESSES))
    return [
        Case(kind, rate, trip, PROCESSES[(i + j + k) % 3], guess)
        for (i, rate), (j, trip), (k, guess) in grid
    ]


def worst(outcomes):
    return f"{min(o.used for o in outcomes):.0%}", f"{max(o.refused for o in outcomes):.1%}"


def mean(outcomes):
    used, refused = (sum(each) / len(outcomes) for each in [*zip(*outcomes, strict=True)][:2])
    return f"{used:.0%} / {refused:.1%}"


def simulated():
    alone, compared = [], []
    with Pool() as pool:
        for title, kind in KINDS.items():
            fast, slow = (pool.map(WAYS[0], cases(kind, rates), 1) for rates in (RATES, SLOW_RATES))
            alone.append([title, *worst(fast), *worst(slow)])
            same_work = [Case(kind, 100, trip, n, 0.1) for trip in (0.02, 0.5) for n in PROCESSES]
            compared.append([title, *(mean(pool.map(way, same_work, 1)) for way in WAYS)])
    head = "20 to 1,000 a second: least used", "Most refused", "2 and 5: least used", "Most refused"
    ways = "`LearnedRate`: used / refused", "botocore's adaptive mode", "Backoff alone"
    tables = (
        report.table(["Hidden limit", *h], rows) for h, rows in ((head, alone), (ways, compared))
    )
    return "\n\n".join(tables)


def draw(real, path):
    whole, panels = pictures.figure((11, 3), 1, 3)
    runs = [("nginx, four real processes", real, [nginx.LIMIT] * len(real))]
    for title, kind in (
        ("Simulated: halves, then doubles", Changing),
        ("Simulated: a minute's window", MinuteWindow),
    ):
        rates = simulation.learned(Case(kind, 100, 0.1, 8, 0.1)).rates
        runs.append((title, rates, [*map(kind(100).rate_at, range(SECONDS))]))
    for panel, (title, learned, hidden) in zip(panels, runs, strict=True):
        panel.plot(hidden, color=pictures.GREY, label="hidden limit")
        panel.plot(learned, color=pictures.BLUE, linewidth=1, label="learned rate")
        panel.set(title=title, xlabel="seconds", ylim=(0, 1.6 * max(hidden)))
    panels[0].set_ylabel("calls a second")
    panels[0].legend(frameon=False, loc="lower right")
    whole.savefig(path)


def main():
    parser = argparse.ArgumentParser("python -m scripts.learning", description=__doc__)
    parser.add_argument("part", choices=["simulation", "nginx"])
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    args = parser.parse_args()
    if args.part == "simulation":
        text = simulated()
    else:
        text, rates = nginx.measure()
        if args.write:
            draw(rates, report.PAGE.parent / "images" / "learning.png")
    print(text)
    if args.write:
        page = report.rewrite(report.PAGE.read_text("utf-8"), f"learning {args.part}", text)
        report.PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
