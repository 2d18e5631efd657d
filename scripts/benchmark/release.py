"""Today's code beside the release: decisions a second, and bytes for a key."""

import io
import subprocess
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from . import memory, rules, speed, workloads
from .contenders import ALGORITHMS, OURS, Contender, released
from .race import Options, Result, race, roomy
from .report import table, times
from .worker import ROOT

VERSION, COMMIT = "1.1.0", "1ed4ec3"
CASES = ["process", "1", "64", "bytes"]


class NoHistory(RuntimeError):
    """The released commit is not in this copy of the project."""


def checkout() -> Path:
    """The folder that holds the released package, which is taken from git on first use."""
    home = ROOT / ".cache" / f"benchmark-release-{COMMIT}"
    stamp = home / "extracted"
    if not stamp.exists():
        command = ["git", "archive", "--format=zip", COMMIT, "distlimit_async"]
        try:
            archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            raise NoHistory(f"this needs git, and a clone that has commit {COMMIT}") from error
        zipfile.ZipFile(io.BytesIO(archive)).extractall(home)
        stamp.touch()
    return home


def in_the_release(contender: Contender) -> Contender:
    return Contender(VERSION, partial(released, checkout(), contender.build), peer=False)


def release(url: str, options: Options) -> Iterator[str]:
    both = [OURS, in_the_release(OURS)]
    chosen = options.chosen(CASES)
    if loads := [speed.CASES[name] for name in chosen if name != "bytes"]:
        yield rule_rates(loads, url, options)
        yield rates(both, loads, url, options)
    if "bytes" in chosen:
        yield sizes(both, url, options)


def rule_rates(loads: Sequence[speed.Case], url: str, options: Options) -> str:
    both, rows = [workloads.OURS, in_the_release(workloads.OURS)], []
    for case in loads:
        store = url if case.redis else None
        for title, workload in map(rules.RULES.get, options.chosen(rules.RULES)):
            rule = workload(roomy("log", options).limit)
            today, old = race(both, rule, options, url=store, tasks=case.tasks)
            rows.append([case.title, title, *figures(today, old)])
    return table(["Case", "Rule", "Decisions/s", f"In {VERSION}", "Ratio"], rows)


def figures(today: Result, old: Result) -> list[str]:
    return [f"{today.rate:,.0f}", f"{old.rate:,.0f}", times(today.over(old))]


def rates(
    both: Sequence[Contender], loads: Sequence[speed.Case], url: str, options: Options
) -> str:
    rows = []
    for case in loads:
        store = url if case.redis else None
        for algorithm in options.algorithms:
            today, old = race(both, roomy(algorithm, options), options, url=store, tasks=case.tasks)
            rows.append([case.title, ALGORITHMS[algorithm], *figures(today, old)])
    return table(["Case", "Algorithm", "Decisions/s", f"In {VERSION}", "Ratio"], rows)


def sizes(both: Sequence[Contender], url: str, options: Options) -> str:
    memory.flush(url)
    rows = []
    for where, store in ("Redis", url), ("process", None):
        for algorithm in options.algorithms:
            rule = memory.key_rule(algorithm)
            each = (memory.bytes_a_call(version, rule, store, memory.CALLS) for version in both)
            rows.append([where, ALGORITHMS[algorithm], *(f"{size:,.0f}" for size in each)])
    return table(["Where", "Algorithm", "Bytes for a key", f"In {VERSION}"], rows)
