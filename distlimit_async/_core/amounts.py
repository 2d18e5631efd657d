"""What overrides and scales make of a tier's amounts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from distlimit_async._core.policy import Policy
from distlimit_async._core.records import ALL_LIMITS, Amount, Factor, read_override
from distlimit_async.calls import Limit
from distlimit_async.strategies.special_amounts import amount_of
from distlimit_async.units import ENDLESS, MAX_AMOUNT


def amounts_at(
    instant: int, policy: Policy, overrides: Sequence[str], scales: Mapping[str, Factor]
) -> tuple[dict[str, float], int]:
    """The amounts that differ from the policy's own, and until when they hold.

    `overrides` has the record of each limit's key.
    """
    amounts, until = {}, ENDLESS
    for limit, text in zip(policy.limits, overrides, strict=True):
        own = math.inf if (n := amount_of(limit.strategy)) is None else n
        amount, ends = read_override(text).get(limit.name, Amount(own, ENDLESS))
        if ends <= instant:
            amount, ends = own, ENDLESS
        live = (each for each in _scales_of(limit, scales) if each.until > instant)
        factor, scale_ends = next(live, Factor(1, ENDLESS))
        if (amount := _scaled(amount, factor)) != own:
            amounts[limit.name] = amount
        until = min(until, ends, scale_ends)
    return amounts, until


def _scales_of(limit: Limit, scales: Mapping[str, Factor]) -> Iterator[Factor]:
    """One that names the limit comes first. They do not multiply each other."""
    is_calendar = limit.strategy.period is None and not limit.strategy.is_leased
    for name in [limit.name] if is_calendar else [limit.name, ALL_LIMITS]:
        if name in scales:
            yield scales[name]


def _scaled(amount: float, factor: float) -> float:
    if amount in (0, math.inf):
        return amount
    exact = int(amount) * Fraction(repr(factor))  # as it was written: in floats, 0.29 * 100 < 29
    return min(max(math.floor(exact), 1), MAX_AMOUNT) if factor else 0
