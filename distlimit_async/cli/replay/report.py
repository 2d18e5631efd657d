"""What a replay prints: a table of the candidates, a chart, and the clients refused most."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from distlimit_async import LeakyBucket, SlidingWindowLog, Strategy
from distlimit_async.cli import output
from distlimit_async.cli.output import shown
from distlimit_async.cli.replay.candidates import Candidate
from distlimit_async.cli.replay.reader import Log
from distlimit_async.cli.replay.traffic import Numbers, Traffic, highest
from distlimit_async.cli.replay.verdicts import Outcome
from distlimit_async.units import DAY, HOUR, MINUTE, SECOND, spell

_PATHS_PER_CLIENT = 3
_WIDEST_CELL = 60  # characters of a client or a path
_CHART_COLUMNS = 48
_STEPS = [
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 4, 6, 12)),
    *(DAY * 2**power for power in range(12)),
]
_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"


class _Client(NamedTuple):
    client: str
    requests: int
    refused: int
    paths: dict[str, int]  # the busiest, with their requests


class _Timeline:
    """Equal steps of time, which start at round times and between them hold every request."""

    def __init__(self, times: Numbers) -> None:
        self.first, self.last = int(times.min()), int(times.max())
        self.step = next(n for n in _STEPS if self.last // n - self.first // n < _CHART_COLUMNS)
        self.start = self.first - self.first % self.step
        self.end = self.last - self.last % self.step + self.step

    def counts(self, times: Numbers) -> list[int]:
        counts, _ = np.histogram(times, np.arange(self.start, self.end + 1, self.step))
        return [*map(int, counts)]


def as_json(
    log: Log, outcomes: Sequence[Outcome], suggested: list[str], top: int
) -> dict[str, Any]:
    traffic, timeline = log.traffic, _Timeline(log.traffic.times)
    return {
        "requests": len(traffic),
        "clients": len(traffic.client_names),
        "skipped": log.skipped,
        "first_skipped": log.first_skipped._asdict() if log.first_skipped else None,
        "left_out": log.left_out,
        "first": _moment(timeline.first).isoformat(),
        "last": _moment(timeline.last).isoformat(),
        "timeline": {
            "start": _moment(timeline.start).isoformat(),
            "step": timeline.step // SECOND,
            "requests": timeline.counts(traffic.times),
        },
        "suggested": suggested,
        "candidates": [
            {
                "candidate": each.candidate.label,
                "refused": each.refused,
                "clients_refused": each.clients_refused,
                "top": [client._asdict() for client in _refused_most(traffic, each, top)],
                "timeline": timeline.counts(traffic.times[each.is_refused]),
            }
            for each in outcomes
        ],
    }


def as_text(log: Log, outcomes: Sequence[Outcome], top: int) -> Iterator[RenderableType]:
    traffic, timeline = log.traffic, _Timeline(log.traffic.times)
    requests = _counted(len(traffic), "request")
    clients = _counted(len(traffic.client_names), "client")
    yield Text(
        f"{requests} from {clients}, "
        f"{_moment(timeline.first):%Y-%m-%d %H:%M:%S} to {output.instant(_moment(timeline.last))}"
    )
    if log.left_out:
        yield Text(f"Left out by --path and --method: {log.left_out:,}")
    if first := log.first_skipped:
        place = f"{shown(first.file)}, line {first.line}"
        yield Text(f"Lines skipped: {log.skipped:,}. The first is {place}, as {first.reason}:")
        yield Text(f"  {shown(first.text)}", "dim")
    yield from (Text(), _comparison(traffic, outcomes), Text(), _chart(traffic, outcomes, timeline))
    for each in outcomes:
        if refused_most := _refused_most(traffic, each, top):
            yield Text(f"\nRefused most by {shown(each.candidate.label)}", "bold")
            yield _clients_table(refused_most)


def suggestions(rates: Sequence[str], share: Fraction, strategy: type[Strategy]) -> Text:
    option = "" if strategy is SlidingWindowLog else f", strategy={strategy.__name__}"
    percent = f"{float(share * 100):g}%"
    claim = f"\nThe lowest rates that, each by itself, refuse at most {percent} of clients:"
    return Text("\n  ".join([claim, *(f'AsyncLimiter("{rate}"{option})' for rate in rates)]))


def caveats(traffic: Traffic, candidates: Sequence[Candidate]) -> Iterator[str]:
    """Where a candidate asks for more than the log can tell."""
    tick = next((unit for unit in (MINUTE, SECOND) if not (traffic.times % unit).any()), 0)
    for each in candidates:
        limits = each.policy.limits
        if any(0 < _finest_step(limit.strategy) < tick for limit in limits):
            yield f"the log's times are multiples of {spell(tick)}, too coarse for {each.label}"
        if each.policy.named and len(limits) > 1:
            advice = "if your program gives each its own, replay them one by one"
            yield f"every limit of {each.label} was given the same key; {advice}"


def _finest_step(strategy: Strategy) -> float:
    """The shortest time that its verdicts turn on, or 0 if it has no period."""
    span = (strategy.period or 0) * SECOND
    return span / strategy.limit if isinstance(strategy, LeakyBucket) else span


def _comparison(traffic: Traffic, outcomes: Sequence[Outcome]) -> Table:
    table = output.table("Candidate", "Requests refused", "Clients refused")
    for each in outcomes:
        table.add_row(
            Text(shown(each.candidate.label)),
            _part(each.refused, len(traffic)),
            _part(each.clients_refused, len(traffic.client_names)),
        )
    return table


def _chart(traffic: Traffic, outcomes: Sequence[Outcome], timeline: _Timeline) -> Table:
    """Each row has a scale of its own, or a few refusals would not show beside the requests."""
    bars = _ASCII_BARS if output.console().options.ascii_only else _BARS
    heading = f"Each {spell(timeline.step)} from {output.instant(_moment(timeline.start))}"
    table = output.table("", heading, "Peak")

    def add_row(label: str, times: Numbers, colour: str) -> None:
        counts = timeline.counts(times)
        peak = max(counts)
        heights = (-(-count * (len(bars) - 1) // (peak or 1)) for count in counts)  # rounded up
        table.add_row(Text(label), Text("".join(bars[n] for n in heights), colour), f"{peak:,}")

    add_row("Requests", traffic.times, "cyan")
    for each in outcomes:
        add_row(f"Refused by {shown(each.candidate.label)}", traffic.times[each.is_refused], "red")
    return table


def _refused_most(traffic: Traffic, outcome: Outcome, top: int) -> list[_Client]:
    return [
        _Client(
            traffic.client_names[client],
            int(traffic.requests_of[client]),
            int(outcome.refused_of[client]),
            dict(traffic.busiest_paths(client, _PATHS_PER_CLIENT)),
        )
        for client in highest(outcome.refused_of, traffic.client_names, top)
    ]


def _clients_table(clients: Sequence[_Client]) -> Table:
    table = output.table("Client", "Requests", "Refused", "Busiest paths")
    for each in clients:
        paths = ", ".join(f"{_cut(path)} ({count:,})" for path, count in each.paths.items() if path)
        refused = _part(each.refused, each.requests)
        table.add_row(Text(_cut(each.client)), f"{each.requests:,}", refused, Text(paths))
    return table


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _part(count: int, whole: int) -> str:
    """A count with its share, which is never rounded to none or all."""
    share = f"{100 * count / whole:.3g}%" if count * 10_000 >= whole or not count else "<0.01%"
    return f"{count:,} ({'>99.9%' if share == '100%' and count < whole else share})"


def _cut(text: str) -> str:
    return shown(text[:_WIDEST_CELL]) + "..." * (len(text) > _WIDEST_CELL)


def _moment(microseconds: int) -> datetime:
    return datetime.fromtimestamp(microseconds / SECOND, UTC)
