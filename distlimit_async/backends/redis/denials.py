"""A bounded local memory of denials, so that a flood on one key need not reach Redis."""

from _thread import RLock
from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from distlimit_async._core.clock import Clock
from distlimit_async._core.forks import restart_after_fork
from distlimit_async.calls import Answer, Costs, Keys, Limit, Verdict

_MOST = 10_000  # keys, in all the calls together. A stored key is short, so this bounds the bytes.


class Question(NamedTuple):
    """What makes two calls the same."""

    limits: tuple[Limit, ...]
    keys: Keys
    costs: Costs
    priority: int


class Moment(NamedTuple):
    """When a call was sent."""

    time: int
    generation: int  # how often the denials had been forgotten


class _Denial(NamedTuple):
    answer: Answer
    asked_at: int
    expires_at: int


class _Repeated(Verdict):
    __slots__ = ()

    remembered = True


class Denials:
    """Repeats a denial to the very same call, until it could fit and for at most `span`."""

    def __init__(self, span: int, clock: Clock) -> None:
        self._span, self._clock = span, clock
        self._start_afresh()
        restart_after_fork(self)

    def moment(self) -> Moment:
        return Moment(self._clock.steady(), self._generation)

    def recall(self, question: Question, now: int) -> Answer | None:
        with self._lock:
            self._drop_expired(now)
            denial = self._denials.get(question)
        if denial is None or denial.expires_at <= now:
            return None
        age = now - denial.asked_at
        statuses = [
            replace(status, wait=max(status.wait - age, 0), reset=max(status.reset - age, 0))
            for status in denial.answer.statuses
        ]
        return _Repeated(statuses, allowed=False, blocked=denial.answer.blocked)

    def remember(self, question: Question, answer: Answer, asked: Moment) -> None:
        expires_at = asked.time + min(self._span, answer.wait)
        with self._lock:
            if asked.generation == self._generation:
                if self._denials.pop(question, None) is None:
                    self._keys += len(question.keys)
                self._denials[question] = _Denial(answer, asked.time, expires_at)
                self._drop_excess()

    def forget(self) -> None:
        """Quota has been freed, so the denials on their way are out of date too."""
        with self._lock:
            self._denials.clear()
            self._keys = 0
            self._generation += 1

    def _drop_expired(self, now: int) -> None:
        while self._denials and next(iter(self._denials.values())).expires_at <= now:
            self._drop_oldest()

    def _drop_excess(self) -> None:
        while self._keys > _MOST:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        question, _ = self._denials.popitem(last=False)
        self._keys -= len(question.keys)

    def _start_afresh(self) -> None:
        self._lock = RLock()
        self._denials: OrderedDict[Question, _Denial] = OrderedDict()
        self._keys = self._generation = 0
