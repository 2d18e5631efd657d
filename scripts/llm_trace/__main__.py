"""Replay a trace of LLM calls through the openai SDK. docs/benchmarks.md gives the method."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path

from scripts.benchmark import report
from scripts.llm_trace import experiment, trace
from scripts.llm_trace.callers import SETUPS
from scripts.llm_trace.provider import Arrival
from tests.support.servers import Server

OURS, COMPARED = ("llm", "headers"), "usage-shared"
SPEEDS = [speed for speed in range(1, 61) if 60 % speed == 0]  # A minute is whole seconds.


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m scripts.llm_trace", description=__doc__)
    add = parser.add_argument
    add("trace", type=Path, help=f"a CSV file with the columns {', '.join(trace.COLUMNS)}")
    add("--setups", nargs="+", choices=SETUPS, default=list(SETUPS), help="(default: all)")
    add(
        "--accounts",
        nargs="+",
        choices=trace.ACCOUNTS,
        help=f"(default: all for ours, else {COMPARED})",
    )
    add("--skip", type=float, default=0, help="minutes of the trace to leave out first")
    add("--minutes", type=float, default=10, help="how much of the trace (default: 10)")
    add("--speed", type=int, choices=SPEEDS, default=20, help="(default: 20)")
    add("--logs", type=Path, help="keep each run's log in this folder, and reuse those there")
    add("--write", action="store_true", help="update docs/benchmarks.md")
    args = parser.parse_args(arguments)
    try:
        calls = trace.read(args.trace, args.minutes, args.skip)
    except (OSError, ValueError) as error:
        parser.error(f"cannot replay {args.trace}: {error}")
    quota = trace.quota_for(calls, args.speed)

    logs = {}
    with Server() as server:
        for setup in args.setups:
            for account in args.accounts or (trace.ACCOUNTS if setup in OURS else [COMPARED]):
                stretch = f"{args.trace.stem}-{args.skip:g}-{len(calls)}-calls-{args.speed}x"
                kept = args.logs and args.logs / f"{stretch}-{setup}-{account}.json"
                if kept and kept.exists():
                    log = [Arrival(*row) for row in json.loads(kept.read_text())]
                else:
                    log = experiment.run(setup, trace.ACCOUNTS[account], calls, quota, server.url)
                if kept:
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    kept.write_text(json.dumps(log))
                logs[setup, account] = log
        machine = report.machine(server.url)

    text = (
        f"{experiment.as_table(logs, calls, quota)}\n\n"
        f"*{len(calls):,} calls in {calls[-1].time / 60:.0f} minutes, at {args.speed} times their "
        f"speed. The quota is {quota.tokens:,} tokens and {quota.requests:,} requests a minute. "
        f"openai {version('openai')}.*"
    )
    print(text, machine, sep="\n\n")
    if args.write:
        report.record("trace", text, machine)


if __name__ == "__main__":
    main()
