"""Decisions a second against the peers, under the rules that services use."""

from collections.abc import Iterator

from . import workloads
from .contenders import with_sync_forms
from .race import Options, race, roomy
from .report import table
from .speed import CASES, CPU, RATES, cpu, rates

RULES = {
    "observed": ("One limit, with Prometheus", workloads.observed),
    "two": ("Two limits on one key", workloads.two),
    "tenant": ("User, org and month, with Prometheus", workloads.tenant),
    "llm": ("An LLM call, settled", workloads.llm),
}


def rules(url: str, options: Options) -> Iterator[str]:
    amount = roomy("log", options).limit
    rows = []
    for case in map(CASES.get, options.chosen(["64", "process"])):
        peers = workloads.PEERS if case.redis else with_sync_forms(workloads.PEERS)
        for title, workload in map(RULES.get, options.chosen(RULES)):
            results = race(
                [workloads.OURS, *peers],
                workload(amount),
                options,
                url=url if case.redis else None,
                tasks=case.tasks,
                keys=len(workloads.USERS),
            )
            costs = cpu(results) if case.redis else ["", ""]
            rows.append([case.title, title, *rates(results), *costs])
    yield table(["Case", "Rule", *RATES, *CPU], rows)


def lone_rules(url: str, options: Options) -> Iterator[str]:
    """One caller. A blocking call holds the worker's loop up, so one task stands for a thread."""
    title, workload = RULES["tenant"]
    rule, rows = workload(roomy("log", options).limit), []
    for case, settings in ("Redis, 1 thread", {"sync": True}), ("Redis, 1 task", {}):
        contenders = [each.using(**settings) for each in (workloads.OURS, *workloads.PEERS)]
        results = race(contenders, rule, options, url=url, keys=len(workloads.USERS))
        rows.append([case, title, *rates(results), *cpu(results)])
    yield table(["Case", "Rule", *RATES, *CPU], rows)
