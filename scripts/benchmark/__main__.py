"""Run benchmarks and print their tables. docs/benchmarks.md gives the method."""

import argparse
import sys
import time

from tests.support.servers import Server

from . import bare, memory, overrides, report, rules, slots, small, speed, sql, verbs, waiting
from .contenders import ALGORITHMS
from .race import Options

SECTIONS = {
    section.__name__: section
    for section in (
        speed.speed,
        rules.rules,
        sql.sql,
        bare.bare,
        small.small,
        verbs.verbs,
        overrides.overrides,
        memory.memory,
        waiting.waiting,
        slots.slots,
    )
}
_ALL_CASES = rules.RULES, verbs.USES, *(each.CASES for each in (speed, sql, waiting, slots))
CASES = list(dict.fromkeys(case for cases in _ALL_CASES for case in cases))


def parse(argv: list[str] | None) -> tuple[list[str], Options]:
    usual = Options()
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--algorithm", action="append", choices=ALGORITHMS, help="only this one; may be repeated")
    add("--case", action="append", choices=CASES, help="the same, in sections that have cases")
    add("--rounds", type=int, default=usual.rounds, help="turns for each (default: %(default)s)")
    add("--seconds", type=float, default=usual.seconds, help="of a turn (default: %(default)s)")
    add("--alone", action="store_true", help="leave the peers out")
    add("--write", action="store_true", help="update docs/benchmarks.md and its pictures")
    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not (args.rounds >= 1 and 0.01 <= args.seconds <= 60):
        parser.error(
            "--rounds is 1 or more and --seconds from 0.01 to 60, "
            f"not {args.rounds} and {args.seconds}"
        )
    if args.write and (args.algorithm or args.case or args.alone):
        parser.error("--write records whole tables, so it takes no --algorithm, --case or --alone")
    return args.sections or list(SECTIONS), Options(
        rounds=args.rounds,
        seconds=args.seconds,
        algorithms=args.algorithm or usual.algorithms,
        cases=args.case or usual.cases,
        alone=args.alone,
        pictures=report.PAGE.parent / "images" if args.write else None,
    )


def main(argv: list[str] | None = None) -> None:
    sections, options = parse(argv)
    for name in sections:
        print(f"## {name}\n", flush=True)
        start = time.monotonic()
        with Server() as server:
            text = "\n\n".join(SECTIONS[name](server.url, options))
            machine = report.machine(server.url)
        print(text, end="\n\n", flush=True)
        print(f"({name} took {time.monotonic() - start:.0f} s)\n", file=sys.stderr)
        if options.pictures:
            report.record(name, text, machine)
    print(machine)


if __name__ == "__main__":
    main()
