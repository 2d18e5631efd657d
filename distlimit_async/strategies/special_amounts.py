"""The two amounts that no algorithm has to know of: no limit at all, and nothing at all.

Each wraps a strategy that goes on counting, so a key keeps its usage whatever tier it moves to.
"""

from functools import lru_cache
from typing import ClassVar, Self

from distlimit_async.strategies.base import GENERATION, LAPSE, STAMP, State, Strategy, read_lua
from distlimit_async.units import CENTURY, MAX_AMOUNT, NEVER

_LUA = read_lua("special_amounts")


@lru_cache(maxsize=64)
def _lua_around(counter: str) -> str:
    return _LUA.replace("THE_COUNTER", counter)


class SpecialAmount(Strategy):
    """Counts as `counter` does, and gives every call that costs anything the same answer."""

    charge_tells_fit = True
    room: ClassVar[int]
    wait: ClassVar[int]

    counter: Strategy
    _longest: int  # for which a charge keeps the count from lapsing

    def __init__(self, counter: Strategy) -> None:
        shared = ("period", "span", "shape", "blank", "has_list", "dated", "is_leased", "drains")
        self._set(**{name: getattr(counter, name) for name in shared})
        self._set(code=f"special-{counter.code}", lua=_lua_around(counter.lua))
        self._set(counter=counter, options={"counter": counter})
        self._set(limit=self.room, capacity=self.room, _longest=CENTURY)

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        return self.wait if cost else 0, self.room

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        state, _ = self.counter.charge(state, now, cost)
        if state[LAPSE] > now + self._longest:
            state = state[STAMP], now + self._longest, *state[GENERATION:]
        return state, -1 if self.wait and cost else self.room

    def refund(self, state: State, now: int, cost: int) -> State:
        return self.counter.refund(state, now, cost)

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        return self.counter.settle(state, now, cost, receipt, held)

    def used(self, state: State, now: int) -> int:
        return self.counter.used(state, now)

    def next_boundary(self, now: int) -> int | None:
        return self.counter.next_boundary(now)

    def arguments(self, now: int) -> list[int]:
        return [self.wait, self.room, self._longest, *self.counter.arguments(now)]

    @property
    def default_name(self) -> str:
        return self.counter.default_name

    def scaled(self, share: float) -> Self:
        return self

    def _identity(self) -> tuple[object, ...]:
        return self.counter._identity()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.counter,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.counter!r})"


class Unlimited(SpecialAmount):
    """An amount of `math.inf`. Its capacity is the largest cost that there is."""

    room, wait = MAX_AMOUNT, 0
    can_be_booked = False

    def __init__(self, counter: Strategy) -> None:
        super().__init__(counter)
        # A bucket would otherwise run up years of debt, to be paid off after a downgrade.
        if counter.drains:
            self._set(_longest=min(-(-counter.capacity // counter.limit) * counter.span, CENTURY))


class Suspended(SpecialAmount):
    """An amount of 0."""

    room, wait = 0, NEVER


def with_amount(strategy: Strategy, amount: int | None) -> Strategy:
    """The strategy that shares this one's counts and has that amount. None is no limit."""
    counter = strategy.counter if isinstance(strategy, SpecialAmount) else strategy
    if amount is None:
        return Unlimited(counter)
    return counter.resized(amount) if amount else Suspended(counter)


def amount_of(strategy: Strategy) -> int | None:
    """What `with_amount` was, or could have been, given."""
    return None if isinstance(strategy, Unlimited) else strategy.limit
