"""Decisions a second against the peers, under the rules that services use."""

from collections.abc import Iterator

from . import workloads
from .contenders import with_sync_forms
from .race import Options, race, roomy
from .report import table
from .speed import CASES, rate_and_ratio

RULES = {
    "observed": ("One limit, with Prometheus", workloads.observed),
    "two": ("Two limits on one key", workloads.two),
    "tenant": ("User, org and month, with Prometheus", workloads.tenant),
    "llm": ("An LLM call, settled", workloads.llm),
}


def rules(url: str, options: Options) -> Iterator[str]:
    amount, rows = roomy("log", options).limit, []
    cases = [CASES[name] for name in options.chosen(["task", "tasks", "process"])]
    for title, workload in map(RULES.get, options.chosen(RULES)):
        rows.append([title])
        for case in cases:
            on_redis = case.store == "redis"
            results = race(
                [
                    workloads.OURS,
                    *(workloads.PEERS if on_redis else with_sync_forms(workloads.PEERS)),
                ],
                workload(amount),
                options,
                url=url if on_redis else None,
                tasks=case.callers,
                keys=len(workloads.USERS),
            )
            rows[-1].append(rate_and_ratio(results))
    yield table(["Rule", *(case.title for case in cases)], rows)
