"""A trace of calls, and the quota that is set for it. Times are in the trace's own seconds."""

import csv
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
CHARACTERS_A_TOKEN = 4
MAX_TOKENS = 1000  # which every call asks for; the trace's longest replies have as many
OTHERS_SHARE = 0.2
_SHARE_OF_DEMAND = 0.8


class Call(NamedTuple):
    number: int
    time: float
    input: int
    output: int


class Quota(NamedTuple):
    """What the provider allows in a minute, and how many real seconds that minute lasts."""

    requests: int
    tokens: int
    minute: int

    @property
    def speed(self) -> float:
        return 60 / self.minute


class Account(NamedTuple):
    """What the provider counts, and whether another client draws on the same quota."""

    counts_max_tokens: bool
    is_shared: bool


ACCOUNTS = {
    "usage": Account(False, False),
    "usage-shared": Account(False, True),
    "max_tokens": Account(True, False),
    "max_tokens-shared": Account(True, True),
}


def read(path: Path, minutes: float, skip: float = 0) -> list[Call]:
    """The calls of some minutes of the file, after those that are skipped."""
    with path.open(newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file, restval="")
        if not set(COLUMNS) <= set(reader.fieldnames or ()):
            raise ValueError(f"it needs the columns {', '.join(COLUMNS)}")
        rows = sorted(
            (datetime.fromisoformat(time), int(input), int(output))
            for time, input, output in ([row[name] for name in COLUMNS] for row in reader)
        )
    rows = [row for row in rows if (row[0] - rows[0][0]).total_seconds() >= skip * 60]
    calls = [Call(n, (row[0] - rows[0][0]).total_seconds(), *row[1:]) for n, row in enumerate(rows)]
    calls = [call for call in calls if call.time < minutes * 60]
    if not calls or not calls[-1].time:
        raise ValueError("it needs calls at two different times at least")
    return calls


def quota_for(calls: list[Call], speed: int) -> Quota:
    """Too few tokens for the mean demand, so that calls have to wait on every account."""
    minutes = calls[-1].time / 60
    costs = [call.input + call.output for call in calls]
    largest = max(call.input for call in calls) + MAX_TOKENS
    tokens = max(round(_SHARE_OF_DEMAND * sum(costs) / minutes), largest)
    return Quota(max(1, round(1.5 * len(calls) / minutes)), tokens, 60 // speed)
