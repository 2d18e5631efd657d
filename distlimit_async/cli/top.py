"""`distlimit top`: the blocked keys, and those nearest their limit."""

import asyncio
import sys

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from distlimit_async import AsyncLimiter, BackendUnavailable
from distlimit_async.cli import mismatch, naming, output
from distlimit_async.cli.ranking import Ranking, Row, rank
from distlimit_async.cli.values import duration

_SHORTEST_INTERVAL = 0.1
_SPARE_LINES = 6  # of a terminal, for what is not a row


@click.command()
@click.option(
    "-n",
    "--count",
    type=click.IntRange(1, 100_000),
    default=20,
    show_default=True,
    metavar="N",
    help="How many keys to show, and how many blocked ones.",
)
@click.option(
    "--interval",
    type=duration,
    default="2",
    show_default=True,
    metavar="DURATION",
    help="The pause between scans.",
)
@click.option("--once", is_flag=True, help="Scan once, as when the output is not a terminal.")
@output.json_option
@naming.options
def top(count: int, interval: float, once: bool, as_json: bool) -> None:
    """Show the blocked keys and those nearest their limit, live until Ctrl-C."""
    if interval < _SHORTEST_INTERVAL:
        raise click.UsageError(f"--interval must be {_SHORTEST_INTERVAL} s or more, not {interval}")
    limiter, console = naming.limiter(), output.console()
    backend = naming.backend_of(limiter)
    if sys.stdout.isatty() and console.is_interactive and not once and not as_json:
        naming.complete(backend, _watch(limiter, count, interval, console))
        return
    ranking = naming.complete(backend, _scan_once(limiter, count))
    if as_json:
        output.print_json([_fields(row) for row in ranking.blocked + ranking.fullest])
    else:
        output.show(_title(limiter, ranking), *_tables(ranking, 2 * count))


async def _scan_once(limiter: AsyncLimiter, count: int) -> Ranking:
    with output.progress_bar() as show_progress:
        async for ranking in rank(limiter, count):
            show_progress(ranking.progress, ranking.active_count + ranking.blocked_count)
    if warning := await _warning(limiter, ranking):
        if mismatch.are_all_other(limiter, ranking.kinds) and not ranking.blocked:
            raise output.Failure(warning)
        output.say(warning)
    return ranking


async def _watch(limiter: AsyncLimiter, count: int, interval: float, console: Console) -> None:
    """The first scan shows as it grows. Later ones replace it only when they are complete."""
    last: Ranking | None = None
    warning = ""

    def show(ranking: Ranking, status: str) -> None:
        tables = _tables(ranking, max(console.height - _SPARE_LINES, 2))
        note = Text(output.one_line(status), "yellow")
        live.update(Group(_title(limiter, ranking), note, *tables))

    with Live(console=console, refresh_per_second=5) as live:
        while True:
            try:
                async for ranking in rank(limiter, count):
                    if ranking.progress != 1:
                        share = "" if ranking.progress is None else f": {ranking.progress:.0%}"
                        show(last or ranking, f"Scanning{share}  {warning}")
                last, warning = ranking, await _warning(limiter, ranking)
                show(last, warning)
            except BackendUnavailable as outage:
                if last is None:
                    raise
                show(last, f"Out of date, and trying again: {outage}")
            live.refresh()
            await asyncio.sleep(interval)


async def _warning(limiter: AsyncLimiter, ranking: Ranking) -> str:
    return await mismatch.after_scan(limiter, ranking.kinds, is_empty=not ranking.blocked)


def _title(limiter: AsyncLimiter, ranking: Ranking) -> Text:
    return Text(
        f"{output.shown(limiter.name)} at {naming.address_of(limiter)}: "
        f"{ranking.active_count:,} in use, {ranking.blocked_count:,} blocked"
    )


def _tables(ranking: Ranking, room: int) -> list[Table]:
    """One table, or none if empty. Blocked keys take over half its room only if that is spare."""
    blocked = ranking.blocked[: max(room // 2, room - len(ranking.fullest))]
    rows = blocked + ranking.fullest[: room - len(blocked)]
    table = output.table("Key", *output.FIGURES)
    for row in rows:
        if isinstance(row.key, str):
            label = Text(output.shown(row.key))
        else:
            label = Text(f"sha256:{row.key.hex()[:12]}", "dim")
        cells = output.figures(row.limit, row.decision)
        if row.decision.blocked:
            cells[1:3] = Text("blocked", "bold red"), Text()
        table.add_row(label, *cells)
        for name in row.decision.limits:  # Slots in use are shown even if a rate is fuller.
            if name != row.limit and output.slots_in_use(name, row.decision):
                table.add_row("", *output.figures(name, row.decision))
    return [table] if rows else []


def _fields(row: Row) -> dict[str, object]:
    return output.key_fields(row.key) | output.fields(row.decision)
