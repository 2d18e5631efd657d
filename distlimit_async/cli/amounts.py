"""The commands that change amounts while a limiter runs, and the one that lists the changes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import click
from rich.text import Text

from distlimit_async import AsyncLimiter, Override
from distlimit_async._engine import survey
from distlimit_async._engine.cycles import Cycles
from distlimit_async.calls import Key
from distlimit_async.cli import mismatch, naming, output, stored
from distlimit_async.cli.output import shown
from distlimit_async.cli.values import duration, factor, limit_option, read_amounts

_for_option = click.option(
    "--for",
    "seconds",
    type=duration,
    metavar="DURATION",
    help="How long it lasts: 15m, 14d.  [default: for good]",
)


@click.command()
@click.argument("text", metavar="KEY")
@click.argument("amounts", metavar="[NAME=]AMOUNT...", nargs=-1)
@_for_option
@click.option("--remove", is_flag=True, help="End the key's override.")
@limit_option
@naming.options
def override(
    text: str, amounts: Sequence[str], seconds: float | None, remove: bool, limits: Sequence[str]
) -> None:
    """Give KEY other amounts in every process: quota=50000, burst=unlimited."""
    if remove == bool(amounts) or (remove and seconds is not None):
        raise click.UsageError(
            "after KEY, give amounts, such as 500 or quota=500; or else only --remove, with "
            "--limit NAME for one limit"
        )
    _check_duration(seconds, "--remove")
    limiter, key = naming.limiter_and_key(text, limits)
    new = None if remove else read_amounts(amounts, limits or [*limiter.limits])

    async def work() -> str:
        await mismatch.check(limiter, key, refuse=not remove)
        before = await overrides_of(limiter, key)
        if new is None:
            await limiter.remove_override(key)
        else:
            await limiter.override(key, new, seconds=seconds)
        after = await overrides_of(limiter, key)
        if not after:
            return "override removed" if before else "had no override"
        said = "; ".join(map(describe, after))
        if seconds is not None and seconds < math.inf:
            said += f", set for {output.spell(seconds)}"
        if new is not None and (replaced := _replaced(before, after)):
            said += f", in place of {'; '.join(map(describe, replaced))}"
        decision = await stored.peek(limiter, key)
        return said if decision else f"{said}; now {output.verdict(decision)}"

    click.echo(f"{shown(key)}: {naming.complete(naming.backend_of(limiter), work())}")


@click.command()
@click.argument("by", metavar="FACTOR", type=factor)
@click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME",
    help="Only this limit. Repeatable.  [default: all but calendar windows]",
)
@_for_option
@naming.options
def scale(by: float, limits: Sequence[str], seconds: float | None) -> None:
    """Multiply every key's amounts by FACTOR: 0.5, 50%, 1/2. 1 ends a scale, and 0 denies."""
    _check_duration(seconds, "scale 1")
    limiter = naming.limiter()
    if by != 1 and not limits and len(Cycles(limiter._tier).names) == len(limiter.limits):
        raise click.UsageError(
            "this limiter has only calendar windows, which a scale spares unless it names them, "
            f"as with --limit {next(iter(limiter.limits))}"
        )

    async def work() -> list[Override]:
        if by == 1 or "limiter" in naming.given_options():
            await mismatch.check(limiter, None, refuse=False)
        else:
            await mismatch.check_before_scale(limiter)
        await limiter.scale(by, limits=limits or None, seconds=seconds)
        return await survey.scales(limiter._tier, limiter._engine.in_force)

    in_force = naming.complete(naming.backend_of(limiter), work())
    click.echo(f"{shown(limiter.name)}: {'; '.join(map(describe, in_force)) or 'no scale'}")


@click.command()
@output.json_option
@naming.options
def overrides(as_json: bool) -> None:
    """List the scales and overrides that are in force."""
    limiter = naming.limiter()

    async def work() -> list[Override]:
        if not (found := await limiter.overrides()):
            await mismatch.check(limiter, None, refuse=False)
        return found

    in_force = naming.complete(naming.backend_of(limiter), work())
    if as_json:
        return output.print_json([each.as_dict() for each in in_force])
    table = output.table("Key", "Change", "Until")
    for each in in_force:
        key = Text("every key", "italic") if each.key is None else Text(shown(each.key))
        until = output.instant(each.expires_at) if each.expires_at else "for good"
        table.add_row(key, Text(_change(each)), until)
    output.show(table if in_force else "no scale or override is in force")


async def overrides_of(limiter: AsyncLimiter, key: Key) -> list[Override]:
    keys = limiter._policy.named_keys(key).values()
    return await survey.overrides_of(limiter._tier, [*dict.fromkeys(keys)])


def describe(change: Override) -> str:
    until = f"until {output.instant(change.expires_at)}" if change.expires_at else "for good"
    return f"{_change(change)} {until}"


def _change(change: Override) -> str:
    if change.factor is not None:
        limits = ", ".join(map(shown, change.limits or ["all but calendar windows"]))
        return f"{limits} " + (
            "not scaled" if change.factor == 1 else f"scaled by {change.factor:g}"
        )
    return ", ".join(
        f"{shown(name)}={'unlimited' if amount == math.inf else format(amount, ',')}"
        for name, amount in change.amounts.items()
    )


def _replaced(before: Sequence[Override], after: Sequence[Override]) -> list[Override]:
    kept = {(each.key, each.expires_at, *pair) for each in after for pair in each.amounts.items()}
    parts = (
        replace(each, amounts={name: amount})
        for each in before
        for name, amount in each.amounts.items()
        if (each.key, each.expires_at, name, amount) not in kept
    )
    return [*parts]


def _check_duration(seconds: float | None, ending: str) -> None:
    if seconds == 0:
        raise click.UsageError(f"--for must be longer than 0; to end one, use {ending}")
