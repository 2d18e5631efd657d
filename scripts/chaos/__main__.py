"""Load seven stores from four processes, and break them one fault at a time.

faults.py has the stores and their faults, and load.py the calls. A *meter* is a key that one caller
charges under a limit that never binds. At the end, any more than its calls can have cost is a
double charge, and any less was lost. A caller takes a new meter after an outage, which leaves its
last calls in doubt. A *shared* key is called beyond its limit by two processes, and any admission
over that limit is an excess.

The status is 1 if any of this fails, beyond what a failover can lose:

- Each meter holds every admitted call, and every settled total, once.
- No shared key has an excess. The order of waiters is not checked.
- No job begins while all the slots are taken. A slot is free as soon as `release` returns, unless
  that logged an outage, and none is in use a lease and a timeout after the load stops.
- Each kind of call is answered.
- In a run of five minutes or more, no process grows by a tenth from the second quarter to the last,
  in resident size or in Python's allocations. The first grows with what `malloc` keeps, and the
  second with the cluster's map, up to a range for each of the 16,384 hash slots.

Recovery runs from the moment that the server works again until the last bulk caller has had an
answer. tests/test_chaos.py runs the same load on limiters with planted faults.
"""

import argparse
import math
import random
import sys
import time

from scripts.benchmark import report
from scripts.chaos.faults import Site
from scripts.chaos.load import KINDS
from scripts.chaos.processes import loaded
from scripts.chaos.tally import Tally, fastest_growing

CALM = 1.0  # seconds after each fault


def run(seed, decisions, seconds, most_seconds):
    """Go through every fault in random order, again and again. Returns violations and a table."""
    dice, tally = random.Random(seed), Tally()
    with Site(dice) as site:
        urls = site.start()
        started = time.time()
        with loaded(urls, tally, seed) as check_processes:
            while True:
                for store, fault in dice.sample(faults := site.faults(), len(faults)):
                    start, recovery = time.time(), fault()
                    tally.faults[store].append((start, time.time(), recovery))
                    time.sleep(CALM)
                    check_processes()
                done, elapsed = sum(tally.decisions[each] for each in urls), time.time() - started
                print(f"{done:,} decisions in {elapsed:.0f} s", file=sys.stderr)
                if (done >= decisions and elapsed >= seconds) or elapsed >= most_seconds:
                    break
        results, jobs, violations = {}, {}, []
        for store, url in urls.items():
            results[store] = tally.result(store, url, site.failovers[store])
            jobs[store] = tally.jobs(store, site.failovers[store])
            violations += tally.violations(store, results[store], jobs[store])
        if tally.has_grown():
            violations.append("a process's memory has grown")
        return violations, describe(results, jobs, tally, seed, elapsed)


def describe(results, jobs, tally, seed, seconds):
    def row(store):
        result, slots = results[store], jobs[store]
        counts = (
            *(result.decisions, result.faults, result.double_charges),
            *(slots.excess + slots.excess_in_failovers, slots.unfreed + slots.leaked),
            *(result.excess, sum(result.excess_in_failovers), result.lost),
        )
        return [store, *(f"{count:,}" for count in counts), f"{result.recovery:.2f}"]

    head = [
        *("Store", "Decisions", "Faults", "Double charges", "Slots held twice", "Slots leaked"),
        *("Excess", "Excess in failovers", "Cost lost", "Longest recovery, s"),
    ]
    kinds = (
        f"{title}: {sum(tally.calls[store, kind] for store in results):,}."
        for kind, title in KINDS.items()
    )
    sizes = ", ".join(f"{size / 2**20:.0f}" for size in fastest_growing(tally.sizes))
    return (
        f"{report.table(head, map(row, results))}\n\n"
        f"Seed {seed}: {tally.decisions.total():,} decisions in {seconds:,.0f} s. "
        f"{' '.join(kinds)} The process that grew most had {sizes} MiB in the run's four quarters."
    )


def main():
    parser = argparse.ArgumentParser("python -m scripts.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="of the faults' order (default: %(default)s)")
    add("--decisions", type=int, default=1_000_000, help="at least (default: %(default)s)")
    add("--seconds", type=float, default=0, help="at least (default: %(default)s)")
    add("--most-seconds", type=float, default=math.inf, help="begin no round of faults after this")
    add("--write", action="store_true", help="update docs/benchmarks.md")
    args = parser.parse_args()
    violations, text = run(args.seed, args.decisions, args.seconds, args.most_seconds)
    print(text)
    if args.write:
        page = report.rewrite(report.PAGE.read_text("utf-8"), "chaos", text)
        report.PAGE.write_text(page, "utf-8")
    sys.exit("\n".join(violations) or 0)


if __name__ == "__main__":
    main()
