"""Measure the web integrations. docs/benchmarks.md gives the method."""

import argparse

from scripts.benchmark import report
from scripts.web import adaptive, drf_overhead, flask_overhead, llm_overhead, overhead
from tests.support.servers import Server

SECTIONS = {
    "fastapi": overhead.measure,
    "flask": flask_overhead.measure,
    "drf": drf_overhead.measure,
    "adaptive": adaptive.measure,
    "llm": llm_overhead.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.web", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--write", action="store_true", help="update docs/benchmarks.md")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")

    for name in args.sections or SECTIONS:
        with Server() as server:
            text, machine = "\n\n".join(SECTIONS[name](server.url)), report.machine(server.url)
        print(f"## {name}\n\n{text}\n", flush=True)
        if args.write:
            report.record(name, text, machine)
    print(machine)


if __name__ == "__main__":
    main()
