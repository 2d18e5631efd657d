"""The leaky bucket: evenly spaced calls, and no burst."""

from distlimit_async.strategies.base import State, Strategy, read_lua
from distlimit_async.units import CENTURY


class LeakyBucket(Strategy):
    """An outlet that passes one call at a time, and is then busy for `cost * period / limit`.

    This shapes traffic: it is not a token bucket under another name. The state is nothing but
    its lapse, which is when the outlet is free again.
    """

    code = "lb"
    lua = read_lua("leaky_bucket")
    charge_tells_fit = True

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        wait = min(state[1] - now + self._time_for(ahead), CENTURY)
        return wait, 0 if wait else self.limit

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        early = state[1] - now
        busy = early + self._time_for(cost)
        return (now, now + (busy if busy < CENTURY else CENTURY), state[2]), -early

    def refund(self, state: State, now: int, cost: int) -> State:
        return now, max(now, state[1] - self._time_for(cost)), state[2]

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        own = min(self._time_for(held), CENTURY)
        unspent = min(own - self._time_for(held - cost), receipt[0] + own - now)
        return now, max(now, state[1] - max(unspent, 0)), state[2]

    def _time_for(self, cost: int) -> int:
        return -(-cost * self.span // self.limit)
