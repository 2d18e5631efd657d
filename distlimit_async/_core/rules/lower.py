"""Lowering a count to what a provider, who also sees other people's calls, says is left.

A report may arrive long after it was made, and reports arrive in any order. So:

1. A report is taken to be as old as it can be: as old as the charge for the call that it answers.
2. It is aged to the present by the limit's own strategy, as if nobody had called since.
3. Usage is raised to that level. It is not raised by an amount, so a repeat changes nothing.

This errs towards taking too little, which the next report corrects. To take too much would be
for good, because no report raises a count.
"""

from distlimit_async._core.changes import NOTHING_CHARGED, Charged, Lower
from distlimit_async._core.rules.count import Count
from distlimit_async.strategies.base import STAMP


def lower(count: Count, report: Lower) -> Charged:
    """Charge what the count lacks of the reported usage."""
    strategy, state, at, receipt = count.stored.strategy, count.state, count.at, report.receipt
    if receipt is not None and receipt[STAMP] > at:
        receipt = None  # The clock has stepped back, so it dates nothing.
    if receipt is None:
        shortfall = report.used - strategy.used(state, at)
    else:
        shortfall = strategy.shortfall(state, at, report.used, receipt)
    if shortfall <= report.tolerance:
        return NOTHING_CHARGED
    if receipt is None:
        count.state, _ = strategy.charge(state, at, shortfall)
    else:
        count.state = strategy.backdate(state, at, shortfall, receipt)
    return Charged(shortfall, count.state)
