"""Run benchmarks and print their tables. docs/benchmarks.md gives the method."""

import argparse
import sys
import time

from tests.support.servers import Server

from . import (
    blocking,
    bursts,
    forms,
    log,
    lone,
    memory,
    overrides,
    queue,
    release,
    report,
    rules,
    scale,
    slots,
    small,
    speed,
    sql,
    stalls,
    tiers,
    waiting,
)
from .contenders import ALGORITHMS
from .race import Options

SECTIONS = {
    section.__name__: section
    for section in (
        rules.rules,
        speed.speed,
        blocking.blocking,
        small.small,
        rules.lone_rules,
        lone.lone,
        lone.bare,
        forms.verbs,
        forms.forms,
        tiers.tiers,
        overrides.overrides,
        speed.floor,
        speed.delay,
        speed.cluster,
        speed.proxy,
        sql.sql,
        sql.sql_scale,
        memory.memory,
        scale.scale,
        log.log,
        waiting.waiting,
        queue.queue,
        stalls.stalls,
        bursts.bursts,
        slots.slots,
        release.release,
    )
}
_ALL_CASES = rules.RULES, *(each.CASES for each in (speed, blocking, sql, waiting, slots, release))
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
            parts = [*SECTIONS[name](server.url, options), f"*{report.machine(server.url)}*"]
        text = "\n\n".join(parts)
        print(text, end="\n\n", flush=True)
        print(f"({name} took {time.monotonic() - start:.0f} s)\n", file=sys.stderr)
        if options.pictures:
            page = report.rewrite(report.PAGE.read_text(encoding="utf-8"), name, text)
            report.PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
