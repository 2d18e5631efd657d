"""Evenly spaced calls, at a rate that is learned from the other side's refusals."""

import math
from operator import attrgetter
from pathlib import Path
from typing import Self

from distlimit_async import _lua
from distlimit_async.strategies import learning
from distlimit_async.strategies.base import GENERATION, LAPSE, STAMP, State, Strategy
from distlimit_async.strategies.learning import CALL, KEPT_FOR, Bounds, Pace, Refusal
from distlimit_async.units import CENTURY, MAX_USED, SECOND, Duration

_LEAST, _MOST = 1e-6, 10**9  # calls in a period
_fields_of = attrgetter(*Pace.__slots__)
_RANGE = 100  # by default, to each side of the first guess


class LearnedRate(Strategy):
    """Evenly spaced calls, at a rate that all processes learn together for each key.

    HTTP clients report refusals by themselves; anything else calls `permit.refused()`. The rate
    rises only while it holds calls up, and is forgotten after a day without any. An amount, as in
    `with_amounts`, an override or a scale, is its `maximum`.

    Args:
        initial: The first guess at the cost that may pass in each period. It may be a fraction.
        period: Seconds or a `timedelta`, from 1 ms to 366 days.
        minimum: The lowest that it falls to. By default a hundredth of `initial`.
        maximum: The highest that it rises to, up to 10^9. By default a hundred times `initial`.

    Raises:
        TypeError, ValueError: An argument is of the wrong type or out of range.

    Example:
        polite = AsyncLimiter(LearnedRate(2, 1, maximum=200), backend, name="crawl")
    """

    # The state's own fields are those of a `Pace` but the first: the state lapses a day after that.
    code = "lr"
    lua = _lua.read_lua(
        Path(__file__).with_suffix(".lua"),
        constants={name: value for name, value in vars(learning).items() if name.isupper()},
    )[0]
    blank = (0,) * (len(Pace.__slots__) - 1)
    charge_tells_fit = drains = is_learned = True

    initial: float
    minimum: float
    maximum: float
    _bounds: Bounds

    def __init__(
        self,
        initial: float,
        period: Duration,
        *,
        minimum: float | None = None,
        maximum: float | None = None,
    ) -> None:
        options = {"minimum": minimum, "maximum": maximum}
        _check("initial", initial, _LEAST, _MOST)
        minimum = max(initial / _RANGE, _LEAST) if minimum is None else minimum
        maximum = min(initial * _RANGE, _MOST) if maximum is None else maximum
        _check("minimum", minimum, _LEAST, initial)
        _check("maximum", maximum, initial, _MOST)
        super().__init__(-(-round(maximum * CALL) // CALL), period)
        rates = (round(each * CALL) for each in (initial, minimum, maximum))
        self._set(initial=initial, minimum=minimum, maximum=maximum)
        self._set(_bounds=Bounds(*rates, span=self.span))  # type: ignore[misc]
        self._set(options={name: value for name, value in options.items() if value is not None})

    def check(self, state: State, now: int, cost: int, ahead: int) -> tuple[int, int]:
        pace = _pace_in(state)
        wait = max(pace.free_at - now, 0) + self._time_for(ahead, pace)
        return min(wait, CENTURY), 0 if wait else self.limit

    def charge(self, state: State, now: int, cost: int) -> tuple[State, int]:
        pace = _pace_in(state)
        early = max(pace.free_at - now, 0)
        learning.admit(pace, now, cost, self._bounds)
        return _state_of(pace, now, state), -early

    def refund(self, state: State, now: int, cost: int) -> State:
        pace = _pace_in(state)
        if pace.shut_for:  # A probe that was never sent shows nothing.
            pace.probe_at = 0
        elif pace.free_at > now:
            pace.free_at = max(pace.free_at - self._time_for(cost, pace), now)
        return _state_of(pace, now, state)

    def refused(self, state: State, now: int, cost: int, receipt: State, retry_after: int) -> State:
        """Return the state once the other side has refused the call with this receipt."""
        pace, refusal = (
            _pace_in(state),
            Refusal(cost, receipt[STAMP], _pace_in(receipt), retry_after),
        )
        learning.refuse(pace, now, refusal, self._bounds)
        return _state_of(pace, now, state)

    def used(self, state: State, now: int) -> int:
        """About the cost that would hold the next call back for as long as it still must wait."""
        pace = _pace_in(state)
        wait = max(pace.free_at - now, 0)
        return min(math.ceil(wait / self._time_for(1, pace)), MAX_USED)

    def rate(self, state: State) -> int:
        return learning.rate_of(_pace_in(state), self._bounds)

    def per_second(self, rate: int) -> float:
        return rate * SECOND / (CALL * self.span)

    def idle_from(self, lapse: int) -> int:
        return lapse - KEPT_FOR

    def arguments(self, now: int) -> list[int]:
        return [*self._bounds]

    def resized(self, limit: int) -> Self:
        return self._with(min(self.initial, limit), min(self.minimum, limit), min(limit, _MOST))

    def scaled(self, share: float) -> Self:
        rates = self.initial, self.minimum, self.maximum
        return self._with(*(max(each * share, _LEAST) for each in rates))

    def _with(self, initial: float, minimum: float, maximum: float) -> Self:
        return type(self)(initial, self.span / SECOND, minimum=minimum, maximum=maximum)

    def _time_for(self, cost: int, pace: Pace) -> int:
        return learning.time_for(cost, learning.rate_of(pace, self._bounds), self._bounds)

    def _identity(self) -> tuple[object, ...]:
        return self.shape, self._bounds

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"{type(self).__name__}({self.initial!r}, {self._per()!r}{options})"


def _check(what: str, rate: object, least: float, most: float) -> None:
    rule = f"{what} must be a number from {least:g} to {most:g}, not {rate!r}"
    if not isinstance(rate, int | float) or isinstance(rate, bool):
        raise TypeError(rule)
    if not least <= rate <= most:
        raise ValueError(rule)


def _pace_in(state: State) -> Pace:
    return Pace(state[LAPSE] - KEPT_FOR, *state[GENERATION + 1 :])


def _state_of(pace: Pace, now: int, old: State) -> State:
    free_at, *fields = _fields_of(pace)
    return now, free_at + KEPT_FOR, old[GENERATION], *fields
