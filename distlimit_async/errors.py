"""What a limiter raises, split by whose fault it is. Pickles name these by this module."""

import math

from distlimit_async.decision import Decision


class LimiterError(Exception):
    """The base of this package's errors."""


class RateLimitExceeded(LimiterError):
    """Not yet: the call does not fit within the time that it may wait. Nothing was charged.

    Attributes:
        decision: The denial, with each limit's figures.
    """

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    @property
    def retry_after(self) -> float:
        """Seconds until the call fits."""
        return self.decision.retry_after

    def __str__(self) -> str:
        decision = self.decision
        if self.retry_after == math.inf:
            return f"limit {decision.limit_name!r} has an amount of 0, so no wait would help"
        cause = "the key is blocked" if decision.blocked else f"over limit {decision.limit_name!r}"
        return f"{cause}; retry after {self.retry_after} s"


class CostTooLarge(LimiterError, ValueError):
    """Never: the cost is more than the limit holds, so no wait would help.

    Attributes:
        cost: What the call asked for.
        capacity: The largest cost that the limit can admit.
        limit_name: Which limit that is.
    """

    def __init__(self, cost: int, capacity: int, limit_name: str) -> None:
        super().__init__(cost, capacity, limit_name)
        self.cost = cost
        self.capacity = capacity
        self.limit_name = limit_name

    def __str__(self) -> str:
        return (
            f"a cost of {self.cost} can never fit limit {self.limit_name!r}, "
            f"whose capacity is {self.capacity}"
        )


class Deadlock(LimiterError):
    """Never: the call would wait for something that cannot happen while it waits."""


class BackendUnavailable(LimiterError):
    """An outage: the backend cannot decide now. `on_outage` chooses what happens instead."""

    _may_have_run = False  # The call was sent, and its reply was lost.


class BackendMisconfigured(LimiterError):
    """A fault that will not pass by itself, such as a wrong password. It is always raised."""


def has_not_run(error: BaseException) -> bool:
    """Whether a request that failed is sure to have changed nothing."""
    return isinstance(error, BackendUnavailable) and not error._may_have_run
