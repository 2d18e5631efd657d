"""Runs the library's rules over the requests, and searches for the lowest amounts that would do.

Clients share no counts, so each is judged alone, from its first request to its last. Only a few
clients' counts are in memory at once, and none that matters is ever forgotten.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, repeat

import numpy as np
from numpy.typing import NDArray

from distlimit_async._core.policy import StrategyFactory
from distlimit_async._core.rules.admit import Rules
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.memory.store import Store
from distlimit_async.calls import NO_WAIT
from distlimit_async.cli.replay.candidates import Candidate, of_rate
from distlimit_async.cli.replay.source import ShowProgress
from distlimit_async.cli.replay.traffic import Numbers, Traffic
from distlimit_async.units import MAX_AMOUNT

_PERIODS = "second", "minute", "hour"
_REQUESTS_PER_STORE = 20_000


@dataclass
class Outcome:
    candidate: Candidate
    is_refused: NDArray[np.bool_]  # by row
    refused_of: Numbers  # by client

    @property
    def refused(self) -> int:
        return int(self.refused_of.sum())

    @property
    def clients_refused(self) -> int:
        return int(np.count_nonzero(self.refused_of))


def judge(traffic: Traffic, candidate: Candidate, show_progress: ShowProgress) -> Outcome:
    is_refused = np.zeros(len(traffic), np.bool_)
    clients = range(len(traffic.client_names))
    for refused_rows in _refusals(traffic, candidate, clients, show_progress):
        for row in refused_rows:
            is_refused[row] = True
    return Outcome(
        candidate, is_refused, np.add.reduceat(is_refused, traffic.starts, dtype=np.int64)
    )


def suggest(
    traffic: Traffic, share: Fraction, strategy: StrategyFactory, show_progress: ShowProgress
) -> list[Candidate]:
    """For each period, the lowest amount that refuses no more than this share of the clients."""

    def lowest(period: str) -> Candidate:
        # A client that passes at one amount passes at any higher, so the search narrows the
        # clients as it narrows the amounts. Those in doubt fail at `too_low` and pass at `enough`.
        in_doubt: Sequence[int] = range(len(traffic.client_names))
        spare = int(share * len(in_doubt))  # how many of them may yet be refused
        too_low, enough = 0, None
        while enough is None or enough - too_low > 1:
            amount = (too_low + enough) // 2 if enough else min(2 * too_low or 1, MAX_AMOUNT)
            if amount == too_low:
                raise ValueError(
                    f"even {amount:,}/{period} refuses too many clients; give "
                    "another --strategy or a larger share"
                )
            trial = of_rate(f"{amount}/{period}", strategy)
            passed, refused = list[int](), list[int]()
            refusals = _refusals(traffic, trial, in_doubt, show_progress)
            for client, rows in zip(in_doubt, refusals, strict=True):
                (passed if next(rows, None) is None else refused).append(client)
            if len(refused) > spare:
                too_low, in_doubt = amount, refused
            else:
                enough, in_doubt, spare = amount, passed, spare - len(refused)
        return of_rate(f"{enough}/{period}", strategy)

    return [lowest(period) for period in _PERIODS]


def _refusals(
    traffic: Traffic, candidate: Candidate, clients: Sequence[int], show_progress: ShowProgress
) -> Iterator[Iterator[int]]:
    """For each client, the rows that are refused. They are judged only as they are asked for."""
    policy, work = candidate.policy, f"Replaying {candidate.label}"

    def refused_rows(rules: Rules, key: str, rows: slice) -> Iterator[int]:
        costs = repeat(1) if traffic.costs is None else traffic.costs[rows].data
        call, last_cost = policy.call(key, 1, NO_WAIT), 1
        for row, now, cost in zip(count(rows.start), traffic.times[rows].data, costs):
            if cost != last_cost:
                call, last_cost = policy.call(key, candidate.cost_of(cost), NO_WAIT), cost
            if call.is_oversized or not rules.take(call, now).allowed:
                yield row

    room = 0
    for client in clients:
        rows = traffic.rows_of(client)
        if room <= 0:
            # Nothing tidies this store, so it forgets no key.
            rules, room = Rules(policy.limits, Store(MAX_AMOUNT, Claimants())), _REQUESTS_PER_STORE
            show_progress(work, rows.start / len(traffic))
        room -= rows.stop - rows.start
        yield refused_rows(rules, str(client), rows)
