"""The commands that read or change one key."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime

import click
from rich.text import Text

from distlimit_async import AsyncLimiter, Decision, Usage
from distlimit_async.calls import Cost, Key
from distlimit_async.cli import mismatch, naming, output
from distlimit_async.cli.output import Failure, shown, spell
from distlimit_async.cli.overdue import overdue_slots
from distlimit_async.cli.values import cost_option, duration, limit_option, read_cost, read_key


@click.command()
@click.argument("text", metavar="KEY")
@limit_option
@cost_option
@output.json_option
@naming.options
def peek(text: str, limits: Sequence[str], costs: Sequence[str], as_json: bool) -> None:
    """Show whether a call on KEY would fit, and if not, why. This charges nothing."""
    limiter, cost = naming.limiter(), read_cost(costs)
    key = read_key(limiter, text, limits)

    async def work() -> tuple[Decision, dict[str, int]]:
        decision = await _peek(limiter, key, cost)
        # A block is the answer whatever the limits are.
        await mismatch.check(limiter, key, refuse=not decision.blocked)
        return decision, await overdue_slots(limiter, key, decision)

    decision, overdue = naming.complete(naming.backend_of(limiter), work())
    if limiter.shadow and not decision:
        output.say("the limiter is in shadow mode, so it lets this call through all the same")
    if as_json:
        fields = output.fields(decision)
        for name, slots in overdue.items():
            fields["limits"][name]["overdue"] = slots
        output.print_json({"key": key} | fields)
        return
    table = output.table(*output.FIGURES, "Strategy")
    for name, status in decision.limits.items():
        table.add_row(*output.figures(name, decision), Text(repr(status.strategy)))
    output.show(Text(f"{shown(key)}: {_describe(decision)}"), table)
    for name, slots in overdue.items():
        if slots:
            click.echo(f"{shown(name)}: {slots:,} in use but not renewed; the holder may be dead")


@click.command()
@click.argument("text", metavar="KEY")
@limit_option
@output.json_option
@naming.options
def usage(text: str, limits: Sequence[str], as_json: bool) -> None:
    """Show what KEY has used of each limit, whatever blocks and waiters there are."""
    limiter = naming.limiter()
    key = read_key(limiter, text, limits)

    async def work() -> Mapping[str, Usage]:
        await mismatch.check(limiter, key, refuse=True)
        return await limiter.usage(key)

    by_name = naming.complete(naming.backend_of(limiter), work())
    if as_json:
        output.print_json({"key": key, "limits": {n: u.as_dict() for n, u in by_name.items()}})
        return
    table = output.table("Limit", "Used", "Capacity", "Remaining", "Resets at", "Blocked until")
    for name, each in by_name.items():
        counts = each.used, each.capacity, each.remaining
        cells = ["unlimited" if count is None else f"{count:,}" for count in counts]
        times = _time(each.resets_at), _time(each.blocked_until)
        table.add_row(*map(Text, [shown(name), *cells, *times]))
    output.show(table)


@click.command()
@click.argument("text", metavar="KEY")
@limit_option
@naming.options
def reset(text: str, limits: Sequence[str]) -> None:
    """Forget KEY's usage, and free its slots. A block stays."""
    limiter = naming.limiter()
    key = read_key(limiter, text, limits)

    async def work() -> Decision:
        await mismatch.check(limiter, key, refuse=True)
        await limiter.reset(key)
        return await _peek(limiter, key)

    after = naming.complete(naming.backend_of(limiter), work())
    still = f", but still {_describe(after)}; unblock lifts that" if after.blocked else ""
    click.echo(f"{shown(key)}: reset{still}")


@click.command()
@click.argument("text", metavar="KEY")
@click.argument("seconds", metavar="DURATION", type=duration)
@limit_option
@naming.options
def block(text: str, seconds: float, limits: Sequence[str]) -> None:
    """Deny KEY for DURATION: 90, 15m, 1h30m, forever. A longer block stays as it is."""
    if not seconds:
        raise click.UsageError("a block must last longer than 0; to lift one, use unblock")
    limiter = naming.limiter()
    key = read_key(limiter, text, limits)

    async def work() -> Decision:
        await mismatch.check(limiter, key, refuse=False)
        await limiter.block(key, seconds)
        return await _peek(limiter, key)

    after = naming.complete(naming.backend_of(limiter), work())
    longer = after.retry_after > seconds
    already = f", and was already denied for {spell(after.retry_after)}" if longer else ""
    span = "100 years" if seconds == float("inf") else spell(seconds)
    click.echo(f"{shown(key)}: blocked for {span}{already}")


@click.command()
@click.argument("text", metavar="KEY")
@limit_option
@naming.options
def unblock(text: str, limits: Sequence[str]) -> None:
    """Lift KEY's block. Its usage stays."""
    limiter = naming.limiter()
    key = read_key(limiter, text, limits)

    async def work() -> tuple[Decision, Decision]:
        before = await _peek(limiter, key)
        await mismatch.check(limiter, key, refuse=False)
        await limiter.unblock(key)
        return before, await _peek(limiter, key)

    before, after = naming.complete(naming.backend_of(limiter), work())
    if after.blocked:
        raise Failure(f"{shown(key)} is still blocked, as a whole key; unblock it without --limit")
    still = "" if after else f", but is {_describe(after)}"
    click.echo(f"{shown(key)}: {'unblocked' if before.blocked else 'was not blocked'}{still}")


async def _peek(limiter: AsyncLimiter, key: Key, cost: Cost = 1) -> Decision:
    """Peek at the limits that the key names, ignoring `shadow` and `on_outage`."""
    chosen = {n: s for n, s in limiter.limits.items() if isinstance(key, str) or n in key}
    limits = chosen if limiter._policy.named else list(chosen.values())
    return await AsyncLimiter(limits, limiter.backend, name=limiter.name).peek(key, cost=cost)


def _time(instant: datetime | None) -> str:
    return f"{instant:%Y-%m-%d %H:%M:%S} UTC" if instant else "-"


def _describe(decision: Decision) -> str:
    if decision:
        return "allowed"
    wait = spell(decision.retry_after)
    if decision.blocked and decision.retry_after < math.inf:
        return f"blocked for {wait}"
    if decision.limits[decision.limit_name].strategy.is_leased:
        wait = "as long as its slots are in use"
    return f"denied by limit {shown(decision.limit_name)} for {wait}"
