"""One run of the replay, and what is made of the provider's log."""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import httpx2

from scripts.benchmark.report import table
from scripts.benchmark.worker import Worker
from scripts.llm_trace import provider
from scripts.llm_trace.callers import PROCESSES, SETUPS, caller, other_client
from scripts.llm_trace.provider import Arrival
from scripts.llm_trace.trace import ACCOUNTS, MAX_TOKENS, OTHERS_SHARE, Account, Call, Quota
from tests.web.live import uvicorn

Run = tuple[str, str]  # the names of a setup and an account


class Figures(NamedTuple):
    refused: float  # of the requests that we sent
    used: float  # of the tokens that the other client left
    median_wait: float
    failed: int


def run(
    setup: str, account: Account, calls: list[Call], quota: Quota, redis_url: str
) -> list[Arrival]:
    """The provider's log, with its times in seconds of the trace."""
    inputs, outputs = [call.input for call in calls], [call.output for call in calls]
    typical = Call(0, 0, max(1, round(statistics.mean(inputs))), round(statistics.mean(outputs)))
    with ExitStack() as stack:
        settings = {
            "QUOTA": json.dumps(quota),
            "COUNTS_MAX_TOKENS": json.dumps(account.counts_max_tokens),
        }
        url = stack.enter_context(uvicorn(f"{provider.__name__}:site", **settings))
        ours = []
        for n in range(PROCESSES):
            job = caller, setup, quota, calls[n::PROCESSES], url, redis_url
            ours.append(stack.enter_context(Worker(*job, peer=setup == "peer")))
        everybody = [*ours]
        if account.is_shared:
            cost = typical.input + (MAX_TOKENS if account.counts_max_tokens else typical.output)
            gap = quota.minute * cost / (OTHERS_SHARE * quota.tokens)
            everybody.append(stack.enter_context(Worker(other_client, gap, typical, url)))
        for worker in everybody:
            worker.send()
        for worker in everybody:
            worker.receive()
        start = time.monotonic() + 0.1
        for worker in everybody:
            worker.send(start)
        for worker in ours:
            worker.receive()
        log = [Arrival(*row) for row in httpx2.get(f"{url}/log", trust_env=False).json()]
    end = max(each.time for each in log if each.call is not None)
    in_time = [each for each in log if each.time <= end]
    return [each._replace(time=(each.time - start) * quota.speed) for each in in_time]


def figures(log: Sequence[Arrival], calls: list[Call], quota: Quota) -> Figures:
    ours = [each for each in log if each.call is not None]
    others = [each for each in log if each.call is None]
    supply = quota.tokens * (1 + log[-1].time / 60)  # The bucket starts full.
    waits = sorted(each.time - calls[each.call].time for each in ours if each.served)
    return Figures(
        refused=_refused(ours),
        used=_served_tokens(ours) / (supply - _served_tokens(others)),
        median_wait=statistics.median(waits),
        failed=len(calls) - len(waits),
    )


def _refused(log: Sequence[Arrival]) -> float:
    return sum(not each.served for each in log) / max(1, len(log))


def _served_tokens(log: Sequence[Arrival]) -> int:
    return sum(each.tokens for each in log if each.served)


def as_table(logs: Mapping[Run, Sequence[Arrival]], calls: list[Call], quota: Quota) -> str:
    rows = []
    for (setup, account), log in logs.items():
        each = figures(log, calls, quota)
        counts_max_tokens, is_shared = ACCOUNTS[account]
        kind = ("`max_tokens`" if counts_max_tokens else "usage") + ", shared" * is_shared
        shares = f"{each.refused:.1%}", f"{each.used:.1%}"
        rows.append([SETUPS[setup], kind, *shares, f"{each.median_wait:.0f}", f"{each.failed:,}"])
    return table(["", "Counted", "429s", "Quota used", "Median wait, s", "Calls failed"], rows)
