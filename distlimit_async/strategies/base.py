"""The interface between an algorithm and the backends that run it.

A subclass sets `code`, `blank` and `lua`. Its fields are whole numbers from 0 to below 2^53, and
hold what was used, since limiters with different amounts share a state. Any cost up to `capacity`
must fit a fresh state. Cap what can pile up, as `MAX_USED` and `CENTURY` do.

A constructor takes options as keywords after `(limit, period)`. It sets attributes with `_set`,
records each keyword in `options`, and adds to `shape`, after a `-`, each that is not an amount.

The Lua twin is Lua 5.1, with no global variables. It changes the state, a table, in place:

    return function(limit, span)                         -- of `arguments`
      local twin = { fields = 1 }                        -- the length of `blank`
      function twin.check(s, now, cost, ahead) ... end   -- returns wait, remaining
      function twin.charge(s, now, cost) ... end         -- returns remaining
      function twin.refund(s, now, cost) ... end
      return twin
    end

It also has `settle`, `used`, `shortfall` and `backdate` if the class overrides them. It can use
SECOND, CENTURY, MAX_USED, WRAP, and all of backends/redis/script/helpers.lua. A syntax error in it
fails every limiter that uses it; an error as it runs fails that call alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from distlimit_async import _lua
from distlimit_async.units import (
    DAY,
    MAX_AMOUNT,
    MILLISECOND,
    SECOND,
    Duration,
    amount,
    microseconds,
    spell,
)

# (stamp, lapse, generation, *the strategy's own fields)
#   stamp       when it was last written
#   lapse       when it is like a fresh key again; from then on backends pass a fresh state instead
#   generation  an id that the backend renews whenever the key starts afresh; pass it on unchanged
# A fresh state is (now, now, generation, *blank). `now` is never before `stamp`.
# A receipt is the state that a charge left, kept so that the charge can be settled later.
State = tuple[Any, ...]
STAMP, LAPSE, GENERATION = range(3)


def read_lua(*names: str) -> str:
    """The text of this package's Lua files, joined."""
    return "\n".join(_lua.read_lua(*(Path(__file__).with_name(f"{name}.lua") for name in names)))


class Strategy(ABC):
    """An algorithm with its numbers: a frozen value with pure functions over a key's state.

    Subclassing is provisional; this module describes it. Its methods take and return
    times in whole microseconds.

    Attributes:
        limit: The cost that is allowed in each period.
        period: In seconds. None for a calendar window and for slots.
        capacity: The largest cost that can fit.
    """

    code: ClassVar[str]  # a short name, for stored keys
    lua: ClassVar[str]  # the same algorithm in Lua, which returns a function of `arguments`
    blank: ClassVar[State] = ()  # this strategy's own fields on a fresh key
    has_list: ClassVar[bool] = False  # whether the Lua keeps a Redis list beside the state
    dated: ClassVar[bool] = False  # whether `arguments` depends on the time
    is_leased: ClassVar[bool] = False  # whether a charge is a slot, which its caller releases
    is_learned: ClassVar[bool] = False  # whether it is a `LearnedRate`
    drains: ClassVar[bool] = False  # whether more usage takes longer to lapse, as in a bucket
    # A promise that saves a `check` in process: the second result of `charge` is negative exactly
    # when the cost did not fit.
    charge_tells_fit: ClassVar[bool] = False

    limit: int
    period: float | None
    span: int  # the period, in microseconds
    capacity: int
    options: dict[str, Any]  # the constructor's keywords, where they are not the default
    shape: str  # what limiters must agree on to share a count: never the amounts

    def __init__(self, limit: int, period: Duration) -> None:
        limit, span = amount("limit", limit, 1), microseconds("period", period)
        if not MILLISECOND <= span <= 366 * DAY:
            raise ValueError(f"period must be from 1 ms to 366 days, not {period!r}")
        self._set(limit=limit, period=span / SECOND, span=span, capacity=limit, options={})
        self._set(shape=f"{self.code}-{spell(span)}")

    @abstractmethod
    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        """Return (the wait until `cost` fits, the largest cost that fits now). Change nothing.

        `ahead` is the total cost of calls that go first. With it, the wait may be an estimate.
        """

    @abstractmethod
    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        """Return (the state with `cost` spent, fit or not, the largest cost that fits then).

        The second is shown to users only if `cost` did fit. The new state may be thrown away, if
        another limit denies the call, so `state` must stay valid.
        """

    @abstractmethod
    def refund(self, state: State, now: int, cost: int) -> State:
        """Return the state with the most recent `cost` of usage given back."""

    def settle(self, state: State, now: int, cost: int, receipt: State, held: int) -> State:
        """Give back up to `cost` of one charge of `held`, as far as that charge still counts.

        `receipt` is the state that the charge left, and is of the same generation. This default
        suits strategies in which all usage lapses together.
        """
        return self.refund(state, now, cost)

    def used(self, state: State, now: int) -> int:
        """The cost that counts at `now`. This default cannot see usage beyond the capacity."""
        _, remaining = self.check(state, now, 0, 0)
        return self.capacity - remaining

    def shortfall(self, state: State, now: int, reported: int, receipt: State) -> int:
        """How much usage `state` lacks, if `reported` is the true usage as of `receipt`.

        What has lapsed of that usage since then is not lacking. The result may be negative.
        """
        then = receipt[STAMP]
        unseen = reported - self.used(receipt, then)
        if unseen > 0:
            receipt, _ = self.charge(receipt, then, unseen)
        elif unseen < 0:
            receipt = self.refund(receipt, then, -unseen)
        return self.used(receipt, now) - self.used(state, now) if now < receipt[LAPSE] else 0

    def backdate(self, state: State, now: int, cost: int, receipt: State) -> State:
        """Charge a `shortfall`, so that it lapses as if it had been charged with `receipt`.

        This default suits strategies in which usage does not have an age of its own.
        """
        state, _ = self.charge(state, now, cost)
        return state

    def rate(self, state: State) -> int | None:
        """What a `LearnedRate` has learned."""
        return None

    def next_boundary(self, now: int) -> int | None:
        """When the window that holds `now` closes, if that is the same for every key."""
        return None

    def arguments(self, now: int) -> list[int]:
        """The numbers that the Lua version of this strategy is built from."""
        return [self.limit, self.span]

    @property
    def default_name(self) -> str:
        """The name of a limit that was given none."""
        return spell(self.span)

    @property
    def can_be_booked(self) -> bool:
        """If not, a booked call is charged at once, and no booking holds a call up."""
        return not self.is_leased

    @property
    def state_size(self) -> int:
        """How many of a state's fields are numbers: all, but for a list, which comes last."""
        return 3 + len(self.blank) - self.has_list

    def state_from(self, numbers: Sequence[int]) -> State:
        """A state without its list, which serves as a receipt and for `used` at its own instant."""
        return (*numbers, None) if self.has_list else tuple(numbers)

    def resized(self, limit: int) -> Self:
        """The same strategy with another limit. A burst keeps its ratio to that, rounded down."""
        options = dict(self.options)
        if "burst" in options:
            options["burst"] = min(max(1, options["burst"] * limit // self.limit), MAX_AMOUNT)
        build: Any = type(self)
        other: Self = build(limit, self._per(), **options)
        return other

    def scaled(self, share: float) -> Self:
        """The same strategy with a share of the amounts, rounded down but at least 1."""
        options = {k: self._part(v, share) if k == "burst" else v for k, v in self.options.items()}
        build: Any = type(self)
        smaller: Self = build(self._part(self.limit, share), self._per(), **options)
        return smaller

    @staticmethod
    def _part(amount: int, share: float) -> int:
        return max(1, amount * round(share * 10**9) // 10**9)

    def _per(self) -> object:
        """The constructor's second argument."""
        return self.span // SECOND if self.span % SECOND == 0 else self.period

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen; make a new one to change {name}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.shape, self.limit, self.capacity

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"{type(self).__name__}({self.limit}, {self._per()!r}{options})"


def choice(what: str, value: object, choices: tuple[str, ...]) -> str:
    """Return which of `choices` a user meant, in whatever case and spacing."""
    rule = f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}"
    if not isinstance(value, str):
        raise TypeError(rule)
    word = "_".join(value.lower().replace("-", " ").split())
    if word not in choices:
        raise ValueError(rule)
    return word
