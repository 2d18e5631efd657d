"""Decisions a second against the peers, under the rules that services use."""

from collections.abc import Iterator

from . import workloads
from .contenders import Contender, with_sync_forms
from .race import Options, race, roomy
from .report import table
from .speed import CASES, Case, rate_and_ratio

RULES = {
    "observed": ("One limit, with Prometheus", workloads.observed),
    "two": ("Two limits on one key", workloads.two),
    "tenant": ("User, org and month, with Prometheus", workloads.tenant),
    "llm": ("An LLM call, settled", workloads.llm),
}


def lineup(case: Case) -> list[Contender]:
    ours, peers = workloads.OURS, workloads.PEERS
    if case.blocks:
        return [each.using(sync=True) for each in (ours, *peers)]
    return [ours, *(with_sync_forms(peers) if case.store == "process" else peers)]


def rules(url: str, options: Options) -> Iterator[str]:
    amount, rows = roomy("log", options).limit, []
    cases = [CASES[name] for name in options.chosen(["thread", "task", "tasks", "process"])]
    for title, workload in map(RULES.get, options.chosen(RULES)):
        rows.append([title])
        for case in cases:
            results = race(
                lineup(case),
                workload(amount),
                options,
                url=url if case.store == "redis" else None,
                tasks=case.callers,
                keys=len(workloads.USERS),
            )
            rows[-1].append(rate_and_ratio(results))
    yield table(["Rule", *(case.title for case in cases)], rows)
