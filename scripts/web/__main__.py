"""Measure the web integrations. The pages that get the tables give the method."""

import argparse

from scripts.benchmark import report
from scripts.benchmark.worker import ROOT
from scripts.web import adaptive, drf_overhead, flask_overhead, llm_overhead, overhead, sdk
from tests.support.servers import Server

DOCS = ROOT / "docs"
PICTURES = DOCS / "images"
SECTIONS = {
    "overhead": (overhead.measure, DOCS / "benchmarks.md"),
    "flask": (flask_overhead.measure, DOCS / "benchmarks.md"),
    "drf": (drf_overhead.measure, DOCS / "benchmarks.md"),
    "adaptive": (adaptive.measure, DOCS / "adaptive.md"),
    "llm": (llm_overhead.measure, DOCS / "calling.md"),
    "openai": (sdk.measure, DOCS / "calling.md"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.web", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--write", action="store_true", help="update the tables and the picture in docs/")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")

    if args.write:
        PICTURES.mkdir(exist_ok=True)
    for name in args.sections or SECTIONS:
        measure, page = SECTIONS[name]
        print(f"## {name}\n", flush=True)
        with Server() as server:
            parts = measure(server.url, PICTURES if args.write else None)
            text = "\n\n".join([*parts, f"*{report.machine(server.url)}*"])
        print(text, end="\n\n", flush=True)
        if args.write:
            page.write_text(report.rewrite(page.read_text("utf-8"), name, text), "utf-8")


if __name__ == "__main__":
    main()
