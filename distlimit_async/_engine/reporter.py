"""Tells a limiter's observers what becomes of its calls."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import cast

from distlimit_async._core.interrupts import raise_if_interrupt
from distlimit_async._engine.thresholds import Shares, levels_for
from distlimit_async.calls import Answer, Call, Key, Limit, Receipt, StoredKey, Verdict
from distlimit_async.decision import Decision
from distlimit_async.events import (
    Allowed,
    Decided,
    Degraded,
    Denied,
    Event,
    Observer,
    Shadowed,
    ThresholdCrossed,
)
from distlimit_async.strategies.base import STAMP

_log = logging.getLogger("distlimit_async")

# A frozen dataclass's own `__init__` takes as long as a decision, so the slots are set directly.
_set_limiter, _set_key, _set_decision, _set_seconds = (
    getattr(Decided, field.name).__set__ for field in fields(Decided)
)


class Meter(ABC):
    """An observer that keeps figures. They read 0 before anything has happened.

    It is told of a plain admission with no event, which takes a third of a decision to make.
    """

    _needs_events: bool

    @abstractmethod
    def _start_series(self, limiter: str, limits: Iterable[str]) -> None: ...

    @abstractmethod
    def _decided(self, limiter: str, limit: str, outcome: str, seconds: float | None) -> None: ...


def publish(observers: Sequence[Observer], event: Event) -> None:
    """Tell each observer. One that raises is logged, and harms no call."""
    for observer in observers:
        try:
            observer(event)
        except Exception as error:
            _log_failure(observer, type(event), error)


def _log_failure(observer: object, kind: type[Event], error: Exception) -> None:
    raise_if_interrupt(error)
    _log.exception("observer %r failed on %s", observer, kind.__name__)


def _kind_of(verdict: Verdict) -> type[Decided]:
    if verdict.degraded or verdict.shadowed:
        return Degraded if verdict.degraded else Shadowed
    return Allowed if verdict.allowed else Denied


class Reporter:
    """The observers, with the usage at which each of one tier's limits warns them."""

    def __init__(
        self, limits: Sequence[Limit], observers: Sequence[Observer], warn_at: Shares
    ) -> None:
        self.name, self.observers, self._limits = limits[0].namespace, observers, limits
        self._levels = levels_for(limits, warn_at) if observers else {}
        self._meters = [cast(Meter, each) for each in observers if isinstance(each, Meter)]
        self._needs_events = len(observers) > sum(not m._needs_events for m in self._meters)
        for meter in self._meters:
            meter._start_series(self.name, [limit.name for limit in limits])

    def publish(self, event: Event) -> None:
        publish(self.observers, event)

    def decided(
        self, call: Call, answer: Answer, decision: Decision, seconds: float | None
    ) -> None:
        """`seconds` is how long the call's first answer took, if it had one before any wait."""
        kind = _kind_of(answer) if isinstance(answer, Verdict) else Allowed
        if self._needs_events or kind is not Allowed:
            event = object.__new__(kind)
            _set_limiter(event, self.name)
            _set_key(event, call.key)
            _set_decision(event, decision)
            _set_seconds(event, seconds)
            publish(self.observers, event)
        else:
            limit, _ = answer.scarcest()
            for meter in self._meters:
                try:
                    meter._decided(self.name, limit.name, "allowed", seconds)
                except Exception as error:
                    _log_failure(meter, kind, error)
        if self._levels and kind is Allowed:
            self._admitted(call, answer)

    def charged(
        self, index: int, stored: StoredKey, cost: int, receipt: Receipt | None, key: Key = ""
    ) -> None:
        """Warn if this charge took the usage over its threshold.

        A receipt tells the usage that its charge left, and the store made that charge in one atomic
        step. So of all the charges in all processes, exactly one spans the threshold. `key` is the
        caller's, where that is known.
        """
        if receipt is None or (level := self._levels.get(index)) is None:
            return
        _, name, strategy, _ = self._limits[index]
        state = strategy.state_from(receipt[: strategy.state_size])  # Only the rules touch a list.
        used = strategy.used(state, state[STAMP])
        if used - cost < level <= used:
            if isinstance(stored, bytes):
                stored = key.get(name, "") if isinstance(key, Mapping) else key or stored.hex()
            self.publish(ThresholdCrossed(self.name, stored, name, used, strategy.capacity))

    def _admitted(self, call: Call, answer: Answer) -> None:
        statuses = answer.statuses
        for index, level in self._levels.items():
            if statuses[index].remaining <= self._limits[index].strategy.capacity - level:
                receipt = answer.receipt(index)
                self.charged(index, call.keys[index], call.costs[index], receipt, call.key)
