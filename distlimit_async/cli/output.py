"""Printing. A key stays text whatever it holds, and a message never shows a password."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from distlimit_async._core.passwords import redacted
from distlimit_async.calls import Key, StoredKey
from distlimit_async.decision import Decision, LimitStatus
from distlimit_async.strategies.special_amounts import SpecialAmount, Unlimited

FIGURES = ("Limit", "Usage", "", "Remaining", "Retry after", "Reset after")

_SECRETS = re.compile(r"(?<=://).*(?=@)|(?<=password=)[^&]*", re.IGNORECASE | re.DOTALL)
_UNWRAPPED = 10_000  # columns

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Failure(click.ClickException):
    """Ends the command with one line and this status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.exit_code = status  # type: ignore[misc,unused-ignore]


def one_line(message: str) -> str:
    """A message that may quote arguments, errors or stored names, made safe to print."""
    words = " ".join(_SECRETS.sub("***", message).splitlines())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in words)


def say(message: str) -> None:
    """Report an error or a warning, on standard error."""
    click.echo(f"distlimit: {one_line(redacted(message))}", err=True)


def shown(key: Key) -> str:
    """A key as it is, or as a Python literal where that would hide or do something."""
    if not isinstance(key, str):
        return " ".join(f"{shown(limit)}={shown(text)}" for limit, text in key.items())
    plain = key and key.isprintable() and key == key.strip() and key[0] not in "'\""
    return key if plain else repr(key)


def spell(seconds: float) -> str:
    """A duration, to the two units that matter: `250ms`, `12.5s`, `1h30m`."""
    if seconds == math.inf:
        return "ever"
    if seconds < 0.9995:
        return f"{max(round(seconds * 1000), 1)}ms" if seconds else "-"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    for large, size, small, step in ("m", 60, "s", 1), ("h", 60, "m", 60), ("d", 24, "h", 3600):
        whole, rest = divmod(round(seconds / step), size)
        text = f"{whole:,}{large}" + (f"{rest}{small}" if rest else "")
        if whole < (60 if large == "m" else 24):
            break
    return text


def instant(when: datetime | None) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC" if when else "-"


def usage(status: LimitStatus) -> float:
    """The share of a limit that is spent."""
    return 1 - status.remaining / status.capacity if status.capacity else 1


def slots_in_use(name: str, decision: Decision) -> int | None:
    """With any that are kept for a waiter. None for a rate, and where they are hidden."""
    status = decision.limits[name]
    is_hidden = decision.blocked or isinstance(status.strategy, SpecialAmount)
    if is_hidden or not status.strategy.is_leased:
        return None
    return status.capacity - status.remaining


def figures(name: str, decision: Decision) -> list[Text | ProgressBar]:
    """One limit's cells, under `FIGURES`."""
    status, in_use = decision.limits[name], slots_in_use(name, decision)
    slots = "" if in_use is None else f" ({in_use:,} in use)"
    share = usage(status)
    colour = "red" if share >= 0.9 else "yellow" if share >= 0.7 else "green"
    spent = status.capacity - status.remaining
    percent = spent * 100 // status.capacity if status.capacity else 100
    left = f"{status.remaining:,} of {status.capacity:,}{slots}"
    if status.rate is not None:
        left = f"learned: {status.rate:.3g}/s"
    return [
        Text(shown(name)),
        ProgressBar(1, share, width=12, complete_style=colour, finished_style=colour),
        Text(f"{percent}%", justify="right"),
        Text("unlimited" if isinstance(status.strategy, Unlimited) else left),
        Text("never" if status.retry_after == math.inf else spell(status.retry_after)),
        Text(spell(status.reset_after)),
    ]


def table(*headings: str) -> Table:
    plain = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        plain.add_column(heading, overflow="fold")
    return plain


def console() -> Console:
    """Standard output. Lines are wrapped only on a terminal."""
    width = None if sys.stdout.isatty() else _UNWRAPPED
    return Console(width=width, markup=False, emoji=False, highlight=False)


def show(*parts: RenderableType) -> None:
    """Print, without the spaces that pad a table's last column."""
    screen = console()
    with screen.capture() as capture:
        screen.print(*parts)
    click.echo(re.sub(r"(?m) +$", "", capture.get()), nl=False)


@contextmanager
def progress_bar(is_wanted: bool = True) -> Iterator[Callable[[float | None, int], None]]:
    """On standard error, if that is a terminal. It takes the share that is done, and the keys."""
    # A quiet console, because in rich 13 a bar that is disabled still prints a line break.
    errors = Console(stderr=True, quiet=not (is_wanted and sys.stderr.isatty()))
    with Progress(console=errors, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Scanning", total=None)

        def show_progress(share: float | None, keys: int) -> None:
            total, text = None if share is None else 1, f"Scanning: {keys:,} keys"
            bar.update(task, total=total, completed=share, description=text)

        yield show_progress


def key_fields(key: StoredKey) -> dict[str, Any]:
    """A key for JSON."""
    return {"key": key} if isinstance(key, str) else {"key": None, "key_sha256": key.hex()}


def fields(decision: Decision) -> dict[str, Any]:
    """A decision for JSON, with the slots that are in use."""
    plain = decision.as_dict()
    for name, status in decision.limits.items():
        if status.strategy.is_leased:
            plain["limits"][name]["in_use"] = slots_in_use(name, decision)
    return plain


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def verdict(decision: Decision) -> str:
    if decision:
        return "allowed"
    wait = spell(decision.retry_after)
    if decision.blocked and decision.retry_after < math.inf:
        return f"blocked for {wait}"
    if decision.limits[decision.limit_name].strategy.is_leased:
        wait = "as long as its slots are in use"
    return f"denied by limit {shown(decision.limit_name)} for {wait}"
