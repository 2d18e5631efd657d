"""Bringing the counts of an admitted call down to what its provider says is left."""

from collections.abc import Mapping
from typing import NamedTuple

from distlimit_async._core.changes import Lower
from distlimit_async._engine.floors import Floors
from distlimit_async._engine.permit import Permit
from distlimit_async.strategies import LearnedRate
from distlimit_async.strategies.special_amounts import SpecialAmount


class Report(NamedTuple):
    """What a provider has left of one limit."""

    remaining: int
    tolerance: int = 0  # how much more it may have, because it rounds


def floors_for(permit: Permit, reports: Mapping[str, Report], headroom: float = 0) -> Floors:
    """What lowers the permit's counts to these reports.

    Args:
        reports: By the name of our limit.
        headroom: The share of each limit's capacity to leave with the provider. It can overdraw.
    """
    tier, call, answer = permit._tier, permit._call, permit._answer
    changes: list[Lower] = []
    if answer.degraded:  # The backend was out a moment ago, and has no charge to date them by.
        return Floors(tier, changes)
    for index, (_, name, strategy, _) in enumerate(tier.policy.limits):
        report = reports.get(name)
        if (
            report is None
            or isinstance(strategy, SpecialAmount | LearnedRate)
            or strategy.is_leased
        ):
            continue  # The first two have no capacity to go by, and slots are not a quota.
        used = strategy.capacity - report.remaining + round(strategy.capacity * headroom)
        if used > 0:
            key, receipt = call.keys[index], answer.receipt(index)
            changes.append(Lower(index, key, used, receipt, report.tolerance))
    return Floors(tier, changes)
