"""The leaky bucket: evenly spaced calls, and no burst."""

from distlimit_async.strategies.base import LAPSE, STAMP, State, Strategy, read_lua
from distlimit_async.units import CENTURY, MAX_USED


class LeakyBucket(Strategy):
    """Evenly spaced calls, with no burst: after each, the next waits `cost * period / limit`.

    This shapes traffic: it is not a token bucket under another name.

    Args:
        limit: The cost that passes in each period, and the largest cost of a call.
        period: Seconds or a `timedelta`, from 1 ms to 366 days.

    Raises:
        TypeError, ValueError: An argument is of the wrong type or out of range.

    Example:
        AsyncLimiter(LeakyBucket(10, 1))  # one call every 0.1 s
    """

    # The state has no fields of its own: its lapse is when the next call may go.
    code = "lb"
    lua = read_lua("leaky_bucket")
    charge_tells_fit = True
    drains = True

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        _, free_at, _ = state
        wait = min(free_at - now + self._time_for(ahead), CENTURY)
        return wait, 0 if wait else self.limit

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        _, free_at, generation = state
        early = free_at - now
        busy = early + self._time_for(cost)
        return (now, now + (busy if busy < CENTURY else CENTURY), generation), -early

    def refund(self, state: State, now: int, cost: int) -> State:
        _, free_at, generation = state
        return now, max(now, free_at - self._time_for(cost)), generation

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        _, free_at, generation = state
        # A charge that met a cap has added less time than its cost.
        own = min(self._time_for(held), receipt[LAPSE] - receipt[STAMP])
        unspent = min(own - self._time_for(held - cost), receipt[STAMP] + own - now)
        return now, max(now, free_at - max(unspent, 0)), generation

    def used(self, state: State, now: int) -> int:
        """The least cost that would hold the next call back for as long as it still must wait."""
        busy: int = state[LAPSE] - now
        return min((busy - 1) * self.limit // self.span + 1, MAX_USED) if busy > 0 else 0

    def _time_for(self, cost: int) -> int:
        return -(-cost * self.span // self.limit)
