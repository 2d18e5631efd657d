"""Reads `warn_at`: the usage at which each limit warns its observers."""

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

from distlimit_async.calls import Limit
from distlimit_async.strategies import LearnedRate
from distlimit_async.strategies.special_amounts import SpecialAmount

WarnAt = float | Mapping[str, float] | None
Shares = Fraction | dict[str, Fraction] | None  # `WarnAt`, checked


def checked_shares(warn_at: WarnAt) -> Shares:
    if isinstance(warn_at, Mapping):
        return {name: _share(f"warn_at for {name!r}", share) for name, share in warn_at.items()}
    return None if warn_at is None else _share("warn_at", warn_at)


def check_names(shares: Shares, names: Collection[str]) -> None:
    for name in shares if isinstance(shares, dict) else ():
        if name not in names:
            known = ", ".join(map(repr, names))
            raise ValueError(f"warn_at names {name!r}, but the limits are {known}")


def _share(what: str, share: object) -> Fraction:
    rule = f"{what} must be a share above 0 and at most 1, such as 0.8, not {share!r}"
    if not isinstance(share, int | float) or isinstance(share, bool):
        raise TypeError(rule)
    if not 0 < share <= 1:
        raise ValueError(rule)
    return Fraction(repr(float(share)))  # as it was written: in floats, 0.07 * 100 is above 7


def levels_for(limits: Sequence[Limit], shares: Shares) -> dict[int, int]:
    """By the index of each limit that warns."""
    levels = {}
    for index, limit in enumerate(limits):
        share = shares.get(limit.name) if isinstance(shares, dict) else shares
        if share and not isinstance(limit.strategy, SpecialAmount | LearnedRate):
            levels[index] = math.ceil(share * limit.strategy.capacity)
    return levels
