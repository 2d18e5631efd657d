"""Decisions a second against the peers, under the rules that services use."""

from collections.abc import Iterator

from . import workloads
from .race import Options, race, roomy
from .report import table
from .speed import CASES, lineup, rate_and_ratio

RULES = {
    "observed": ("One limit, with Prometheus", workloads.observed),
    "two": ("Two limits on one key", workloads.two),
    "tenant": ("User, org and month, with Prometheus", workloads.tenant),
    "llm": ("An LLM call, settled", workloads.llm),
}


def rules(url: str, options: Options) -> Iterator[str]:
    amount, rows = roomy("log", options).limit, []
    cases = [CASES[name] for name in options.chosen(["thread", "task", "tasks", "process"])]
    for title, workload in map(RULES.get, options.chosen(RULES)):
        rows.append([title])
        for case in cases:
            results = race(
                lineup(case, workloads.OURS, workloads.PEERS),
                workload(amount),
                options,
                url=url if case.store == "redis" else None,
                tasks=case.callers,
                keys=len(workloads.USERS),
            )
            rows[-1].append(rate_and_ratio(results))
    yield table(["Rule", *(case.title for case in cases)], rows)
