"""The options of `distlimit replay`, and its steps in order."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from zoneinfo import ZoneInfo, available_timezones

import click
from rich.console import Console, Group
from rich.markup import escape
from rich.progress import Progress

from distlimit_async.cli import naming, output
from distlimit_async.cli.replay import candidates
from distlimit_async.cli.replay.fields import Wanted
from distlimit_async.cli.replay.source import STANDARD_INPUT, ShowProgress


def _share(text: str) -> Fraction:
    """A bare number is refused, as 0.1 could be a tenth or a thousandth."""
    found = re.fullmatch(r"(\d{1,2}(?:\.\d+)?|\.\d+) ?%|0", text.strip().replace(",", "."))
    if not found:
        raise click.BadParameter(f"write a percentage under 100, like 0.1%, not {text!r}")
    return Fraction(found[1] or 0) / 100


def _zone(text: str) -> ZoneInfo:
    for name in available_timezones():
        if name.lower() == text.strip().lower():
            return ZoneInfo(name)
    raise click.BadParameter(f"write a time zone like Europe/Paris, not {text!r}")


def _path(text: str) -> str:
    if not text.strip().startswith(("/", "*")):
        raise click.BadParameter(f"a path begins with '/', like /api or '/*.json', not {text!r}")
    return text.strip()


@click.command(short_help="Show what limits would have refused, from an access log.")
@click.argument(
    "logs",
    metavar="[LOG]...",
    nargs=-1,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
@click.option(
    "--rate",
    "rates",
    multiple=True,
    metavar="RATE",
    help="A candidate, like 60/minute or '10/s; 300/minute'. Repeatable.",
)
@click.option(
    "--limiter",
    "limiters",
    multiple=True,
    metavar="MODULE:ATTRIBUTE",
    help="A candidate: your program's own limiter. Repeatable.",
)
@click.option(
    "--suggest",
    "share",
    type=_share,
    metavar="PERCENT",
    help="Find the lowest rates that refuse at most this share of clients.",
)
@click.option("--strategy", metavar="NAME", help="Of the rates.  [default: sliding-window-log]")
@click.option("--slots", multiple=True, hidden=True)
@click.option("--key", metavar="FIELD", help="The client's field.  [default: the address]")
@click.option("--time", metavar="FIELD", help="The time's field.")
@click.option("--cost", metavar="[LIMIT=]FIELD", help="The cost's field.  [default: a cost of 1]")
@click.option(
    "--path",
    "paths",
    multiple=True,
    type=_path,
    metavar="PATH",
    help="Only this path and those under it; * is any text. Repeatable.",
)
@click.option("--method", "methods", multiple=True, metavar="METHOD", help="Only this. Repeatable.")
@click.option(
    "--trusted-proxy",
    "proxies",
    multiple=True,
    metavar="NETWORK",
    help="A public proxy to pass over in a list of addresses. Repeatable.",
)
@click.option(
    "--timezone",
    "zone",
    type=_zone,
    metavar="NAME",
    help="Of times that have no offset.  [default: UTC]",
)
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy"], case_sensitive=False),
    help="Of dates like 01/02/2027.",
)
@click.option(
    "--top",
    type=click.IntRange(1, 10_000),
    default=5,
    metavar="N",
    help="How many clients to list.  [default: 5]",
)
@output.json_option
def replay(
    logs: Sequence[str],
    rates: Sequence[str],
    limiters: Sequence[str],
    share: Fraction | None,
    strategy: str | None,
    slots: Sequence[str],
    key: str | None,
    time: str | None,
    cost: str | None,
    paths: Sequence[str],
    methods: Sequence[str],
    proxies: Sequence[str],
    zone: ZoneInfo | None,
    date_order: str | None,
    top: int,
    as_json: bool,
) -> None:
    """Show what limits would have refused, from access logs or standard input.

    It reads the Common and Combined formats, JSON lines, CSV and W3C, and touches no store.
    """
    try:  # These import NumPy, for which the other commands should not have to wait.
        from distlimit_async.cli.replay import reader, report, verdicts
    except ModuleNotFoundError as error:
        raise output.Failure(f'replay needs {error.name}: pip install ".[cli]"') from None

    earlier = naming.given_options()  # the options before the command's name
    if slots or "slots" in earlier:
        raise click.UsageError(f"{candidates.NO_SLOTS}; give --rate instead")
    factory = naming.strategy_named(strategy or earlier.get("strategy", "sliding-window-log"))
    costly_limit, _, cost_field = (part.strip() for part in (cost or "").rpartition("="))
    chosen = [candidates.of_rate(each, factory) for each in (*earlier.get("rate", ()), *rates)]
    for path in filter(None, (earlier.get("limiter"), *limiters)):
        chosen.append(candidates.of_limiter(path, bool(cost_field), costly_limit))
    if not chosen and share is None:
        raise click.UsageError("give --rate 60/minute, --limiter MODULE:ATTRIBUTE or --suggest 1%")
    if strategy and limiters and not rates and share is None:
        raise click.UsageError("--limiter brings its own strategies; leave out --strategy")
    if not logs and sys.stdin.isatty():
        raise click.UsageError("give the log's file, or pipe the log in")
    methods = re.findall(r"[^\s,]+", ",".join(methods).upper())
    options = reader.Options(
        Wanted(key, time, cost_field), paths, methods, proxies, zone, date_order
    )

    with _progress_bar() as show_progress:
        log = reader.read(logs or [STANDARD_INPUT], options, show_progress)
        found = (
            [] if share is None else verdicts.suggest(log.traffic, share, factory, show_progress)
        )
        outcomes = [verdicts.judge(log.traffic, each, show_progress) for each in chosen + found]

    suggested = [each.label for each in found]
    if as_json:
        output.print_json(report.as_json(log, outcomes, suggested, top))
    else:
        advice = [] if share is None else [report.suggestions(suggested, share, factory)]
        output.show(Group(*report.as_text(log, outcomes, top), *advice))
    for warning in *log.warnings, *report.caveats(log.traffic, chosen + found):
        output.say(warning)


@contextmanager
def _progress_bar() -> Iterator[ShowProgress]:
    """On standard error, if that is a terminal."""
    errors = Console(stderr=True, quiet=not sys.stderr.isatty())
    with Progress(console=errors, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading", total=None)

        def show_progress(work: str, share: float | None) -> None:
            text = escape(output.one_line(work))
            bar.update(task, description=text, total=None if share is None else 1, completed=share)

        yield show_progress
