"""The commands that read or change one key."""

from collections.abc import Iterator, Mapping, Sequence

import click
from rich.text import Text

from distlimit_async import AsyncLimiter, Decision, Override, Usage
from distlimit_async._engine import survey
from distlimit_async.backends.listing import Scope
from distlimit_async.calls import Key, stored_key
from distlimit_async.cli import amounts, mismatch, naming, output, stored
from distlimit_async.cli.output import Failure, shown, spell
from distlimit_async.cli.slots import SlotsInUse, slots_of
from distlimit_async.cli.values import cost_option, duration, limit_option, read_cost, read_key


@click.command()
@click.argument("text", metavar="KEY")
@limit_option
@cost_option
@output.json_option
@naming.options
def peek(text: str, limits: Sequence[str], costs: Sequence[str], as_json: bool) -> None:
    """Show whether a call on KEY would fit, and if not, why. This charges nothing."""
    cost = read_cost(costs)
    limiter, key = naming.limiter_and_key(text, limits)

    async def work() -> tuple[Decision, list[Override], dict[str, SlotsInUse], list[str]]:
        decision = await stored.peek(limiter, key, cost)
        # A block is the answer whatever the limits are.
        await mismatch.check(limiter, key, refuse=not decision.blocked)
        changes, slots = await _changes_for(limiter, key), await slots_of(limiter, key, decision)
        return decision, changes, slots, [*_hints(decision, await limiter.usage(key))]

    decision, changes, slots, hints = naming.complete(naming.backend_of(limiter), work())
    if limiter.shadow and not decision:
        output.say("the limiter is in shadow mode, so it lets this call through all the same")
    if as_json:
        fields = output.fields(decision)
        fields["overrides"] = [each.as_dict() for each in changes]
        for name, in_use in slots.items():
            fields["limits"][name] |= in_use.fields()
        output.print_json({"key": key} | fields)
        return
    table = output.table(*output.FIGURES, "Strategy")
    for name, status in decision.limits.items():
        table.add_row(*output.figures(name, decision), Text(repr(status.strategy)))
    output.show(Text(f"{shown(key)}: {output.verdict(decision)}"), table)
    for each in changes:
        whose = "Scale" if each.key is None else f"Override of {shown(each.key)}"
        click.echo(f"{whose}: {amounts.describe(each)}")
    for name, in_use in slots.items():
        for line in in_use.lines():
            click.echo(f"{shown(name)}: {line}")
    for hint in hints:
        click.echo(hint)


@click.command()
@click.argument("text", metavar="KEY")
@limit_option
@naming.options
def reset(text: str, limits: Sequence[str]) -> None:
    """Forget KEY's usage, and free its slots. A block or an override stays."""
    limiter, key = naming.limiter_and_key(text, limits)

    async def work() -> Decision:
        await mismatch.check(limiter, key, refuse=True)
        await limiter.reset(key)
        return await stored.peek(limiter, key)

    after = naming.complete(naming.backend_of(limiter), work())
    still = f", but still {output.verdict(after)}; unblock lifts that" if after.blocked else ""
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
        return await stored.peek(limiter, key)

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
        before = await stored.peek(limiter, key)
        await mismatch.check(limiter, key, refuse=False)
        await limiter.unblock(key)
        return before, await stored.peek(limiter, key)

    before, after = naming.complete(naming.backend_of(limiter), work())
    if after.blocked:
        raise Failure(f"{shown(key)} is still blocked, as a whole key; unblock it without --limit")
    still = "" if after else f", but is {output.verdict(after)}"
    click.echo(f"{shown(key)}: {'unblocked' if before.blocked else 'was not blocked'}{still}")


@click.command()
@click.argument("key", metavar="KEY")
@naming.options
def forget(key: str) -> None:
    """Erase all that is stored for KEY: its counts under any limits, its block and its override."""
    limiter = naming.limiter()

    async def work() -> bool:
        pages = stored.pages(limiter, Scope(stored_key(key)))
        if not (was_there := any([page async for page in pages])):
            await mismatch.check(limiter, None, refuse=False)
        await limiter.forget(key)
        return was_there

    was_there = naming.complete(naming.backend_of(limiter), work())
    click.echo(f"{shown(key)}: {'forgotten' if was_there else 'had no count, block or override'}")


async def _changes_for(limiter: AsyncLimiter, key: Key) -> list[Override]:
    """The scales, and the key's overrides."""
    scales = await survey.scales(limiter._tier, limiter._engine.in_force)
    return scales + await amounts.overrides_of(limiter, key)


def _hints(decision: Decision, usage: Mapping[str, Usage]) -> Iterator[str]:
    """Signs that the key or the tier is not the one that was meant."""
    if decision and not any(each.used or each.rate for each in usage.values()):
        yield "It has no usage now. If it should, check that this is the key that the program uses."
    for name, each in usage.items():
        if each.capacity and each.used > each.capacity:
            used = f"It has used {each.used:,} of {shown(name)}"
            yield f"{used}. If it is on a larger plan, name that tier."
