"""Bringing the counts of an admitted call down to what its provider says is left."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from distlimit_async._core.changes import Lower
from distlimit_async._engine.permit import Permit
from distlimit_async.errors import BackendUnavailable
from distlimit_async.strategies.special_amounts import SpecialAmount

_log = logging.getLogger("distlimit_async")


class Report(NamedTuple):
    """What a provider has left of one limit."""

    remaining: int
    tolerance: int = 0  # how much more it may have, because it rounds


async def follow(permit: Permit, reports: Mapping[str, Report], headroom: float = 0) -> None:
    """Lower the permit's counts, in one step. An outage is logged, not raised.

    Args:
        reports: By the name of our limit.
        headroom: The share of each limit's capacity to leave with the provider. It can overdraw.
    """
    tier, call, answer = permit._tier, permit._call, permit._answer
    if answer.degraded:
        return  # The backend was out a moment ago, and has no charge to date the reports by.
    changes = []
    for index, (_, name, strategy, _) in enumerate(tier.policy.limits):
        report = reports.get(name)
        if report is None or isinstance(strategy, SpecialAmount):  # It has no capacity to go by.
            continue
        used = strategy.capacity - report.remaining + round(strategy.capacity * headroom)
        if used > 0:
            key, receipt = call.keys[index], answer.receipt(index)
            changes.append(Lower(index, key, used, receipt, report.tolerance))
    try:
        results = await tier.gate.counts.adjust(changes) if changes else []
    except BackendUnavailable as outage:
        _log.warning("could not follow the provider of %r: %s", tier.reporter.name, outage)
        return
    for change, charged in zip(changes, results, strict=True):
        tier.reporter.charged(change.index, change.key, charged.cost, charged.receipt)
