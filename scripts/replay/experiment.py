"""One run of the replay, and what is made of the provider's log."""

import json
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx2

from scripts.benchmark import pictures
from scripts.benchmark.report import table
from scripts.benchmark.worker import Worker
from scripts.replay import provider
from scripts.replay.callers import PROCESSES, SETUPS, caller, other_client
from scripts.replay.provider import Arrival
from scripts.replay.trace import ACCOUNTS, MAX_TOKENS, OTHERS_SHARE, Account, Call, Quota
from tests.web.live import uvicorn

Run = tuple[str, str]  # the names of a setup and an account


class Figures(NamedTuple):
    refused: float  # of the requests that we sent
    used: float  # of the tokens that the other client left
    median_wait: float
    p99_wait: float
    failed: int
    others_refused: float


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
        p99_wait=waits[math.ceil(0.99 * len(waits)) - 1],
        failed=len(calls) - len(waits),
        others_refused=_refused(others),
    )


def _refused(log: Sequence[Arrival]) -> float:
    return sum(not each.served for each in log) / max(1, len(log))


def _served_tokens(log: Sequence[Arrival]) -> int:
    return sum(each.tokens for each in log if each.served)


def _described(account: str) -> list[str]:
    counts_max_tokens, is_shared = ACCOUNTS[account]
    return ["`max_tokens`" if counts_max_tokens else "usage", "shared" if is_shared else "alone"]


def as_table(logs: Mapping[Run, Sequence[Arrival]], calls: list[Call], quota: Quota) -> str:
    head = [
        "",
        "Counted",
        "Account",
        "429s",
        "Quota used",
        "Median wait",
        "p99 wait",
        "Calls that failed",
    ]
    rows = []
    for (setup, account), log in logs.items():
        each = figures(log, calls, quota)
        waits = f"{each.median_wait:.1f} s", f"{each.p99_wait:.1f} s"
        shares = f"{each.refused:.1%}", f"{each.used:.1%}"
        others = f"{each.others_refused:.1%}" if ACCOUNTS[account].is_shared else ""
        rows.append(
            [SETUPS[setup], *_described(account), *shares, *waits, f"{each.failed:,}", others]
        )
    return table([*head, "The other client's 429s"], rows)


def draw(logs: Mapping[Run, Sequence[Arrival]], quota: Quota, path: Path) -> None:
    """A column for each run: what the provider had left, and what became of our requests."""
    whole, panels = pictures.figure((12, 4.6), 2, len(logs), sharex=True, sharey="row")
    for column, ((setup, account), log) in enumerate(logs.items()):
        above, below = panels[column], panels[len(logs) + column]
        left = [100 * each.tokens_left / quota.tokens for each in log]
        above.plot([each.time / 60 for each in log], left, color=pictures.GREEN, linewidth=0.8)
        title = f"{SETUPS[setup]}\n{', '.join(_described(account))}"
        above.set_title(title.replace("`", ""), size=9)
        ours = [each for each in log if each.call is not None]
        series = [[each.time / 60 for each in ours if each.served is ok] for ok in (True, False)]
        minutes = range(math.ceil(log[-1].time / 60) + 1)
        colours, labels = (pictures.BLUE, pictures.ORANGE), ("served", "refused with 429")
        below.hist(series, minutes, stacked=True, color=colours, label=labels, rwidth=0.9)
    panels[0].set_ylabel("provider's tokens left, %")
    panels[len(logs)].set_ylabel("our requests a minute")
    panels[-1].legend(frameon=False, fontsize=9)
    whole.supxlabel("minutes of the trace", size=10)
    whole.savefig(path)
