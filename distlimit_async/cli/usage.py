"""`distlimit usage`: what one key has used, or every key."""

import csv
import json
import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields

import click
from rich.cells import cell_len

from distlimit_async import AsyncLimiter, Usage
from distlimit_async._engine.survey import Scan, key_as_text
from distlimit_async.calls import Key, StoredKey
from distlimit_async.cli import mismatch, naming, output
from distlimit_async.cli.output import shown
from distlimit_async.cli.values import limit_option

Keys = AsyncIterator[tuple[StoredKey, Mapping[str, Usage]]]

_FIELDS = [each.name for each in fields(Usage)]
_HEADINGS = "Limit", "Used", "Capacity", "Remaining", "Resets at", "Blocked until"
# What a spreadsheet would run, or turn into another text: a formula, 007, 1e5, 20 digits, 1/2.
_NOT_KEPT = re.compile(r"\s*[-=+@'].*|[\t\r\n].*|\s*\.?\d[-\d.,:/e+%\s]*", re.DOTALL | re.I)
_KEPT = re.compile(r"0|[1-9]\d{0,10}|\d+(\.\d+){3}")  # a short whole number, or an IPv4 address


@click.command()
@click.argument("text", metavar="[KEY]", required=False)
@click.option("--all", "is_all", is_flag=True, help="Every key, in place of KEY.")
@limit_option
@output.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a row for each key and limit.")
@naming.options
def usage(
    text: str | None, is_all: bool, limits: Sequence[str], as_json: bool, as_csv: bool
) -> None:
    """Show what KEY has used of each limit, whatever blocks and waiters there are."""
    if is_all == (text is not None):
        raise click.UsageError("give a KEY or --all, and not both")
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    if text is None:
        limiter = naming.limiter()
        for name in limits:
            if name not in limiter.limits:
                raise limiter._policy.unknown(name, "option --limit")
        write = _write_json if as_json else _write_csv if as_csv else _write_table
        has_bar = write is _write_table or not sys.stdout.isatty()  # Rows would tear it.
        work = write(_every_key(limiter, limits, has_bar))
    else:
        limiter, key = naming.limiter_and_key(text, limits)
        work = _one_key(limiter, key, as_json, as_csv)
    naming.complete(naming.backend_of(limiter), work)


async def _one_key(limiter: AsyncLimiter, key: Key, as_json: bool, as_csv: bool) -> None:
    await mismatch.check(limiter, key, refuse=True)
    by_name = await limiter.usage(key)

    async def by_key() -> Keys:
        for name, each in by_name.items():
            yield key if isinstance(key, str) else key[name], {name: each}

    if as_json:
        output.print_json({"key": key, "limits": _plain(by_name)})
    elif as_csv:
        await _write_csv(by_key())
    else:
        _print_table([_HEADINGS, *(_cells(*each) for each in by_name.items())])


async def _every_key(limiter: AsyncLimiter, limits: Sequence[str], has_bar: bool) -> Keys:
    """With `limits`, only their usage, and only the keys that have some."""
    await mismatch.check_before_scan(limiter)
    scan, found = Scan(limiter._tier, limiter._engine.in_force), 0
    with closing(scan), output.progress_bar(has_bar) as show_progress:
        while not scan.is_over:
            for key, by_name in (page := await scan.next_page()):
                chosen = {name: by_name[name] for name in limits}
                if not limits or any(each.used for each in chosen.values()):
                    yield key, chosen or by_name
            show_progress(scan.progress, found := found + len(page))
    if warning := await mismatch.after_scan(limiter, scan.kinds, is_empty=not found):
        output.say(warning)


async def _write_json(keys: Keys) -> None:
    """An array with a key on each line. If the scan fails, it is not closed."""
    before = "[\n"
    async for key, by_name in keys:
        sys.stdout.write(before + json.dumps(output.key_fields(key) | {"limits": _plain(by_name)}))
        before = ",\n"
    click.echo("[]" if before == "[\n" else "\n]")


async def _write_csv(keys: Keys) -> None:
    found = await anext(keys, None)  # so that a refusal leaves no heading
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["key", "limit", *_FIELDS])
    while found:
        key, by_name = found
        for name, each in by_name.items():
            writer.writerow(
                [_as_text(key_as_text(key)), _as_text(name), *map(each.as_dict().get, _FIELDS)]
            )
        found = await anext(keys, None)


async def _write_table(keys: Keys) -> None:
    rows = [
        (shown(key_as_text(key)), *_cells(name, each))
        async for key, by_name in keys
        for name, each in by_name.items()
    ]
    rows.sort(key=lambda row: row[0])
    _print_table([("Key", *_HEADINGS), *rows])


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """Rich's own tables would take minutes over a million rows."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True))
        sys.stdout.write("  ".join(cells).rstrip() + "\n")


def _cells(name: str, each: Usage) -> tuple[str, ...]:
    counts = each.used, each.capacity, each.remaining
    figures = ("unlimited" if count is None else f"{count:,}" for count in counts)
    return shown(name), *figures, *map(output.instant, (each.resets_at, each.blocked_until))


def _plain(by_name: Mapping[str, Usage]) -> dict[str, object]:
    return {name: each.as_dict() for name, each in by_name.items()}


def _as_text(text: str) -> str:
    """An apostrophe tells a spreadsheet that the rest is text."""
    return f"'{text}" if _NOT_KEPT.fullmatch(text) and not _KEPT.fullmatch(text) else text
