"""Reads what operators type for a duration, a factor, a key, a cost and amounts."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

import click

from distlimit_async._api.limiter import AsyncLimiter
from distlimit_async._core.policy import Amounts
from distlimit_async._core.rates import parse_rates
from distlimit_async.calls import Cost, Key
from distlimit_async.units import CENTURY, SECOND

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_LEAST_PERCENTAGE = 10  # A factor from this up needs a sign to say that it is not one.
_TERM = rf"({_NUMBER}) ?([a-z]+) ?"

limit_option = click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME[=KEY]",
    help="Make the key a mapping: this named limit, with KEY or a key of its own. Repeatable.",
)
cost_option = click.option(
    "--cost",
    "costs",
    multiple=True,
    metavar="[NAME=]N",
    help="The call's cost, for every limit or for a named one. Repeatable.  [default: 1]",
)


def duration(text: str) -> float:
    """Seconds, from `90`, `15m`, `1h30m`, `2 days` or `forever`.

    It raises click's own error, as click 8.2 leaves out the message of a `ValueError`.
    """
    words = " ".join(text.lower().split())
    rule = f"write a duration like 90, 15m, 1h30m or 7d (ms, s, m, h, d, w), not {text!r}"
    if words in ("forever", "inf"):
        return math.inf
    if re.search(r"\d ?M\b", text) and re.fullmatch(rf"{_NUMBER} ?m", words):
        raise click.BadParameter(f"{text!r} could be months; write 1m for a minute, or 30d")
    if re.fullmatch(_NUMBER, words):
        words += "s"
    if not re.fullmatch(f"(?:{_TERM})+", words):
        raise click.BadParameter(rule)
    try:
        terms = re.findall(_TERM, words)
        seconds = sum(float(number) * _seconds_in(unit) for number, unit in terms)
    except ValueError:
        raise click.BadParameter(rule) from None
    if seconds * SECOND > CENTURY:
        raise click.BadParameter(f"a duration is at most 100 years, or 'forever', not {text!r}")
    return seconds


def _seconds_in(unit: str) -> float:
    """The units are those of a rate string."""
    ((_, period),) = parse_rates(f"1/{unit}")
    return period


def factor(text: str) -> float:
    """From `0.5`, `50%`, `1/2` or `0.5x`."""
    if not (
        found := re.fullmatch(rf"x?({_NUMBER}|[0-9]+/[1-9][0-9]*) ?([%x]?)", text.strip().lower())
    ):
        raise click.BadParameter(f"write a factor like 0.5, 50% or 1/2, not {text!r}")
    number = Fraction(found[1])
    if number >= _LEAST_PERCENTAGE and found[0] == found[1]:
        raise click.BadParameter(f"{text!r} could be a percentage; write {number}% or {number}x")
    return float(number / (100 if found[2] == "%" else 1))


def by_name(option: str, items: Sequence[str]) -> dict[str, str]:
    """Read the values of a repeated option that are each `NAME=VALUE`."""
    found = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            raise click.UsageError(f"{option} {item!r} needs a limit's name too: NAME={item}")
        if (name := name.strip()) in found:
            raise click.UsageError(f"{option} names {name!r} twice")
        found[name] = value
    return found


def read_key(limiter: AsyncLimiter, key: str, limits: Sequence[str]) -> Key:
    """KEY itself, or the mapping that `--limit` makes of it."""
    if not limits:
        return key
    if not limiter._policy.named:
        raise click.UsageError("--limit needs limits with names, like --rate user=10/s")
    if all("=" in item for item in limits):
        raise click.UsageError(f"no limit gets the key {key!r}; give one --limit without '='")
    items = [item if "=" in item else f"{item}={key}" for item in limits]
    keys = by_name("--limit", items)
    limiter._policy.named_keys(keys)  # raises if a limit is unknown
    return keys


def read_cost(costs: Sequence[str]) -> Cost:
    if not costs:
        return 1
    if len(costs) == 1 and "=" not in costs[0]:
        return whole_number("--cost", costs[0])
    return {name: whole_number("--cost", text) for name, text in by_name("--cost", costs).items()}


def read_amounts(amounts: Sequence[str], names: Sequence[str]) -> Amounts:
    """`names` are those of the limits that the amounts may be for."""

    def amount(text: str) -> float:
        is_unlimited = text.strip().lower() in ("unlimited", "inf", "infinity")
        return math.inf if is_unlimited else whole_number("an amount, if not 'unlimited',", text)

    if len(amounts) == len(names) == 1 and "=" not in amounts[0]:
        return amount(amounts[0])
    for text in (each for each in amounts if "=" not in each):
        is_duration = re.fullmatch(f"(?:{_TERM})+", text.lower()) and text not in names
        advice = (
            f"--for {text}"
            if is_duration
            else f"each amount like {names[-1].partition('=')[0]}=500"
        )
        raise click.UsageError(f"{text!r} is not NAME=AMOUNT; write {advice}")
    return {name: amount(text) for name, text in by_name("the amount", amounts).items()}


def whole_number(option: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6}", text.strip()):
        raise click.UsageError(f"{option} must be a whole number from 0 up, not {text!r}")
    return int(text.replace(",", ""))
