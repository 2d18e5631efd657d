"""What a limiter says about a call. Pickles name these classes by this module."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from distlimit_async.calls import Answer, Key, Limit, Status, Verdict
from distlimit_async.strategies import LearnedRate, Strategy
from distlimit_async.strategies.special_amounts import Unlimited
from distlimit_async.units import FOREVER, SECOND

_DENIED, _BLOCKED, _DEGRADED, _SHADOWED = 1, 2, 4, 8  # the flags in a pickle

_new = object.__new__
_FIGURES = ("allowed", "remaining", "capacity", "retry_after", "reset_after", "limit_name")
_FLAGS = ("blocked", "degraded", "shadowed")


@dataclass(frozen=True, slots=True)
class LimitStatus:
    """One limit's own part in a decision.

    Attributes:
        remaining: The largest cost that would fit this limit now, after the call.
        capacity: What `remaining` is on a fresh key.
        retry_after: Seconds until the call fits this limit; 0 if it does.
        reset_after: Seconds until the key is like a fresh one under this limit.
        strategy: The limit itself.
        rate: What a `LearnedRate` has learned, in calls a second; None for any other limit.
    """

    remaining: int
    capacity: int
    retry_after: float
    reset_after: float
    strategy: Strategy
    rate: float | None = None


class Decision:
    """The verdict on one call. It is immutable, and true when the call is allowed.

    Limiters make these. Their figures are as of the moment of the call.
    """

    __slots__ = ("_answer", "_key")

    _answer: Answer
    _key: Key

    def __init__(self, limits: Sequence[Limit], pickled: Sequence[Any]) -> None:
        """Load a pickle: the flags; each limit's wait, remaining, reset and rate; and any key."""
        flags, *figures = pickled
        self._key = figures.pop() if len(figures) % 4 else ""
        self._answer = Verdict(
            statuses=list(map(Status, limits, *(figures[n::4] for n in range(4)))),
            allowed=not flags & _DENIED,
            blocked=bool(flags & _BLOCKED),
            degraded=bool(flags & _DEGRADED),
            shadowed=bool(flags & _SHADOWED),
        )

    def __reduce__(self) -> tuple[object, ...]:
        answer, figures = self._answer, [self._flags()]
        for index, each in enumerate(statuses := answer.statuses):
            figures += each.wait, each.remaining, each.reset, answer.rate(index, each) or 0
        return Decision, (tuple(each.limit for each in statuses), (*figures, self.key))

    def __bool__(self) -> bool:
        return self._answer.allowed

    @property
    def allowed(self) -> bool:
        """Whether the call goes ahead."""
        return self._answer.allowed

    @property
    def key(self) -> Key:
        """The call's key. Of an `AnyOf`, the one that was charged, or else that fits soonest."""
        return self._key

    @property
    def remaining(self) -> int:
        """The largest cost that would fit now, after this call. Of several limits, the least."""
        _, remaining = self._answer.scarcest()
        return remaining

    @property
    def capacity(self) -> int:
        """What `remaining` is on a fresh key."""
        limit, _ = self._answer.scarcest()
        return limit.strategy.capacity

    @property
    def retry_after(self) -> float:
        """Seconds until this same call fits; 0 if it does, and `math.inf` under an amount of 0."""
        return _seconds(self._answer.wait)

    @property
    def reset_after(self) -> float:
        """Seconds until the key is like a fresh one."""
        return max([status.reset for status in self._answer.statuses]) / SECOND

    @property
    def limit_name(self) -> str:
        """The limit with the longest wait, or else the one that `remaining` describes."""
        answer = self._answer
        if answer.shadowed or not answer.allowed:
            return max(answer.statuses, key=lambda status: status.wait).limit.name
        limit, _ = answer.scarcest()
        return limit.name

    @property
    def limits(self) -> Mapping[str, LimitStatus]:
        """Each limit's own figures, by name."""
        by_name = {}
        for index, status in enumerate(self._answer.statuses):
            strategy, rate = status.limit.strategy, None
            if isinstance(strategy, LearnedRate) and (learned := self._answer.rate(index, status)):
                rate = strategy.per_second(learned)
            wait, reset = _seconds(status.wait), status.reset / SECOND
            figures = LimitStatus(status.remaining, strategy.capacity, wait, reset, strategy, rate)
            by_name[status.limit.name] = figures
        return MappingProxyType(by_name)

    @property
    def blocked(self) -> bool:
        """Whether `block` denied the call."""
        return self._answer.blocked

    @property
    def degraded(self) -> bool:
        """Whether `on_outage` decided, because the backend could not."""
        return self._answer.degraded

    @property
    def shadowed(self) -> bool:
        """Whether the call would have been denied but for `shadow`."""
        return self._answer.shadowed

    def as_dict(self) -> dict[str, Any]:
        """The fields as plain values for strict JSON, in which whatever is infinite is None."""
        scarcest, _ = self._answer.scarcest()
        limits = {
            name: _plain_figures(status, status.strategy)
            | {"strategy": repr(status.strategy)}
            | ({} if status.rate is None else {"rate": status.rate})
            for name, status in self.limits.items()
        }
        return {
            "allowed": self.allowed,
            **_plain_figures(self, scarcest.strategy),
            **{name: getattr(self, name) for name in ("limit_name", *_FLAGS)},
            "limits": limits,
        }

    def __eq__(self, other: object) -> bool:
        return self._values() == other._values() if type(other) is Decision else NotImplemented

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        shown = [*_FIGURES, *(flag for flag in _FLAGS if getattr(self, flag))]
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"

    def _values(self) -> tuple[object, ...]:
        return self._flags(), *self.limits.items()

    def _flags(self) -> int:
        return (
            _DENIED * (not self.allowed)
            | _BLOCKED * self.blocked
            | _DEGRADED * self.degraded
            | _SHADOWED * self.shadowed
        )


def decision_from(answer: Answer, key: Key) -> Decision:
    decision = _new(Decision)  # Its constructor is for pickles.
    decision._answer, decision._key = answer, key
    return decision


def _seconds(wait: int) -> float:
    return math.inf if wait > FOREVER else wait / SECOND


def _plain_figures(figures: Decision | LimitStatus, strategy: Strategy) -> dict[str, Any]:
    is_unlimited = isinstance(strategy, Unlimited)
    return {
        "remaining": None if is_unlimited else figures.remaining,
        "capacity": None if is_unlimited else figures.capacity,
        "retry_after": None if figures.retry_after == math.inf else figures.retry_after,
        "reset_after": figures.reset_after,
    }
